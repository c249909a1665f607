"""Each score, as a statistic of every value and a way to aggregate it.

A score is a function from a ``Comparison``. It returns a tensor shaped like the targets, whose
mean is the score, or a ``Ratio`` for any other aggregation. ``Accumulator`` does the summing.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassF1Score, MulticlassJaccardIndex

from data_modules import SourceInfo
from td_lightning.evaluation.masking import errors, observed, weighted, widest_dtype


@dataclass(frozen=True)
class Comparison:
    """A prediction beside the truth. All the tensors broadcast to the shape of ``targets``.

    Args:
        point: One number or class for each target.
        targets: The truth: NaN, or the class -1, where it is unobserved.
        std: The training split's standard deviation, the unit of the ``scaled_`` scores.
        quantiles: A forecast for each of ``levels``, on one more axis.
        levels: The quantiles' levels, rising.
        naive: Each series' mean absolute and mean squared change over a season, along a first
            axis: the units of MASE and RMSSE.
        weights: The cells' weights, for the scores of whole fields. ``Accumulator`` weighs the
            others.
    """

    point: Tensor
    targets: Tensor
    std: Tensor | float = 1.0
    quantiles: Tensor | None = None
    levels: Sequence[float] = ()
    naive: Tensor | None = None
    weights: Tensor | None = None

    def over_cells(self, values: Tensor) -> Tensor:
        """The weighted sum over each field's observed cells, which lie on the last axis but one."""
        values = torch.where(observed(self.targets), weighted(values, self.weights), 0)
        return values.sum(-2, keepdim=True)

    @cached_property
    def error(self) -> Tensor:
        """``point - targets``, in a dtype that its square cannot overflow."""
        return errors(self.point, self.targets).to(widest_dtype(self.targets.device))

    @cached_property
    def pinball(self) -> Tensor:
        """The pinball loss, averaged over the levels."""
        assert self.quantiles is not None
        return pinball(self.quantiles, self.targets, self.levels)

    def covered(self, low: int, high: int, strictly: bool = False) -> Tensor:
        """Whether each target lies between two of the quantiles, given by position, or on one."""
        assert self.quantiles is not None
        lower, upper = self.quantiles[..., low], self.quantiles[..., high]
        if strictly:
            return (lower < self.targets) & (self.targets < upper)
        return (lower <= self.targets) & (self.targets <= upper)


@dataclass(frozen=True)
class Ratio:
    """A score that is the sum of ``numerator`` over the sum of ``denominator``.

    Args:
        root: Take the square root of that ratio.
        per_series: Find each series' score first, and average those that are defined.
        per_field: Both hold one number for all the cells of each field, and are summed as they are.
    """

    numerator: Tensor
    denominator: Tensor | float = 1.0
    root: bool = False
    per_series: bool = False
    per_field: bool = False


Statistic = Tensor | Ratio


def _over_naive(compared: Comparison, power: int) -> Ratio:
    """MASE for the power 1, and RMSSE for 2. A series that never changed has neither."""
    assert compared.naive is not None
    unit = compared.naive[power - 1]
    scaled = torch.where(unit > 0, compared.error.abs() ** power / unit, 0)
    return Ratio(scaled, unit > 0, root=power == 2, per_series=True)


def squared_norms(c: Comparison) -> Tensor:
    """Those of each field's error and truth, on a last axis. Those of its blocks add up."""
    terms = c.error.square(), c.targets.to(c.error.dtype).square()
    return torch.stack([c.over_cells(term) for term in terms], -1)


def relative_l2(norms: Tensor) -> Ratio:
    """The mean, over the fields that are not all zero, of the error's norm over the truth's."""
    misses, sizes = norms.unbind(-1)
    return Ratio(torch.where(sizes > 0, (misses / sizes).sqrt(), 0), sizes > 0, per_field=True)


SCORES: dict[str, Callable[[Comparison], Statistic]] = {
    "mae": lambda c: c.error.abs(),
    "mse": lambda c: c.error.square(),
    "rmse": lambda c: Ratio(c.error.square(), root=True),
    "relative_l2": lambda c: relative_l2(squared_norms(c)),
    "scaled_mae": lambda c: (c.error / c.std).abs(),
    "scaled_mse": lambda c: (c.error / c.std).square(),
    "pinball": lambda c: c.pinball,
    "scaled_pinball": lambda c: c.pinball / c.std,
    "coverage": lambda c: c.covered(0, -1),
    "mase": lambda c: _over_naive(c, 1),
    "rmsse": lambda c: _over_naive(c, 2),
    "wape": lambda c: Ratio(c.error.abs(), c.targets.abs()),
    "bias": lambda c: Ratio(c.error, c.targets.abs()),
    "wql": lambda c: Ratio(2 * c.pinball, c.targets.abs()),
    "accuracy": lambda c: c.point == c.targets,
}
ERRORS = ("mae", "mse", "scaled_mae", "scaled_mse")
OF_FORECASTS = ("mase", "rmsse", "wape", "bias")
_IN_UNITS = ("mae", "mse", "rmse", "pinball", "wape", "bias", "bias_of_mean", "wql")
OF_QUANTILES = ("pinball", "scaled_pinball", "coverage")

# These need a whole confusion matrix, so torchmetrics aggregates them.
_OF_CLASSES = {"macro_f1": MulticlassF1Score, "mean_iou": MulticlassJaccardIndex}


def score_key(name: str, under: str) -> str:
    """``ridge/mae`` for a score under a baseline's name, and ``mae`` under none."""
    return f"{under}/{name}".lstrip("/")


def in_one_unit(scores: Mapping[str, Tensor], info: SourceInfo) -> dict[str, Tensor]:
    """``scores``, less those that would add up errors in different units."""
    pooled = _IN_UNITS if info.mixes_units else ()
    return {key: x for key, x in scores.items() if key.rpartition("/")[2] not in pooled}


def measure(names: Iterable[str], compared: Comparison, under: str = "") -> dict[str, Statistic]:
    """The statistics of the named scores. ``under`` is a baseline's name, to put before each."""
    return {score_key(name, under): SCORES[name](compared) for name in names}


def interval_scores(compared: Comparison) -> dict[str, Statistic]:
    """The weighted quantile loss, and the coverage of each interval, from the outermost in."""
    levels = compared.levels
    scores = measure(["wql"] * bool(levels), compared)
    lows = [i for i, level in enumerate(levels) if level < 0.5]
    highs = [i for i, level in enumerate(levels) if level > 0.5]
    # With quantiles on one side alone, the only interval ends at the median.
    pairs = list(zip(lows, reversed(highs), strict=False)) or [(0, -1)] * (len(levels) > 1)
    for low, high in pairs:
        name = f"coverage_{100 * (levels[high] - levels[low]):g}"
        scores[name] = Ratio(compared.covered(low, high))
        scores[f"{name}_strict"] = Ratio(compared.covered(low, high, strictly=True))
    return scores


def class_metric(name: str, n_classes: int) -> dict[str, Metric]:
    """A fresh ``macro_f1`` or ``mean_iou``, under its name."""
    return {name: _OF_CLASSES[name](n_classes, ignore_index=-1)}


def pinball(forecast: Tensor, targets: Tensor, levels: Sequence[float]) -> Tensor:
    """The pinball loss of ``(..., Q)`` quantiles, averaged over the levels."""
    over, level = errors(forecast, targets[..., None]), forecast.new_tensor(levels)
    return torch.maximum((1 - level) * over, -level * over).mean(-1)
