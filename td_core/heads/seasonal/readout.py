"""The ``fold`` readout: a weighted mean of the forecasts, corrected, with quantiles around it."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.heads.seasonal.base_forecasts import N_BASE_FORECASTS, N_CORRECTIONS
from td_core.heads.seasonal.input_features import N_INPUT_FEATURES
from td_core.heads.series_readouts import Forecasting
from td_core.ops.common.precision import no_autocast
from td_core.registry import register
from td_core.transforms.channels import Window
from td_core.transforms.imputation import last_observed

# The quantiles that the network gives. Others lie on straight lines through these, on the scale
# on which a normal distribution's would be exact.
LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
_MIDDLE = LEVELS.index(0.5)


@register("readout", "fold")
@dataclass(eq=False, repr=False, kw_only=True)
class FoldReadout(Forecasting):
    """The whole horizon in one pass, after the ``fold`` encoder. Any quantiles may be asked for.

    Args:
        linear_steps: Blend in a linear map of this many steps, which ``set_linear`` gives.
    """

    linear_steps: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        width = 2 * self.d_model
        self.sizes = [N_BASE_FORECASTS, N_CORRECTIONS, len(LEVELS) - 1, 1, 1, 1]
        self.by_token = nn.Linear(self.d_model, width)
        self.by_step = nn.Linear(N_INPUT_FEATURES, width, bias=False)
        self.out = nn.Linear(width, sum(self.sizes))
        nn.init.normal_(self.out.weight, std=1e-3)
        nn.init.zeros_(self.out.bias)
        if self.linear_steps:
            self._require_in_window("linear_steps", self.linear_steps, "readout.linear_steps")
            self.matrix: Tensor
            self.share: Tensor
            self.register_buffer("matrix", torch.zeros(self.linear_steps, self.horizon))
            self.register_buffer("share", torch.zeros(()))

    def set_linear(self, matrix: Tensor, share: float) -> None:
        """Move each forecast this ``share`` of the way to ``level + (window - level) @ matrix``.

        ``level`` is the mean of the last ``linear_steps`` steps, with their gaps filled forward.
        """
        self.matrix.copy_(matrix)
        self.share.fill_(share)

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F)``, or with a last axis for the quantiles and the mean."""
        y = self._distribution(hidden, window)
        if self.linear_steps:
            y = self._blended(y, window)
        levels = [_between(y, level) for level in self.quantiles or (0.5,)]
        return self.joined(torch.stack(levels, -1), y[..., -1] if self.mean else None)

    def _blended(self, y: Tensor, window: Window) -> Tensor:
        recent = (x[:, -self.linear_steps :] for x in (window.values, window.observed))
        filled, latest = last_observed(*recent)
        begun = latest >= 0
        level = filled.sum(1, keepdim=True) / begun.sum(1, keepdim=True).clamp(min=1)
        with no_autocast(y):
            mapped = torch.einsum("btnf,th->bhnf", (filled - level) * begun, self.matrix.to(y))
        # The quantiles move with the median.
        own = torch.cat([*[y[..., _MIDDLE, None]] * len(LEVELS), y[..., -1:]], -1)
        return y + self.share * begun[:, -1:, ..., None] * ((level + mapped)[..., None] - own)

    def _distribution(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F, 8)``: the quantiles at ``LEVELS``, and then the mean."""
        ahead: Any = window.ahead
        if ahead is None:
            raise ValueError("The fold readout needs encoder: {kind: fold}.")
        forecasts, phases = ahead.forecasts, self.patches.tokens.shape[-1]
        n_cycles = -(-self.horizon // phases)  # at least those that hold the horizon
        tokens = hidden[:, -n_cycles:].unflatten(2, (-1, phases)).permute(1, 3, 0, 2, 4)
        tokens = self.norm(tokens.flatten(2, 3).flatten(0, 1)[ahead.token])
        state = F.gelu(self.by_token(tokens) + self.by_step(ahead.channels.to(tokens.dtype)))
        parts = self.out(state).to(forecasts.base.dtype).split(self.sizes, -1)
        choice, gates, gaps, size, offset, skew = parts
        size = ahead.unit[:, None] * (6 * (size / 3).tanh()).exp()
        median = (
            forecasts.base[..., None]
            + ((2 * choice).softmax(-1) * forecasts.others).sum(-1, keepdim=True)
            + (gates * forecasts.corrections).sum(-1, keepdim=True)
            + size * offset
        )
        gaps = size * F.softplus(2 * gaps)
        below = gaps[..., :_MIDDLE].cumsum(-1).flip(-1)
        above = gaps[..., _MIDDLE:].cumsum(-1)
        mean = median + (above[..., 1:2] + below[..., 1:2]) * skew / 4 + _lean(above, below)
        y = torch.cat([median - below, median, median + above, mean], -1)
        return y.unflatten(1, window.values[:, 0].shape).transpose(0, 1)


def _lean(above: Tensor, below: Tensor) -> Tensor:
    """The mean less the median, as the quantiles give it by the trapezoid rule."""
    inner, middle, outer = (above - below.flip(-1)).split(1, -1)
    return 0.2 * inner + 0.1125 * middle + 0.0625 * outer


def _between(y: Tensor, level: float) -> Tensor:
    if level in LEVELS:
        return y[..., LEVELS.index(level)]
    upper = min(max(sum(known < level for known in LEVELS), 1), len(LEVELS) - 1)
    low, high, wanted = map(NormalDist().inv_cdf, (LEVELS[upper - 1], LEVELS[upper], level))
    return torch.lerp(y[..., upper - 1], y[..., upper], (wanted - low) / (high - low))
