"""The ``fold`` encoder: each series becomes a small lattice of cycle x phase."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.heads.pretrained import PretrainedEncoder, with_axis
from td_core.heads.seasonal.base_forecasts import BaseForecasts, base_forecasts
from td_core.heads.seasonal.covariate_effects import covariate_effects
from td_core.heads.seasonal.input_features import N_INPUT_FEATURES, input_features
from td_core.lattice.partition import lines_of
from td_core.models.folded import BLOCK, PHASE
from td_core.ops.common.precision import no_autocast
from td_core.registry import register
from td_core.transforms.channels import Window
from td_core.transforms.scalers import nonzero

MOST_PHASES = 13  # A longer season has several steps in each token.
PAST_TOKENS = 120  # Older steps reach the network through the forecasts alone.
_PLAIN_PHASES, _PLAIN_TOKENS_AHEAD = 8, 48  # for a series with no season


class Ahead(NamedTuple):
    """What the encoder hands to the readout. Each is ``(horizon, series, ...)``.

    Attributes:
        forecasts: The simple forecasts.
        channels: The steps' channels.
        unit: ``(series,)``, the size of a usual error.
        token: ``(horizon,)``, each step's token, counted back from the last.
    """

    forecasts: BaseForecasts
    channels: Tensor
    unit: Tensor
    token: Tensor


@register("encoder", "fold")
@dataclass(eq=False, repr=False, kw_only=True)
class FoldEncoder(PretrainedEncoder):
    """Tokens for the window's latest cycles and for the steps to forecast, for each target."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.season = self.seasons[0] if self.seasons else 1
        self.phases = math.ceil(self.season / math.ceil(self.season / MOST_PHASES))
        self.phases = self.phases if self.season > 1 else _PLAIN_PHASES
        series = with_axis(self.lattice, "(target)", self.features.n_values)
        self.patches.tokens = with_axis(series, PHASE, self.phases)
        self.lines: Tensor
        sizes = zip(series.names, series.shape, strict=True)
        has_peers = [size > 1 and name != BLOCK for name, size in sizes]
        self.register_buffer("lines", lines_of(series)[has_peers], persistent=False)
        width = 2 * self.d_model
        self.embed = nn.Sequential(
            nn.Linear(N_INPUT_FEATURES, width), nn.GELU(), nn.Linear(width, self.d_model)
        )
        self._add_columns(self.d_model)

    @staticmethod
    def window_for(short: int, long: int, horizon: int) -> int:
        return max(min(max(42 * short, 2 * long + 6 * short, 6 * horizon, 400), 1536), 3 * short)

    def positions(self, steps: int, horizon: int) -> tuple[int, int, str]:
        cycle, behind, ahead = self.cycles(steps, horizon)
        return behind, ahead, f"cycles of {cycle:,} steps, each in {self.phases} phases"

    def cycles(self, length: int, horizon: int) -> tuple[int, int, int]:
        """The steps in a cycle, and how many cycles hold the window's end and the horizon."""
        cycle = self.season
        if cycle == 1:
            cycle = self.phases * math.ceil(horizon / _PLAIN_TOKENS_AHEAD)
        behind = min(math.ceil(length / cycle), PAST_TOKENS // self.phases)
        return cycle, behind, math.ceil(horizon / cycle)

    def forward(
        self, channels: Tensor, window: Window, covariates: Tensor | None, horizon: int
    ) -> tuple[Tensor, Window]:
        """The ``(B, cycles, N * F * phases, d_model)`` stream, and the window with ``Ahead``."""
        batch, length = window.values.shape[:2]
        cycle, behind, to_come = self.cycles(length, horizon)
        n_cycles = behind + to_come
        kept = min(length, behind * cycle) + horizon
        steps = torch.arange(horizon - kept, horizon, device=channels.device) + behind * cycle
        token = steps * self.phases // cycle

        with torch.no_grad(), no_autocast(channels):
            forecasts, told, unit = self._input_features(window, covariates, horizon, kept)
        tokens = _pooled(told, token, n_cycles * self.phases)
        stream = self.embed(tokens.to(channels.dtype))
        if self.columns:
            own = self._columns(channels, window, horizon)
            own = _pooled(_by_step(own[:, -kept:]), token, len(stream))
            stream = stream + self.by_column(own).repeat_interleave(self.features.n_values, 1)
        stream = stream.unflatten(0, (n_cycles, -1)).unflatten(2, (batch, -1))
        later = BaseForecasts._make(
            [*(part[-horizon:] for part in forecasts[:3]), forecasts.evidence]
        )
        ahead = Ahead(later, told[-horizon:], unit, token[-horizon:] - len(tokens))
        return stream.permute(2, 0, 3, 1, 4).flatten(2, 3), window._replace(ahead=ahead)

    def _input_features(
        self, window: Window, covariates: Tensor | None, horizon: int, kept: int
    ) -> tuple[BaseForecasts, Tensor, Tensor]:
        (batch, length), n_values = window.values.shape[:2], self.features.n_values

        def through_horizon(x: Tensor) -> Tensor:
            return F.pad(_by_step(x).flatten(1).to(window.values.dtype), (0, 0, 0, horizon))

        seen = through_horizon(window.observed)
        z = through_horizon(window.values) * seen
        zero = (-window.offset / nonzero(window.factor)).expand_as(window.values[:, :1]).flatten()
        below = (seen * (z < zero - 1e-4)).any(0)
        zero = torch.where(below, torch.nan, zero)
        if covariates is not None:
            short = length + horizon - covariates.shape[1]
            covariates = F.pad(_by_step(covariates), (0, 0, 0, 0, 0, short), value=torch.nan)
            covariates = covariates.repeat_interleave(n_values, 1).to(z.dtype)
        # Each sample's lines get numbers of their own.
        first = torch.arange(batch, device=z.device)[:, None] * (z.shape[1] // batch)
        lines = [(first + line).flatten() for line in self.lines]
        effects, evidence = zip(
            *covariate_effects(z, seen, covariates, self.features, self.season, length), strict=True
        )
        forecasts = base_forecasts(z, seen, zero, effects, self.seasons or (1,), lines)
        return forecasts, *input_features(
            z, seen, zero, forecasts, evidence, lines, self.season, horizon, kept
        )


def _by_step(x: Tensor) -> Tensor:
    """``(B, T, N, C)`` to ``(T, B * N, C)``."""
    return x.transpose(0, 1).flatten(1, 2)


def _pooled(x: Tensor, token: Tensor, n_tokens: int) -> Tensor:
    """The mean of each token's steps, and 0 for a token that has none."""
    sizes = x.new_zeros(n_tokens).index_add(0, token, x.new_ones(len(token))).clamp(min=1)
    return x.new_zeros(n_tokens, *x.shape[1:]).index_add(0, token, x) / sizes[:, None, None]
