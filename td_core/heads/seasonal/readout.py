"""The ``fold`` readout: a weighted mean of the forecasts, corrected, with quantiles around it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.heads.pretrained import PretrainedReadout
from td_core.heads.seasonal.base_forecasts import N_BASE_FORECASTS, N_CORRECTIONS
from td_core.heads.seasonal.input_features import N_INPUT_FEATURES
from td_core.ops.common.precision import no_autocast
from td_core.registry import register
from td_core.transforms.channels import Window
from td_core.transforms.imputation import last_observed

LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
_MIDDLE = LEVELS.index(0.5)


@register("readout", "fold")
@dataclass(eq=False, repr=False, kw_only=True)
class FoldReadout(PretrainedReadout):
    """The whole horizon in one pass, after the ``fold`` encoder.

    Args:
        linear_steps: Stored models may blend in a linear map of this many steps.
    """

    linear_steps: int = 0

    levels = LEVELS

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

    def _blended(self, y: Tensor, window: Window) -> Tensor:
        """``y``, moved by ``share`` of the way to ``level + (window - level) @ matrix``."""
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
        y = y.unflatten(1, window.values[:, 0].shape).transpose(0, 1)
        return self._blended(y, window) if self.linear_steps else y


def _lean(above: Tensor, below: Tensor) -> Tensor:
    """The mean less the median, as the quantiles give it by the trapezoid rule."""
    inner, middle, outer = (above - below.flip(-1)).split(1, -1)
    return 0.2 * inner + 0.1125 * middle + 0.0625 * outer
