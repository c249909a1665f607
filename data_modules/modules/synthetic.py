"""Batches of made-up lattices, each of another shape, for pretraining."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_modules.batching.loaders import Batch
from data_modules.batching.splits import SPLITS, Splits
from data_modules.modules.base import LatticeDataModule
from data_modules.reading.reader import Reader
from data_modules.sources.synthetic.source import SyntheticSource
from td_core.checks import plain_arguments, positive
from td_core.heads.series_readouts import LONGEST_PASS

_DISTINCT_GROUPS = 2**22  # in training; more than any run draws


class _Family(NamedTuple):
    share: float
    seasons: tuple[int, ...]
    windows: tuple[int, int]
    horizons: tuple[int, int]


_FAMILIES = (
    _Family(0.14, (12,), (12, 520), (4, 36)),
    _Family(0.03, (12,), (100, 520), (18, 72)),
    _Family(0.05, (4,), (6, 240), (4, 20)),
    _Family(0.15, (7, 364), (14, 1150), (7, 64)),
    _Family(0.07, (7, 364), (400, 1150), (14, 120)),  # long enough to show a year's pattern
    _Family(0.015, (5, 260), (10, 800), (5, 40)),
    _Family(0.005, (6, 312), (10, 900), (6, 40)),
    _Family(0.11, (52,), (16, 540), (4, 52)),
    _Family(0.17, (24, 168), (48, 1010), (12, 168)),
    _Family(0.07, (48, 336), (96, 2020), (24, 336)),
    _Family(0.025, (96, 672), (192, 3080), (24, 192)),
    _Family(0.015, (144, 1008), (288, 3080), (24, 288)),
    _Family(0.005, (288, 2016), (576, 4100), (24, 288)),
    _Family(0.06, (), (4, 80), (3, 12)),
    _Family(0.03, (), (20, 520), (4, 64)),
    _Family(0.02, (0,), (10, 600), (6, 40)),  # any season
    _Family(0.035, (0, 0), (40, 1100), (6, 80)),  # any two
)
_SHAPES = (
    *[(1,)] * 7,
    *((2,), (3,), (4,), (5,), (8,), (12,), (20,), (32,)),
    *((2, 2), (2, 4), (3, 5), (2, 8), (4, 8), (2, 2, 5)),
)
_ORIGINS = 4  # the most windows that are cut from one series
_SERIES_PER_ORIGIN = 48  # A smaller batch has fewer origins, and so more different series.


class Layout(NamedTuple):
    """The sizes of one group of lattices."""

    shape: tuple[int, ...]
    seasons: tuple[int, ...]
    input_len: int
    horizon: int
    past: int
    known: int


def draw_layout(random: np.random.Generator) -> Layout:
    """Sizes like those of monthly, daily, hourly and other tables. Long windows are favoured."""
    family = _FAMILIES[random.choice(len(_FAMILIES), p=[each.share for each in _FAMILIES])]
    seasons = family.seasons
    if 0 in seasons:
        short = int(random.integers(2, 32))
        longer = short * random.choice([5, 6, 7, 7, 7, random.uniform(1.6, 14)])
        seasons = (short, int(longer))[: len(seasons)]

    def between(least: int, most: int, power: float) -> int:
        return round(least * (most / least) ** (random.random() ** power))

    window, horizon = between(*family.windows, 0.4), between(*family.horizons, 0.8)
    horizon = horizon * (between(2, 12, 1) if random.random() < 0.08 else 1)
    horizon = int(min(horizon, 1.5 * window + 2 * family.horizons[0], LONGEST_PASS))
    past, known = (int(random.geometric(0.5)) * (random.random() < p) for p in (0.3, 0.35))
    shape = _SHAPES[random.integers(len(_SHAPES))]
    return Layout(shape, seasons, window, horizon, min(past, 6), min(known, 6))


def draw_group(seed: list[int], series: int, clear: float = 0.0) -> tuple[Layout, Tensor]:
    """A layout, and ``(copies, steps, cells, features)`` values that cost as ``series`` series do.

    A series of 600 steps with a short horizon counts as one.
    """
    random = np.random.default_rng([*seed, 0])
    layout = draw_layout(random)
    window, horizon, cells = layout.input_len, layout.horizon, math.prod(layout.shape)
    steps = window + horizon
    cost = (400 + steps * (1 + (layout.past + layout.known) / 6) + window * horizon / 120) / 1000
    origins = max(1, min(_ORIGINS, series // _SERIES_PER_ORIGIN))
    copies, apart = max(1, round(series / cost / cells / origins)), horizon + 1
    shape, length = (copies, *layout.shape), steps + apart * (origins - 1)
    source = SyntheticSource(
        [*seed, 1], shape, length, layout.seasons, layout.past, layout.known, clear
    )
    rows = source[:].flatten(1, -2).unflatten(1, (copies, cells)).transpose(0, 1)
    rows = torch.cat([rows[:, apart * i : apart * i + steps] for i in range(origins)])
    # Wild values matter most near the origin, where they would seldom fall by chance.
    copy, cell = (random.random((len(rows), cells)) < 0.02).nonzero()
    step = window - (window ** random.random(len(copy))).astype(int)
    usual = rows[copy, :window, cell, 0].abs().nanmean(1)
    rows[copy, step, cell, 0] += usual * torch.from_numpy(1000 ** random.random(len(copy))).float()
    # Some tables begin within the window, and some series are new.
    for size, share in ((len(rows), 1, 1), 0.04), ((len(rows), 1, cells), 0.08 * (cells > 1)):
        begins = (window - window ** random.random(size) ** 0.7) * (random.random(size) < share)
        rows[..., 0].masked_fill_(
            torch.from_numpy(np.arange(steps)[:, None] < begins - 1), torch.nan
        )
    return layout, rows


class SyntheticDataModule(LatticeDataModule):
    """Made-up lattices for ``td_lightning.Pretrainer``. No training batch comes twice.

    A batch is one group of lattices, with a ``layout`` of its own, and the ``values``, ``targets``
    and ``covariates`` of a ``SeriesDataModule``'s.

    Args:
        batch_size: About how many series a batch has on each device: more if they are short.
        epoch_batches: The batches in an epoch, over all devices.
        val_batches: The batches in a validation, and in a test. They are always the same.
        seed: Which series are made.
        clear: As for ``SyntheticSource``.
        num_workers: Processes that make batches ahead.
    """

    @plain_arguments()
    def __init__(
        self,
        batch_size: int = 48,
        epoch_batches: int = 500,
        val_batches: int = 40,
        seed: int = 0,
        clear: float = 0.0,
        num_workers: int = 0,
    ) -> None:
        super().__init__(1, None, None, num_workers)  # An item is a whole group of lattices.
        positive(batch_size=batch_size, epoch_batches=epoch_batches, val_batches=val_batches)
        self._sizes = batch_size, epoch_batches, val_batches, seed, clear
        self.cap_epochs = True

    def _read(self, signature: Mapping[str, Any] | None) -> Splits:
        # The model that is saved is for one series with no covariates, as this source has.
        source = SyntheticSource([0], (1,), 64)
        return _Groups(
            Reader(source, source.lattice, source.info, signature, "error"), *self._sizes
        )


@dataclass
class _Groups(Splits):
    series: int
    epoch_batches: int
    val_batches: int
    seed: int
    clear: float

    def size(self, split: str) -> int:
        return {"train": _DISTINCT_GROUPS, "predict": 1}.get(split, self.val_batches)

    def cap(self, split: str) -> int:
        return self.epoch_batches if split == "train" else self.val_batches

    def check(self, split: str) -> None:
        """Every split can be made."""

    def batch(self, split: str, indices: Tensor) -> Batch:
        layout, rows = draw_group(
            [self.seed, (*SPLITS, "predict").index(split), int(indices)], self.series, self.clear
        )
        values, targets = rows[..., :1].split([layout.input_len, layout.horizon], 1)
        batch: dict[str, Any] = {"values": values, "targets": targets, "layout": layout}
        if layout.past or layout.known:
            batch["covariates"] = rows[..., 1:].clone()
            batch["covariates"][:, layout.input_len :, :, : layout.past] = torch.nan
        return batch | {"index": indices}

    def training_rows(self) -> Tensor:
        return torch.arange(len(self.reader))

    def describe(self) -> dict[str, str]:
        return {"batches": f"about {self.series} made-up series each"}
