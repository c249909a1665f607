"""Summing the scores' statistics over the batches and ranks of one evaluation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from td_lightning.evaluation.masking import observed, weighted, widest_dtype
from td_lightning.evaluation.scores import Ratio, Statistic


@dataclass
class Sums:
    """A score's summed numerator and denominator, along the first axis of each table.

    Attributes:
        tables: The overall ``(2,)``. In a breakdown also ``(2, leads)`` and, unless the score
            is one of whole fields, ``(2, cells, F)``.
        weights: ``(cells, 1)``: how much each series' score counts in their mean.
    """

    tables: list[Tensor]
    root: bool
    per_series: bool
    weights: Tensor | None = None

    def score(self) -> Tensor:
        """The overall score."""
        if self.per_series:
            total, count = self._of_each_series().sum((1, 2))
            return total / count
        return self._ratio(self.tables[0])

    def by_lead(self) -> Tensor:
        """The score at each lead, with all series pooled."""
        return self._ratio(self.tables[1]).cpu()

    def by_group(self, groups: Tensor, size: int) -> Tensor:
        """The score of each of ``size`` groups, given each series' as ``(cells, F)``."""
        table = (self._of_each_series() if self.per_series else self.tables[2]).cpu().flatten(1)
        table = table.new_zeros(2, size).index_add_(1, groups.flatten(), table)
        return table[0] / table[1] if self.per_series else self._ratio(table)

    def _of_each_series(self) -> Tensor:
        """``(2, cells, F)``: each series' weighted score, and its weight if it has a score."""
        scores = self._ratio(self.tables[2])
        return weighted(torch.stack([scores.nan_to_num(0), ~scores.isnan()]), self.weights)

    def _ratio(self, table: Tensor) -> Tensor:
        ratio = torch.where(table[1] != 0, table[0] / table[1], torch.nan)
        return ratio.sqrt() if self.root else ratio


class Accumulator:
    """The scores of one evaluation. They are kept as sums, so no batching or sharding moves them.

    It is no module, so no strategy casts or broadcasts it.

    Args:
        metrics: torchmetrics objects, which do their own summing.
        n_cells: If given, targets are ``(B, leads, cells, F)``, and the sums are also kept by lead
            and by series. Scores that are ``per_series`` need that.
        weights: ``(cells, 1)``: how much each cell counts.
        group: The ranks over which the ``metrics`` are joined, if not all.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        device: torch.device,
        n_cells: int | None = None,
        weights: Tensor | None = None,
        group: Any = None,
    ) -> None:
        self.metrics = {name: metric.to(device) for name, metric in metrics.items()}
        for part in (part for metric in self.metrics.values() for part in metric.modules()):
            if isinstance(part, Metric):
                part.dist_sync_fn = part.dist_sync_fn or partial(_gathered, ranks=group)
        self.n_cells, self.weights = n_cells, weights
        self.sums: dict[str, Sums] = {}
        self.items = torch.zeros((), dtype=widest_dtype(device), device=device)

    def add(
        self,
        statistics: Mapping[str, Statistic],
        targets: Tensor,
        index: Tensor,
        cells: Tensor | None = None,
    ) -> None:
        """Add a batch. A filler, whose ``index`` is -1, has no observed target.

        ``cells``, ``(B, cells)``, are those of each item, unless all items hold all cells.
        """
        mask, dtype = observed(targets), self.items.dtype
        self.items += (index >= 0).sum()
        weights = self.weights_at(cells, targets)
        for name, statistic in statistics.items():
            ratio = statistic if isinstance(statistic, Ratio) else Ratio(statistic)
            both = ratio.numerator, ratio.denominator
            if ratio.per_field:
                parts = list(map(torch.as_tensor, both))
            else:
                parts = [weighted(torch.where(mask, part, 0), weights) for part in both]
            if name not in self.sums:
                self.sums[name] = self._empty(name, ratio, targets)
            overall, *breakdown = self.sums[name].tables
            overall += torch.stack([part.sum(dtype=dtype) for part in parts])
            if breakdown:
                breakdown[0] += torch.stack([part.sum((0, 2, 3), dtype=dtype) for part in parts])
            for by_series in breakdown[1:]:
                by_item = torch.stack([part.sum(1, dtype=dtype) for part in parts])
                if cells is None:
                    by_series += by_item.sum(1)
                else:
                    by_series.index_add_(1, cells.flatten(), by_item.flatten(1, 2))

    def weights_at(self, cells: Tensor | None, targets: Tensor) -> Tensor | None:
        """The weights of a batch's cells, laid out to suit its ``targets``."""
        if self.weights is None or cells is None:
            return self.weights
        return self.weights[cells][:, None] if targets.ndim == 4 else self.weights[cells]

    def _empty(self, name: str, ratio: Ratio, targets: Tensor) -> Sums:
        shapes: list[tuple[int, ...]] = [()]
        if self.n_cells is not None:
            shapes.append((targets.shape[1],))
            shapes += [] if ratio.per_field else [(self.n_cells, targets.shape[3])]
        elif ratio.per_series:
            raise ValueError(f"The score {name!r} is per series, so its Accumulator needs n_cells.")
        tables = [self.items.new_zeros(2, *shape) for shape in shapes]
        return Sums(tables, ratio.root, ratio.per_series, self.weights)

    def by_lead(self) -> dict[str, Tensor]:
        """Each score at each lead, once finished."""
        return {name: sums.by_lead() for name, sums in self.sums.items()}

    def by_group(self, groups: Tensor, size: int) -> dict[str, Tensor]:
        """Each score for each of ``size`` groups of series, once finished."""
        by_series = {name: sums for name, sums in self.sums.items() if len(sums.tables) > 2}
        return {name: sums.by_group(groups, size) for name, sums in by_series.items()}

    def finish(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """The scores over all ranks. ``items`` is then their number of windows or samples."""
        self.items = sum_over_ranks(self.items)
        for sums in self.sums.values():
            sums.tables = [sum_over_ranks(table) for table in sums.tables]
        scores = {name: sums.score() for name, sums in self.sums.items()}
        for name, metric in self.metrics.items():
            scores |= _single_numbers(name, metric.compute())
        return scores


def _gathered(state: Tensor, group: Any, ranks: Any) -> list[Tensor]:
    """Every rank's ``state``. One that had nothing to score holds a flat stand-in for a list."""
    ranks = ranks or group
    found: list[Any] = [None] * torch.distributed.get_world_size(ranks)
    torch.distributed.all_gather_object(found, state.cpu(), ranks)
    return [x.to(state.device) for x in found if x.numel()] or [state]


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
