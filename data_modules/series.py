"""Windows over time, for forecasting and for filling gaps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from data_modules.base import LatticeDataModule, NewCells, ScalingChoice, Splits
from data_modules.batching.baselines import Baselines
from data_modules.batching.bridges import window_ends
from data_modules.batching.samplers import Batch
from data_modules.batching.splits import SPLITS, check_counts, check_shares, ends_of, unused
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import per_cell
from data_modules.sources.info import Source, info_of
from data_modules.timelines.timeline import Timeline
from data_modules.wording import some_cells
from td_core.checks import positive
from td_core.data import LatticeWindow
from td_core.data.window import check_window

_FORMS = "three fractions that sum to 1, three step counts, or two dates"


class SeriesDataModule(LatticeDataModule):
    """Windows of ``input_len`` steps and the ``horizon`` steps after them.

    A window belongs to the split that holds all its targets; its inputs may reach back. With
    L inputs, h steps ahead, N cells, K targets and C covariates, a batch has ``values
    (B, L, N, K)``, ``targets (B, h, N, K)``, ``times (B, L + h)``, ``start (B,)``, ``index (B,)``
    and, if C > 0, ``covariates (B, L + h, N, C)``. Validation and test batches add the baselines
    ``last_value`` and ``seasonal``, shaped like ``targets``.

    Args:
        source: A ``data_modules.TableSource`` or ``ArraySource``, or any object with ``lattice``,
            ``__len__`` and ``__getitem__(slice)``.
        input_len: Steps that the model sees.
        horizon: Steps to forecast; 0 gives plain windows, for filling gaps.
        split: Three fractions, three step counts, or the dates on which validation and test begin.
        season: Steps per season; by default it follows the time step.
        batch_size: Windows per batch on each device.
        stride: Steps from one window to the next, in every split.
        scaling: ``cell``, ``feature``, ``none``, or a function from the training rows to a
            ``Scaling``.
        new_cells: What to do with cells that a checkpoint does not know: ``error`` or ``drop``.
        num_workers: Processes that read batches ahead. Data held in memory needs none.
    """

    def __init__(
        self,
        source: Source,
        input_len: int,
        horizon: int,
        split: Sequence[int | float | str] = (0.7, 0.1, 0.2),
        season: int | None = None,
        batch_size: int = 16,
        stride: int = 1,
        scaling: ScalingChoice = "cell",
        new_cells: NewCells = "error",
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, scaling, new_cells, num_workers)
        check_window(input_len, horizon, stride)
        if season is not None:
            positive(season=season)
        if len(split) != 2 or any(isinstance(when, float) for when in split):
            check_shares(split, 3, _FORMS)
        self.source, self.input_len, self.horizon = source, input_len, horizon
        self.split, self.stride, self._season = split, stride, season

    def _read(self, signature: Mapping[str, Any] | None) -> Splits:
        info = info_of(self.source)
        timeline = info.timeline or Timeline.steps()
        reader = Reader(
            self.source,
            self.source.lattice.with_time(),
            replace(info, timeline=timeline),
            signature,
            drop_new=self.new_cells == "drop",
        )
        if len(self.split) == 3:
            reader.note(*unused(self.split, len(reader), "steps"))
        season = self._season or timeline.season
        return _Series(
            reader, timeline, self.input_len, self.horizon, self.stride, season, self.split
        )

    @property
    def _series(self) -> _Series:
        return cast(_Series, self._served)

    @property
    def season(self) -> int:
        """Steps per season."""
        return self._series.season

    @property
    def bounds(self) -> dict[str, tuple[int, int]]:
        """The ``(start, stop)`` steps of ``train``, ``val`` and ``test``."""
        return dict(self._series.bounds)

    def windows(self, split: str) -> int:
        """The number of windows in ``train``, ``val``, ``test`` or ``predict``."""
        return self.size(split)

    def future(self, n: int) -> Batch:
        """``times (n,)`` and, if any, ``covariates (n, N, C)`` of the steps past the end."""
        positive(n=n)
        reader = self._series.reader
        future = {"times": self._series.timeline.seconds(len(reader), len(reader) + n)}
        if self.info.past or self.info.known:
            future["covariates"] = self._series.ahead(n)[..., len(self.info.targets) :]
        return future


@dataclass
class _Series(Splits):
    timeline: Timeline
    input_len: int
    horizon: int
    stride: int
    season: int
    split: Sequence[Any]

    @cached_property
    def bounds(self) -> dict[str, tuple[int, int]]:
        """Each split's steps. They are cut to the data, which may be just enough to predict."""
        n = len(self.reader)
        if len(self.split) == 2:
            ends = [*(self.timeline.index(when) for when in self.split), n]
            if ends[0] > ends[1]:
                raise ValueError(
                    f"split {list(self.split)} gives the starts of validation and of test, and "
                    "must have the earlier first."
                )
        else:
            ends = ends_of(self.split, n)
        ends = [min(max(end, 0), n) for end in ends]
        return dict(zip(SPLITS, zip([0, *ends], ends, strict=False), strict=True))

    @cached_property
    def windows(self) -> dict[str, LatticeWindow]:
        rows, n, length = self.reader.rows, len(self.reader), self.input_len
        windows = {
            split: LatticeWindow(rows, length, self.horizon, self.stride, within)
            for split, within in self.bounds.items()
        }
        # A forecast needs the last window alone. Those that fill gaps overlap by half, so that
        # each step lies near the middle of one.
        windows["predict"] = LatticeWindow(rows, length, within=(0, n))
        last = n + self.n_empty - length
        earlier = range(0) if self.horizon else range(0, last, max(1, length // 2))
        windows["predict"].starts = torch.tensor([*earlier, last] if last >= 0 else []).long()
        return windows

    @property
    def n_empty(self) -> int:
        """The steps past the last observed target that have rows, and so are gaps to fill."""
        return 0 if self.horizon else getattr(self.reader.source, "n_ahead", 0)

    def steps(self, start: int, stop: int) -> Tensor:
        """Rows of the data, which may run on into the ``n_empty`` steps."""
        n = len(self.reader)
        known = self.reader.rows[min(start, n) : min(stop, n)] if start < n else None
        later = self.reader.past_the_end(max(0, stop - n))[max(0, start - n) :]
        return later if known is None else torch.cat([known, later])

    @cached_property
    def ends(self) -> Tensor:
        k, n = len(self.reader.info.targets), len(self.reader) + self.n_empty
        starts = self.windows["predict"].starts
        return window_ends(lambda a, b: self.steps(a, b)[..., :k], n, starts, self.input_len)

    @cached_property
    def times(self) -> Tensor:
        return self.timeline.seconds(0, len(self.reader) + self.n_empty + self.horizon)

    @cached_property
    def baselines(self) -> Baselines:
        if len(self.training_rows()):
            mean = self.scaling(per_cell).mean
        else:  # the first window's inputs come before every target, so they leak nothing
            mean = self.reader.scaling(per_cell, torch.arange(self.input_len)).mean
        return Baselines(self.reader.rows, self.season, mean[:, : len(self.reader.info.targets)])

    def size(self, split: str) -> int:
        return len(self.windows[split])

    def training_rows(self) -> Tensor:
        return torch.arange(*self.bounds["train"])

    def check(self, split: str) -> None:
        n = len(self.reader)
        if split == "predict":
            if n + self.n_empty < self.input_len:
                raise ValueError(
                    f"The series has {n:,} steps, and a prediction takes input_len="
                    f"{self.input_len}. Give it more history."
                )
            return
        if len(self.split) == 3:
            check_counts(self.split, n, "steps")
        unwanted = self.split[1] == (0 if len(self.split) == 3 else self.split[0])
        if split == "val" and unwanted:
            return
        start, stop = self.bounds[split]
        if not self.size(split):
            reach = max(0, self.input_len - start) if self.horizon else self.input_len
            raise ValueError(
                f"The series is too short for its windows: split {list(self.split)} gives "
                f"{split} {stop - start:,} of its {n:,} steps, and one window needs "
                f"{reach + self.horizon:,} there (input_len={self.input_len}, horizon="
                f"{self.horizon}). Lower those, change split, or give more data."
            )
        first = max(start, self.input_len) if self.horizon else start
        chunks = self.reader.chunks(torch.arange(first, stop))
        if all(chunk[..., : len(self.reader.info.targets)].isnan().all() for chunk in chunks):
            raise ValueError(
                f"No target is observed in {split} ({self._span(first, stop)}). Change split, or "
                "check the data."
            )

    def batch(self, split: str, indices: Tensor) -> Batch:
        info, length = self.reader.info, self.input_len
        if split == "predict":
            start = self.windows[split].starts[indices]
            seen = torch.stack([self.steps(first, first + length) for first in start.tolist()])
            later = self.ahead(self.horizon).expand(len(indices), -1, -1, -1)
        else:
            window = self.windows[split].batch(indices)
            seen, later, start = window["values"], window["targets"], window["start"]
        k = len(info.targets)
        batch = {
            "values": seen[..., :k].contiguous(),
            "targets": later[..., :k].contiguous(),
            "times": self.times[start[:, None] + torch.arange(length + self.horizon)],
            "start": start,
            "index": indices,
        }
        if info.past or info.known:
            batch["covariates"] = torch.cat([seen[..., k:], later[..., k:]], 1)
            batch["covariates"][:, length:, :, : len(info.past)] = torch.nan
        if split == "predict" and not self.horizon:
            batch["ends"] = self.ends[indices]
        if self.horizon and split in ("val", "test"):
            batch |= self.baselines(start + length, self.horizon)
        return batch

    def ahead(self, n: int) -> Tensor:
        """The steps past the end, with a warning for what should be known there and is not."""
        rows, info = self.reader.ahead(n), self.reader.info
        for name in info.known:
            lacking = rows[..., info.features.index(name)].isnan()
            if blank := int(lacking.all(1).sum()):
                rank_zero_warn(
                    f"The known-ahead covariate {name!r} has no value for {blank} of the {n} "
                    "steps to forecast, and counts as unobserved there. Add those steps to the "
                    "data, with empty targets."
                )
            if (series := lacking[~lacking.all(1)].any(0)).any():
                rank_zero_warn(
                    f"The known-ahead covariate {name!r} lacks values in the steps to forecast for "
                    f"{some_cells(self.reader.lattice, series)}, and counts as unobserved there. "
                    "Add those rows to the data, with empty targets."
                )
        return rows

    def describe(self) -> dict[str, str]:
        n = len(self.reader)
        rows = {
            "time": f"{n:,} steps, {self._span(0, n)}",
            "time step": self.timeline.step,
            "season": f"{self.season} step(s)",
            "window": f"{self.input_len} steps in, {self.horizon} ahead",
        }
        for split, (start, stop) in self.bounds.items():
            rows[split] = f"{self.size(split):,} windows, {stop - start:,} steps"
            if stop > start:
                rows[split] += f", {self._span(start, stop)}"
        return rows

    def _span(self, start: int, stop: int) -> str:
        return f"{self.timeline.label(start)} to {self.timeline.label(stop - 1)}"
