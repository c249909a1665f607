"""What the encoders and readouts of the built-in forecasters have in common."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.heads.patches import Patches
from td_core.heads.series_readouts import Forecasting
from td_core.lattice import Lattice
from td_core.transforms.channels import Window
from td_core.transforms.features import Features

BLOCK_CELLS = 32  # Pretraining shows the model about this many series at once, at the most.


@dataclass(eq=False, repr=False, kw_only=True)
class PretrainedEncoder(nn.Module):
    """An encoder in which no weight depends on the lattice, the seasons, the window or the horizon.

    Args:
        seasons: None, one or two lengths in steps, the shorter first, as in ``[24, 168]``.
        columns: Also learn a direct map from the covariates and the calendar. Those weights are
            for one table. They start at zero.
    """

    in_features: int
    d_model: int
    lattice: Lattice
    features: Features
    seasons: tuple[int, ...] = ()
    columns: bool = False

    reads_window = True

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        seasons = list(self.seasons)
        if len(seasons) > 2 or seasons != sorted(set(seasons)) or min(seasons, default=1) < 1:
            raise ValueError(
                f"encoder.seasons takes up to two rising lengths, as in [24, 168], not {seasons}."
            )
        self.patches = Patches(self.lattice, {})

    @staticmethod
    def window_for(short: int, long: int, horizon: int) -> int:
        """How many steps it is best given, with a ``short`` and a ``long`` season of 1 or more."""
        raise NotImplementedError

    def positions(self, steps: int, horizon: int) -> tuple[int, int, str]:
        """The backbone's time axis: its length in the window and in the horizon, and its sense."""
        raise NotImplementedError

    def _add_columns(self, width: int) -> None:
        if self.columns:
            known = sum(map(self.features.width, self.features.known))
            self.by_column = nn.Linear(self.in_features + known, width, bias=False)
            nn.init.zeros_(self.by_column.weight)

    @staticmethod
    def _columns(channels: Tensor, window: Window, horizon: int) -> Tensor:
        """``(B, T + horizon, N, columns)``: what ``by_column`` reads."""
        own = F.pad(channels, (0, 0, 0, 0, 0, horizon))
        return own if window.known is None else torch.cat([own, window.known.to(own)], -1)


@dataclass(eq=False, repr=False, kw_only=True)
class PretrainedReadout(Forecasting):
    """A readout of which any quantiles may be asked.

    The network gives those at ``levels``. Others lie on straight lines through these, on the scale
    on which a normal distribution's would be exact.
    """

    levels: ClassVar[tuple[float, ...]]

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F)``, or with a last axis for the quantiles and the mean."""
        y = self._distribution(hidden, window)
        levels = [self._between(y, level) for level in self.quantiles or (0.5,)]
        return self.joined(torch.stack(levels, -1), y[..., -1] if self.mean else None)

    def _distribution(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F, levels + 1)``: the quantiles at ``levels``, and then the mean."""
        raise NotImplementedError

    def _between(self, y: Tensor, level: float) -> Tensor:
        levels = self.levels
        if level in levels:
            return y[..., levels.index(level)]
        upper = min(max(sum(known < level for known in levels), 1), len(levels) - 1)
        low, high, wanted = map(NormalDist().inv_cdf, (levels[upper - 1], levels[upper], level))
        return torch.lerp(y[..., upper - 1], y[..., upper], (wanted - low) / (high - low))


def with_axis(lattice: Lattice, name: str, size: int) -> Lattice:
    """``lattice`` with one more axis, last and dense."""
    shape, names = (*lattice.shape, size), (*lattice.names, name)
    if lattice.is_dense:
        return Lattice(shape, names, time=lattice.time)
    last = torch.arange(size, device="cpu").repeat(lattice.n_valid)[:, None]
    coords = torch.cat([lattice.coords.repeat_interleave(size, 0), last], 1)
    return Lattice.from_coords(coords, shape, names, lattice.time)
