"""Summing the scores' statistics over the batches and ranks of one evaluation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torchmetrics import Metric

from td_lightning.evaluation.masking import observed, widest_dtype
from td_lightning.evaluation.scores import Ratio, Statistic


@dataclass
class Sums:
    """A score's summed numerator and denominator, as ``table[0]`` and ``table[1]``."""

    table: Tensor
    root: bool

    def score(self) -> Tensor:
        """The ratio of the two sums."""
        ratio = self.table[0] / self.table[1]
        return ratio.sqrt() if self.root else ratio


class Tally:
    """The scores of one evaluation. They are kept as sums, so no batching or sharding moves them.

    It is no module, so no strategy casts or broadcasts it.

    Args:
        metrics: torchmetrics objects, which do their own summing.
    """

    def __init__(self, metrics: Mapping[str, Metric], device: torch.device) -> None:
        self.metrics = {name: metric.to(device) for name, metric in metrics.items()}
        self.sums: dict[str, Sums] = {}
        self.items = torch.zeros((), dtype=widest_dtype(device), device=device)

    def add(self, statistics: Mapping[str, Statistic], targets: Tensor, index: Tensor) -> None:
        """Add a batch. A filler, whose ``index`` is -1, has no observed target."""
        mask = observed(targets)
        self.items += (index >= 0).sum()
        for name, statistic in statistics.items():
            ratio = statistic if isinstance(statistic, Ratio) else Ratio(statistic)
            parts = (torch.where(mask, part, 0) for part in (ratio.numerator, ratio.denominator))
            table = torch.stack([part.sum(dtype=self.items.dtype) for part in parts])
            if name in self.sums:
                self.sums[name].table += table
            else:
                self.sums[name] = Sums(table, ratio.root)

    def finish(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """The scores over all ranks. ``items`` is then their number of windows or samples."""
        self.items = sum_over_ranks(self.items)
        for sums in self.sums.values():
            sums.table = sum_over_ranks(sums.table)
        scores = {name: sums.score() for name, sums in self.sums.items()}
        for name, metric in self.metrics.items():
            scores |= _single_numbers(name, metric.compute())
        return scores


def _single_numbers(name: str, result: object) -> dict[str, Tensor]:
    """A metric's result as scores. One with a number per class gives ``name_0``, ``name_1``..."""
    if isinstance(result, Tensor) and result.numel() == 1:
        return {name: result.float().reshape(())}
    parts = result.items() if isinstance(result, Mapping) else enumerate(result)  # type: ignore[arg-type]
    return {
        key: score
        for part, value in parts
        for key, score in _single_numbers(f"{name}_{part}", value).items()
    }
