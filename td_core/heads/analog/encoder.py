"""The ``analog`` encoder: tokens for a series' window, finer near its end, and for its horizon."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.heads.analog.context import (
    N_SERIES_FEATURES,
    N_STEP_FEATURES,
    Columns,
    Context,
    read_context,
)
from td_core.heads.analog.related import Groups
from td_core.heads.pretrained import BLOCK_CELLS, PretrainedEncoder, with_axis
from td_core.lattice import Lattice
from td_core.lattice.partition import cut_into_blocks
from td_core.models.folded import BLOCK
from td_core.ops.common.precision import no_autocast
from td_core.registry import register
from td_core.transforms.channels import Window

STEP_WIDTH = 32
FINE, COARSE = 4, 32  # the steps in a token
FINE_STEPS = 96  # at the window's end. The horizon's tokens are fine too.
_COARSE_WIDTH = 16  # of a step in a coarse token
_OUT_OF_LINE = 0.3  # the affinity of two series that differ in more than one label


class Encoded(NamedTuple):
    """What the encoder hands to the readout: the context, and a state for each of its steps."""

    context: Context
    steps: Tensor


def token_counts(steps: int, horizon: int) -> tuple[int, int, int]:
    """How many coarse and fine tokens hold a window, and how many fine ones its horizon."""
    coarse = math.ceil(max(steps - FINE_STEPS, 0) / COARSE)
    return coarse, math.ceil(min(steps, FINE_STEPS) / FINE), math.ceil(horizon / FINE)


@register("encoder", "analog")
@dataclass(eq=False, repr=False, kw_only=True)
class AnalogEncoder(PretrainedEncoder):
    """Tokens for the window and for the steps to forecast, for each target of each cell."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.patches.tokens = with_axis(self.lattice, "(target)", self.features.n_values)
        for name, index in _groups_of(self.lattice, self.patches.tokens)._asdict().items():
            self.register_buffer(name, index, persistent=False)
        self.of_step = nn.Linear(N_STEP_FEATURES, STEP_WIDTH)
        self.of_series = nn.Linear(N_SERIES_FEATURES, STEP_WIDTH + self.d_model)
        self.narrow = nn.Linear(STEP_WIDTH, _COARSE_WIDTH, bias=False)
        self.coarse = nn.Linear(COARSE * _COARSE_WIDTH, self.d_model)
        self.fine = nn.Linear(FINE * STEP_WIDTH, self.d_model)
        self._add_columns(STEP_WIDTH)

    @staticmethod
    def window_for(short: int, long: int, horizon: int) -> int:
        """Six weeks of hours, three years of days, or ten of weeks, as in pretraining."""
        wanted = max(6 * long if long <= 7 * short else 3 * long + 8 * short, 10 * short, 512)
        return max(min(wanted, 3072 if 2 * long <= 3072 else 4096), min(3 * short, 8192))

    def positions(self, steps: int, horizon: int) -> tuple[int, int, str]:
        coarse, fine, ahead = token_counts(steps, horizon)
        older = f", but for the first {coarse:,}, which have {COARSE}" * bool(coarse)
        return coarse + fine, ahead, f"tokens of {FINE} steps{older}"

    def forward(
        self, channels: Tensor, window: Window, covariates: Tensor | None, horizon: int
    ) -> tuple[Tensor, Window]:
        """The ``(B, tokens, N * F, d_model)`` stream, and the window with ``Encoded``."""
        features, values, own = self.features, window.raw, None
        if self.columns:
            own = self.by_column(self._columns(channels, window, horizon))
            own = own.transpose(1, 2).flatten(0, 1).repeat_interleave(features.n_values, 0)
        n_words = [len(features.categories.get(name, ())) for name in features.covariates]
        context = self.read(values, covariates, len(features.past), n_words, self.seasons, horizon)
        stream, encoded = self.embed(context, own)
        # With nothing in its window, a series keeps the scale of its history.
        shape, empty = values[:, :1].shape, ~window.observed.any(1, keepdim=True)
        offset = torch.where(empty, window.offset, context.scaling.centre.view(shape))
        factor = torch.where(empty, window.factor, context.scaling.scale.view(shape))
        return stream, window._replace(offset=offset, factor=factor, ahead=encoded)

    def read(
        self,
        values: Tensor,
        covariates: Tensor | None,
        n_past: int,
        n_words: Sequence[int],
        seasons: Sequence[int],
        horizon: int,
    ) -> Context:
        """The context of ``(B, T, N, F)`` values, for any covariates, seasons and horizon."""
        columns, length = None, values.shape[1] + horizon
        groups = Groups(*map(self.get_buffer, Groups._fields))
        with torch.no_grad(), no_autocast(values):
            if covariates is not None:
                x = covariates.permute(0, 2, 3, 1).flatten(0, 1).to(values.dtype)
                x = F.pad(x, (0, length - x.shape[-1]), value=torch.nan)
                columns = Columns(x.repeat_interleave(values.shape[-1], 0), n_past, n_words)
            related = groups._replace(affinity=groups.affinity.to(values.dtype))
            series = values.flatten(2).mT.flatten(0, 1).contiguous()
            alone = groups.members.shape[1] == 1
            return read_context(series, columns, None if alone else related, seasons, horizon)

    def embed(self, context: Context, own: Tensor | None = None) -> tuple[Tensor, Encoded]:
        """The stream. ``own`` is added to each step's state."""
        dtype, steps = self.of_step.weight.dtype, context.usable.shape[-1]
        horizon = context.of_steps.shape[1] - steps
        series = self.of_series(context.of_series.to(dtype))[:, None]
        states = self.of_step(context.of_steps.to(dtype))
        states = states + F.gelu(states + series[..., :STEP_WIDTH] + (0 if own is None else own))
        n_coarse, n_fine, n_ahead = token_counts(steps, horizon)
        padding = n_coarse * COARSE + n_fine * FINE - steps, n_ahead * FINE - horizon
        sizes = [n_coarse * COARSE, (n_fine + n_ahead) * FINE]
        old, new = F.pad(states, (0, 0, *padding)).split(sizes, 1)
        tokens = self.fine(new.unflatten(1, (-1, FINE)).flatten(2))
        if n_coarse:
            old = self.coarse(self.narrow(old).unflatten(1, (-1, COARSE)).flatten(2))
            tokens = torch.cat([old, tokens], 1)
        tokens = (tokens + series[..., STEP_WIDTH:]).unflatten(0, (-1, self.patches.tokens.n_valid))
        return tokens.transpose(1, 2), Encoded(context, states)


def _groups_of(cells: Lattice, series: Lattice) -> Groups:
    """The ``series`` of each block of ``cells``. Those that differ in one label are closest."""
    if cells.names[:1] == (BLOCK,):
        sizes = cells.coords[:, 0].unique(return_counts=True)[1].tolist()
        blocks = list(torch.arange(cells.n_valid, device="cpu").split(sizes))
    else:
        blocks = cut_into_blocks(cells, BLOCK_CELLS)
    targets = torch.arange(series.shape[-1], device="cpu")
    blocks = [(block[:, None] * len(targets) + targets).flatten() for block in blocks]
    members = nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=-1)
    real = members >= 0
    place = real.flatten().nonzero()[:, 0][members[real].argsort()]
    coords = series.coords[members]
    apart = (coords[:, :, None] != coords[:, None]).sum(-1)
    affinity = torch.where(apart == 1, 1.0, _OUT_OF_LINE) * (apart > 0) * real[:, None]
    return Groups(members.clamp(min=0), place, affinity)
