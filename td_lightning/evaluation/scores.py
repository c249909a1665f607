"""Each score, as a statistic of every value and a way to aggregate it.

A score is a function from a ``Comparison``. It returns a tensor shaped like the targets, whose
mean is the score, or a ``Ratio`` for any other aggregation. ``Tally`` does the summing.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassF1Score, MulticlassJaccardIndex

from td_lightning.evaluation.masking import errors, widest_dtype


@dataclass(frozen=True)
class Comparison:
    """A prediction beside the truth. All the tensors broadcast to the shape of ``targets``.

    Args:
        point: One number or class for each target.
        targets: The truth: NaN, or the class -1, where it is unobserved.
        std: The training split's standard deviation, the unit of the ``scaled_`` scores.
        quantiles: A forecast for each of ``levels``, on one more axis.
        levels: The quantiles' levels, rising.
    """

    point: Tensor
    targets: Tensor
    std: Tensor | float = 1.0
    quantiles: Tensor | None = None
    levels: Sequence[float] = ()

    @cached_property
    def error(self) -> Tensor:
        """``point - targets``, in a dtype that its square cannot overflow."""
        return errors(self.point, self.targets).to(widest_dtype(self.targets.device))

    @cached_property
    def pinball(self) -> Tensor:
        """The pinball loss, averaged over the levels."""
        assert self.quantiles is not None
        return pinball(self.quantiles, self.targets, self.levels)

    def covered(self, low: int, high: int) -> Tensor:
        """Whether each target lies between two of the quantiles, given by position, or on one."""
        assert self.quantiles is not None
        lower, upper = self.quantiles[..., low], self.quantiles[..., high]
        return (lower <= self.targets) & (self.targets <= upper)


@dataclass(frozen=True)
class Ratio:
    """A score that is the sum of ``numerator`` over the sum of ``denominator``.

    Args:
        root: Take the square root of that ratio.
        per_series: Find each series' score first, and average those that are defined.
    """

    numerator: Tensor
    denominator: Tensor | float = 1.0
    root: bool = False
    per_series: bool = False


Statistic = Tensor | Ratio

SCORES: dict[str, Callable[[Comparison], Statistic]] = {
    "mae": lambda c: c.error.abs(),
    "mse": lambda c: c.error.square(),
    "scaled_mae": lambda c: (c.error / c.std).abs(),
    "scaled_mse": lambda c: (c.error / c.std).square(),
    "pinball": lambda c: c.pinball,
    "scaled_pinball": lambda c: c.pinball / c.std,
    "coverage": lambda c: c.covered(0, -1),
    "accuracy": lambda c: c.point == c.targets,
}
ERRORS = ("mae", "mse", "scaled_mae", "scaled_mse")
OF_QUANTILES = ("pinball", "scaled_pinball", "coverage")

# These need a whole confusion matrix, so torchmetrics aggregates them.
_OF_CLASSES = {"macro_f1": MulticlassF1Score, "mean_iou": MulticlassJaccardIndex}


def measure(names: Iterable[str], compared: Comparison, under: str = "") -> dict[str, Statistic]:
    """The statistics of the named scores. ``under`` is a baseline's name, to put before each."""
    return {f"{under}/{name}".lstrip("/"): SCORES[name](compared) for name in names}


def class_metric(name: str, n_classes: int) -> dict[str, Metric]:
    """A fresh ``macro_f1`` or ``mean_iou``, under its name."""
    return {name: _OF_CLASSES[name](n_classes, ignore_index=-1)}


def pinball(forecast: Tensor, targets: Tensor, levels: Sequence[float]) -> Tensor:
    """The pinball loss of ``(..., Q)`` quantiles, averaged over the levels."""
    over, level = errors(forecast, targets[..., None]), forecast.new_tensor(levels)
    return torch.maximum((1 - level) * over, -level * over).mean(-1)
