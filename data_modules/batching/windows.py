"""A series cut into splits and windows, and those into batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from data_modules.baselines.naive import Baselines
from data_modules.batching import blocks
from data_modules.batching.activity import Activity
from data_modules.batching.histories import Histories
from data_modules.batching.imputation_ends import window_ends
from data_modules.batching.loaders import Batch
from data_modules.batching.spec import DataSpec, what_would_fit
from data_modules.batching.splits import SPLITS, Splits, check_counts, ends_of
from data_modules.reading.scaling import per_cell
from data_modules.timelines.timeline import Timeline
from data_modules.utils import some_cells
from td_core.data import LatticeSource, LatticeWindow
from td_core.data.source import read, take
from td_core.transforms.clock import ClockChange

# With capped epochs, the most pairs of a series and a window in an epoch and in a validation.
CAPS = {"train": 2**17, "val": 2**15}
_FEWEST_ITEMS = 64  # below which these caps do not go
_FEWEST_SCORED = 2  # windows, however many series each has


def bounds_of(split: Sequence[Any], timeline: Timeline, n: int) -> dict[str, tuple[int, int]]:
    """Each split's steps. They are cut to the data's ``n``, which may only suffice to predict."""
    if len(split) == 2:
        ends = [*(timeline.index(when) for when in split), n]
        if ends[0] > ends[1]:
            raise ValueError(
                f"split {list(split)} gives the starts of validation and of test, and must have "
                "the earlier first."
            )
    else:
        ends = ends_of(split, n)
    ends = [min(max(end, 0), n) for end in ends]
    return dict(zip(SPLITS, zip([0, *ends], ends, strict=False), strict=True))


@dataclass
class Windows(Splits):
    """The windows of each split. An item of a loader is one window of one block."""

    timeline: Timeline
    input_len: int
    horizon: int
    stride: int
    season: int
    split: Sequence[Any]
    spec: DataSpec
    activity: Activity
    most_scored: int | None = None  # pairs of a series and a window, in val and in test
    # Those of the block in use, or under -1 of the whole lattice. Each remembers recent steps.
    _baselines: dict[int, Baselines] = field(default_factory=dict, init=False)

    @cached_property
    def bounds(self) -> dict[str, tuple[int, int]]:
        return bounds_of(self.split, self.timeline, len(self.reader))

    @cached_property
    def starts(self) -> dict[str, Tensor]:
        """The first step of each window, by split."""
        length, least = self.input_len, self.least_len
        starts = {}
        for split, within in self.bounds.items():
            window = LatticeWindow(self.reader, least, self.horizon, self.stride_of(split), within)
            starts[split] = window.starts + least - length
        # A forecast needs the last window alone. Those that fill gaps overlap by half, so that
        # each step lies near the middle of one.
        last = len(self.reader) + self.n_empty - length
        earlier = range(0) if self.horizon else range(0, last, max(1, length // 2))
        possible = last >= 0 or self.spec.least_len is not None
        return starts | {"predict": torch.tensor([*earlier, last] if possible else []).long()}

    @property
    def least_len(self) -> int:
        """The steps that lie before the first origin."""
        return min(self.spec.least_len or self.input_len, self.input_len)

    def leads_of(self, split: str) -> int:
        """The steps in the targets of a split's windows."""
        return self.horizon

    def stride_of(self, split: str) -> int:
        """The steps between two windows. Thinned ones still begin at every phase of the season."""
        if split == "train" or self.most_scored is None:
            return self.stride
        start, stop = self.bounds[split]
        count = (stop - max(start, self.least_len) - self.horizon) // self.stride + 1
        most = max(
            _FEWEST_SCORED, self.most_scored // (self.reader.lattice.n_valid * self.n_targets)
        )
        every = max(1, math.ceil(count / most))
        while math.gcd(every, self.season) > 1:
            every += 1
        return self.stride * every

    @cached_property
    def blocks(self) -> list[Tensor]:
        return blocks.blocks_of(self.reader.lattice, self.spec)

    @cached_property
    def histories(self) -> Histories:
        return Histories(self.reader.rows, self.reader.row_values)

    @cached_property
    def times(self) -> Tensor:
        """From ``input_len`` steps before the data, to the end of the last forecast."""
        return self.timeline.seconds(
            -self.input_len, len(self.reader) + self.n_empty + self.horizon
        )

    @property
    def n_empty(self) -> int:
        """The steps past the last observed target that have rows, and so are gaps to fill."""
        return 0 if self.horizon else getattr(self.reader.source, "n_ahead", 0)

    @property
    def n_targets(self) -> int:
        return len(self.reader.info.targets)

    def size(self, split: str) -> int:
        return len(self.starts[split])

    def n_items(self, split: str) -> int:
        # A prediction is made for the whole lattice, which the model itself runs block by block.
        return self.size(split) * (1 if split == "predict" else len(self.blocks))

    def cap(self, split: str) -> int:
        cells = self.reader.lattice.n_valid / len(self.blocks)
        if self.spec.caps is not None:
            return math.ceil(self.spec.caps[split] / (cells * self.n_targets))
        return max(_FEWEST_ITEMS, int(CAPS[split] / cells))

    def training_rows(self) -> Tensor:
        return torch.arange(*self.bounds["train"])

    def check(self, split: str) -> None:
        n = len(self.reader)
        if split == "predict":
            if not self.size(split):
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
            reach = max(0, self.least_len - start) if self.horizon else self.input_len
            unroll = self.spec.unroll
            unrolled = f" with unroll={unroll}" * (unroll > 1)
            raise ValueError(
                f"The series is too short for its windows: split {list(self.split)} gives "
                f"{split} {stop - start:,} of its {n:,} steps, and one window needs "
                f"{reach + self.horizon:,} there (input_len={self.input_len}, horizon="
                f"{self.horizon}{unrolled}). {what_would_fit(n, self.season, self.horizon)}"
            )
        first = max(start, self.least_len) if self.horizon else start
        chunks = self.reader.chunks(torch.arange(first, stop))
        if all(chunk[..., : self.n_targets].isnan().all() for chunk in chunks):
            raise ValueError(
                f"No target is observed in {split} ({self._span(first, stop)}). Change split, or "
                "check the data."
            )

    def batch(self, split: str, indices: Tensor) -> Batch:
        return self._batch(split, indices, -1)

    def items(self, split: str, indices: Tensor) -> Batch:
        if self.n_items(split) == self.size(split):
            return self.batch(split, indices)
        numbers, windows = indices // self.size(split), indices % self.size(split)
        parts = []
        for number in numbers.unique().tolist():
            part = self._batch(split, windows[numbers == number], number)
            part["block"] = torch.full_like(part["start"], number)
            parts.append(part | {"cells": self.blocks[number].expand(len(part["start"]), -1)})
        return blocks.joined(parts, max(map(len, self.blocks)))

    def rows_of(self, block: int) -> tuple[LatticeSource, Tensor | slice]:
        """The data of one block, or with -1 of the whole lattice, and which cells those are."""
        if block < 0:
            return self.reader.rows, slice(None)
        return blocks.SomeCells(self.reader.rows, self.blocks[block]), self.blocks[block]

    def _batch(self, split: str, indices: Tensor, block: int) -> Batch:
        """Some windows of a split."""
        origins = self.starts[split][indices] + self.input_len
        batch = self.at(origins, self.horizon, block, split) | {"index": indices}
        if split == "predict" and not self.horizon:
            batch["ends"] = self.ends[indices]
        if self.horizon and split in ("val", "test"):
            left_out = self.activity.left_out(origins, self.rows_of(block)[1])
            batch["targets"] = batch["targets"].masked_fill(left_out[:, None, :, None], torch.nan)
        return batch

    def at(self, origins: Tensor, steps: int, block: int, use: str) -> Batch:
        """The windows whose ``steps`` targets begin at ``origins``. Every window is cut here.

        Args:
            block: Its number, or -1 for the whole lattice.
            use: A split's name. Only ``predict`` reads past the data's end, and only ``val`` and
                ``test`` have baselines.
        """
        info, length, k = self.reader.info, self.input_len, self.n_targets
        (rows, cells), start = self.rows_of(block), origins - length
        wanted, times = origins[:, None] + torch.arange(-length, steps), self.times
        if use == "predict":
            seen = torch.stack([self.steps(first, first + length) for first in start.tolist()])
            later = self.reader.ahead(steps).expand(len(origins), -1, -1, -1)
        else:
            inside = wanted.clamp(0, len(rows) - 1)
            cut = take(rows, inside)
            if (outside := inside != wanted).any():
                cut = cut.masked_fill(outside[..., None, None], torch.nan)
            seen, later = cut.split([length, steps], 1)
        if (stop := int(origins.max()) + steps) + length > len(times):
            times = self.timeline.seconds(-length, stop)
        batch = {
            "values": seen[..., :k].contiguous(),
            "targets": later[..., :k].contiguous(),
            "times": times[wanted + length],
            "start": start,
        }
        if info.past or info.known:
            batch["covariates"] = torch.cat([seen[..., k:], later[..., k:]], 1)
            batch["covariates"][:, length:, :, : len(info.past)] = torch.nan
        if self.spec.history:
            before = start.clamp(max=len(rows))
            batch["history"] = self.histories.before(before, rows, cells, use == "train")
        if steps and use in ("val", "test"):
            if block not in self._baselines:
                step, times = self.timeline.clock_step, self.times[None, length:]
                clock = ClockChange.of(times, 1, step).shift[0] if step else None
                self._baselines = {block: Baselines(rows, self.season, self.fallback[cells], clock)}
            batch |= self._baselines[block](origins, steps)
        return batch

    @cached_property
    def fallback(self) -> Tensor:
        """The baselines' forecast for a cell with no observation so far."""
        if len(self.training_rows()):
            mean = self.scaling(per_cell).mean
        else:  # the first window's inputs come before every target, so they leak nothing
            mean = self.reader.scaling(per_cell, torch.arange(self.least_len)).mean
        return mean[:, : self.n_targets]

    def steps(self, start: int, stop: int) -> Tensor:
        """Rows of the data, which may begin before it and run on into the ``n_empty`` steps."""
        if start < 0:
            return F.pad(self.steps(0, stop), (0, 0, 0, 0, -start, 0), value=torch.nan)
        n = len(self.reader)
        later = self.reader.past_the_end(max(0, stop - n))[max(0, start - n) :]
        return (
            torch.cat([read(self.reader.rows, start, min(stop, n)), later]) if start < n else later
        )

    @cached_property
    def ends(self) -> Tensor:
        def targets(start: int, stop: int) -> Tensor:
            return self.steps(start, stop)[..., : self.n_targets]

        n = len(self.reader) + self.n_empty
        return window_ends(targets, n, self.starts["predict"], self.input_len)

    def lacks_known(self, n: int) -> str | None:
        """What the ``n`` steps past the end lack of the covariates known ahead, if anything."""
        reader = self.reader
        if not reader.info.known:
            return None
        latest = self.steps(len(reader) - self.least_len, len(reader))
        lacking = self.activity.lacks_known(reader.ahead(n), latest)
        for name, blank in zip(reader.info.known, lacking.unbind(2), strict=True):
            if blank.any():
                steps = blank.any(1).nonzero()[:, 0]
                where = some_cells(reader.lattice, blank.any(0))
                return (
                    f"The known-ahead covariate {name!r} has no value for {len(steps)} of the {n} "
                    f"steps to forecast, from {self.timeline.label(len(reader) + int(steps[0]))} on"
                    + f", in {where}" * bool(reader.lattice.rank)
                    + ". Give it in rows for those steps, with empty targets, and 0 for no event."
                )
        return None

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
