"""Windows of independent runs: none crosses from one to the next, and a split holds whole ones."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from data_modules.batching.loaders import Batch
from data_modules.batching.splits import SPLITS, check_counts, ends_of
from data_modules.batching.windows import Windows
from data_modules.sources.info import Runs
from td_core.data.source import take
from td_core.transforms.imputation import fill_forward


@dataclass
class RunWindows(Windows):
    """Training takes every window. Validation and test roll each run out from its first to its
    end, and a prediction goes on from its last.
    """

    @property
    def runs(self) -> Runs:
        return cast(Runs, self.reader.info.runs)

    @cached_property
    def edges(self) -> Tensor:
        """The row at which each run begins, and then the number of rows."""
        return torch.tensor([0, *self.runs.lengths]).cumsum(0)

    @cached_property
    def members(self) -> dict[str, Tensor]:
        """The runs of each split."""
        count = len(self.runs.lengths)
        parts = torch.arange(count).tensor_split(
            [min(end, count) for end in ends_of(self.split, count)]
        )
        return dict(zip(SPLITS, parts, strict=False))

    @cached_property
    def bounds(self) -> dict[str, tuple[int, int]]:
        ends = torch.tensor([0, *map(len, self.members.values())]).cumsum(0)
        rows = self.edges[ends].tolist()
        return dict(zip(SPLITS, pairwise(rows), strict=True))

    @cached_property
    def starts(self) -> dict[str, Tensor]:
        first, lengths = self.edges[:-1], self.edges.diff()
        room = (lengths - self.input_len - self.horizon + 1).clamp(min=0)
        windows = [
            first[run] + torch.arange(0, int(room[run]), self.stride)
            for run in self.members["train"]
        ]
        starts = {
            "train": torch.cat([first[:0], *windows]),
            "predict": self.edges[1:] - self.input_len,
        }
        for split in ("val", "test"):
            own = self.members[split]
            starts[split] = first[own[lengths[own] > self.input_len]]
        return starts

    @property
    def least_len(self) -> int:
        return self.input_len

    def stride_of(self, split: str) -> int:
        return self.stride

    def leads_of(self, split: str) -> int:
        if split not in ("val", "test") or not self.size(split):
            return self.horizon
        return int(self.edges.diff()[self.members[split]].max()) - self.input_len

    def cap(self, split: str) -> int:
        return self.n_items(split)

    def run_of(self, rows: Tensor) -> Tensor:
        """The run that each row is in."""
        return torch.searchsorted(self.edges, rows.contiguous(), right=True) - 1

    def check(self, split: str) -> None:
        lengths, count = self.edges.diff(), len(self.runs.lengths)
        if split == "predict":
            if (short := lengths < self.input_len).any():
                run = int(short.int().argmax())
                raise ValueError(
                    f"Run {self.runs.names[run]} has {lengths[run]} step(s), and a prediction "
                    f"takes input_len={self.input_len}."
                )
            return
        check_counts(self.split, count, "runs")
        if self.size(split) or (split == "val" and not self.split[1]):
            return
        if not len(own := self.members[split]):
            raise ValueError(f"split {list(self.split)} leaves {split} none of the {count} runs.")
        needed = self.input_len + (self.horizon if split == "train" else 1)
        raise ValueError(
            f"The longest {split} run has {lengths[own].max()} steps, and a window needs {needed}. "
            "Lower input_len, horizon or unroll."
        )

    def _batch(self, split: str, indices: Tensor, block: int) -> Batch:
        origins = self.starts[split][indices] + self.input_len
        return self.at(origins, self.leads_of(split), block, split) | {"index": indices}

    def at(self, origins: Tensor, steps: int, block: int, use: str) -> Batch:
        info, length, k = self.reader.info, self.input_len, self.n_targets
        (rows, cells), run = self.rows_of(block), self.run_of(origins - 1)
        first, stop = self.edges[run, None], self.edges[run + 1, None]
        wanted = origins[:, None] + torch.arange(-length, steps)
        inside = wanted.clamp(first, stop - 1)
        # A run's constants hold past its end too.
        varies = torch.tensor([name not in self.runs.constant for name in info.features])
        cut = take(rows, inside)
        if (outside := inside != wanted).any():
            cut = cut.masked_fill(outside[..., None, None] & varies, torch.nan)
        since = wanted - first
        earliest = int(since.min())
        batch = {
            "values": cut[:, :length, :, :k].contiguous(),
            "targets": cut[:, length:, :, :k].contiguous(),
            "times": self.timeline.seconds(earliest, int(since.max()) + 1)[since - earliest],
            "start": origins - length,
        }
        if info.past or info.known:
            batch["covariates"] = cut[..., k:].clone()
            batch["covariates"][:, length:, :, : len(info.past)] = torch.nan
        if use in ("val", "test"):
            last = fill_forward(batch["values"])[:, -1:]
            last = torch.where(last.isnan(), self.fallback[cells], last)
            batch["last_value"] = last.expand(-1, steps, -1, -1)
        return batch

    def lacks_known(self, n: int) -> str | None:
        for name in self.reader.info.known:
            if name not in self.runs.constant:
                return f"The known-ahead covariate {name!r} changes within a run, and ends with it."
        return None

    def describe(self) -> dict[str, str]:
        lengths = dict.fromkeys([min(self.runs.lengths), max(self.runs.lengths)])
        span = " to ".join(f"{n:,}" for n in lengths)
        rows = {
            "runs": f"{len(self.runs.lengths):,}, of {span} steps",
            "window": f"{self.input_len} steps in, {self.horizon} ahead",
        }
        for split, own in self.members.items():
            rows[split] = f"{len(own):,} runs"
        rows["train"] += f", {self.size('train'):,} windows"
        return rows
