"""Losses and scores over observed targets. The masking rule is here, and nowhere else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric, SumMetric

from td_core import schema


def observed(targets: Tensor) -> Tensor:
    """True where a target counts: a number that is not NaN, or a class that is not -1."""
    return ~targets.isnan() if targets.is_floating_point() else targets >= 0


def masked_sum(values: Tensor, mask: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The sum of ``values`` where ``mask`` holds, whatever they are elsewhere."""
    return torch.where(mask, values, 0).sum(dtype=dtype)


def errors(prediction: Tensor, targets: Tensor) -> Tensor:
    """``prediction - targets``, and zero, with a zero gradient, where a target is unobserved."""
    return torch.where(observed(targets), prediction - targets, 0)


def error_scores(
    prediction: Tensor, targets: Tensor, std: Tensor, under: str = ""
) -> dict[str, Tensor]:
    """Absolute and squared errors, in the data's units and in those of ``std``."""
    error = errors(prediction, targets).to(_widest(targets.device))
    return {
        f"{under}mae": error.abs(),
        f"{under}mse": error.square(),
        f"{under}scaled_mae": (error / std).abs(),
        f"{under}scaled_mse": (error / std).square(),
    }


def pinball(forecast: Tensor, targets: Tensor, levels: Sequence[float]) -> Tensor:
    """The pinball loss of ``(..., Q)`` quantiles, averaged over the levels."""
    over, level = errors(forecast, targets[..., None]), forecast.new_tensor(levels)
    return torch.maximum((1 - level) * over, -level * over).mean(-1)


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A loss on real-valued targets.

    Args:
        kind: ``mse`` aims at the mean and ``mae`` at the median; ``huber``, the default, lies
            between. Quantile forecasts use ``pinball``.
        delta: The error at which ``huber`` turns from squared to absolute; 0.2 by default.
        scale: The unit of an error. ``cell`` is each cell's standard deviation, so all cells
            matter alike. ``shared`` is one unit per feature, so large cells matter more, as they
            do in scores in the data's units.
    """

    kind: Literal["huber", "mae", "mse", "pinball"] | None = None
    delta: float | None = None
    scale: Literal["cell", "shared"] = "cell"

    @classmethod
    def of(cls, spec: Mapping[str, Any] | str | None, quantiles: bool = False) -> "Loss":
        """The loss that a task's ``loss`` argument describes."""
        loss = schema.parse(cls, {"kind": spec} if isinstance(spec, str) else spec or {}, "loss")
        if loss.kind is not None and (loss.kind == "pinball") != quantiles:
            raise ValueError(
                f"loss cannot be {loss.kind!r} here: a Forecaster with quantiles uses pinball, and "
                "nothing else does."
            )
        if loss.delta is not None and (quantiles or loss.kind not in (None, "huber")):
            raise ValueError("loss.delta applies to the huber loss alone; remove it.")
        if loss.delta is not None and not loss.delta > 0:
            raise ValueError(f"loss.delta must be positive, not {loss.delta}.")
        return loss

    def unit(self, std: Tensor) -> Tensor:
        """What an error is divided by, given the ``(N, F)`` standard deviations."""
        if self.scale == "cell":
            return std
        largest = std.amax(0)  # taken out, so that the squares cannot overflow
        return largest * (std / largest).square().mean(0).sqrt()

    def __call__(self, prediction: Tensor, targets: Tensor, std: Tensor) -> Tensor:
        """The loss of each target."""
        error = errors(prediction, targets) / self.unit(std)
        if self.kind == "mse":
            return error.square()
        if self.kind == "mae":
            return error.abs()
        zeros = torch.zeros_like(error)
        return F.smooth_l1_loss(error, zeros, reduction="none", beta=self.delta or 0.2)


class MaskedMeans(Metric):
    """Named means over one mask, as sums and a count, so no batching or sharding moves them."""

    full_state_update = False
    sums: Tensor
    count: Tensor

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        super().__init__()
        self.names = tuple(names)
        self.add_state("sums", torch.zeros(len(names), dtype=_widest(device)), "sum")
        self.add_state("count", torch.tensor(0), "sum")
        self.to(device)

    def update(self, values: Mapping[str, Tensor], mask: Tensor) -> None:
        """Add the entries of each of ``values`` where ``mask`` holds."""
        self.sums += torch.stack([masked_sum(values[n], mask, self.sums.dtype) for n in self.names])
        self.count += mask.sum()

    def compute(self) -> dict[str, Tensor]:
        """Each mean, over all ranks."""
        return dict(zip(self.names, self.sums / self.count, strict=True))


class Tally:
    """All the metrics of one evaluation. It is no module, so no strategy casts or broadcasts it."""

    def __init__(
        self, means: Sequence[str], of_classes: Mapping[str, Metric], device: torch.device
    ) -> None:
        self.means, self.items = MaskedMeans(means, device), SumMetric().to(device)
        self.of_classes = {name: metric.to(device) for name, metric in of_classes.items()}

    def update(
        self, values: Mapping[str, Tensor], prediction: Tensor, targets: Tensor, index: Tensor
    ) -> None:
        """Add a batch. A filler, whose ``index`` is -1, has no observed target."""
        self.means.update(values, observed(targets))
        self.items.update((index >= 0).sum())
        for metric in self.of_classes.values():
            metric.update(prediction.argmax(-1), targets)

    def compute(self) -> tuple[dict[str, Tensor], Tensor]:
        """The scores over all ranks, and the number of windows or samples that they cover."""
        others = {name: metric.compute() for name, metric in self.of_classes.items()}
        return self.means.compute() | others, self.items.compute()


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
