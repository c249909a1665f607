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

_DISTINCT_GROUPS = 2**22  # in training; more than any run draws


class _Family(NamedTuple):
    share: float
    seasons: tuple[int, ...]
    windows: tuple[int, int]
    horizons: tuple[int, int]


_FAMILIES = (
    _Family(0.25, (12,), (14, 420), (6, 24)),
    _Family(0.06, (4,), (6, 160), (4, 12)),
    _Family(0.27, (7, 364), (10, 800), (7, 42)),
    _Family(0.02, (5, 260), (10, 600), (5, 30)),
    _Family(0.09, (52,), (16, 420), (4, 52)),
    _Family(0.16, (24, 168), (30, 1000), (12, 120)),
    _Family(0.02, (48, 336), (60, 1400), (24, 144)),
    _Family(0.01, (96, 672), (120, 1600), (24, 192)),
    _Family(0.09, (), (4, 400), (4, 64)),
    _Family(0.03, (0,), (10, 400), (6, 40)),  # any season
)
_SHAPES = (
    (1,),
    (1,),
    (2,),
    (3,),
    (4,),
    (6,),
    (8,),
    (12,),
    (24,),
    (2, 2),
    (2, 3),
    (3, 4),
    (2, 6),
    (4, 6),
    (2, 2, 3),
)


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
    seasons = (int(random.integers(2, 32)),) if family.seasons == (0,) else family.seasons
    shortest, longest = family.windows
    window = round(shortest * (longest / shortest) ** (random.random() ** 0.55))
    horizon = int(random.integers(family.horizons[0], family.horizons[1] + 1))
    horizon = min(horizon * (3 if random.random() < 0.03 else 1), max(window, family.horizons[0]))
    past, known = (int(random.geometric(0.6)) * (random.random() < p) for p in (0.12, 0.3))
    return Layout(_SHAPES[random.integers(len(_SHAPES))], seasons, window, horizon, past, known)


def draw_group(seed: list[int], series: int, clear: float = 0.0) -> tuple[Layout, Tensor]:
    """A layout, and ``(copies, steps, cells, features)`` values of about ``series`` series."""
    random = np.random.default_rng([*seed, 0])
    layout = draw_layout(random)
    copies = max(1, round(series / math.prod(layout.shape)))
    steps = layout.input_len + layout.horizon
    source = SyntheticSource(
        [*seed, 1], (copies, *layout.shape), steps, layout.seasons, layout.past, layout.known, clear
    )
    rows = source[:]
    if random.random() < 0.15:  # The window reaches back past the start of the table.
        rows[: int(random.uniform(0, 0.8) * layout.input_len)] = torch.nan
    return layout, rows.unflatten(1, (copies, -1)).transpose(0, 1)


class SyntheticDataModule(LatticeDataModule):
    """Made-up lattices for ``td_lightning.Pretrainer``. No training batch comes twice.

    A batch is one group of lattices, with a ``layout`` of its own, and the ``values``, ``targets``
    and ``covariates`` of a ``SeriesDataModule``'s.

    Args:
        batch_size: About how many series a batch has, on each device.
        epoch_batches: The batches in an epoch, over all devices.
        val_batches: The batches in a validation, and in a test. They are always the same.
        seed: Which series are made.
        clear: About which share of the series get a trend or a long season far above their noise.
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
