"""Readouts that answer with a series' own values. Each starts as a baseline and learns from it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import positive
from td_core.models.channels import Window
from td_core.models.gaps import neighbours
from td_core.models.readouts import Readout
from td_core.registry import register

_RECENT_TOKENS = 8  # the head reads this many; older ones reach it through the backbone
_SEASONS = 4


def _quiet_linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A layer that starts near zero, but not at it, so what feeds it has a gradient at once."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=1e-4)
    return layer


@register("readout", "forecast")
@dataclass(eq=False, repr=False, kw_only=True)
class ForecastReadout(Readout):
    """The next ``horizon`` steps of every series.

    The forecast is the last season repeated, plus three corrections: a linear map of the window,
    shared by all series; a pull, gated by the backbone, towards the same step of earlier seasons,
    the last value and the centre; and a free offset, which covariates known ahead also move.

    Args:
        input_len: The steps in ``values``.
        horizon: The steps to forecast.
        season: The length of the repeating pattern; 1 starts from the last value.
        quantiles: Rising levels, 0.5 among them. The answer gains a last axis for them, along
            which it never falls.
    """

    input_len: int
    horizon: int
    season: int = 1
    quantiles: tuple[float, ...] = ()

    answers = "values"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check()
        features, width = self.features, 2 * self.d_model
        steps = torch.arange(self.horizon) % self.season + self.input_len - self.season
        seasons = min(self.input_len // self.season, _SEASONS)
        anchors = [steps - k * self.season for k in range(seasons)]
        anchors.append(torch.full_like(steps, self.input_len - 1))
        self.register_buffer("anchors", torch.stack(anchors, 1), persistent=False)

        self.n_recent = min(math.ceil(self.input_len / self.patches.steps), _RECENT_TOKENS)
        per_step = features.n_values * max(len(self.quantiles), 1)
        self.summary = nn.Linear(self.n_recent * self.d_model, self.patches.cells * width)
        self.linear = _quiet_linear(self.input_len, self.horizon, bias=False)
        self.gates = _quiet_linear(width, self.horizon * len(anchors))
        self.offsets = _quiet_linear(width, self.horizon * per_step)
        if features.known:
            self.ahead = nn.Linear(2 * sum(map(features.width, features.known)), width)
            self.effects = _quiet_linear(width, per_step)

    def _check(self) -> None:
        positive(input_len=self.input_len, horizon=self.horizon, season=self.season)
        for name, length in (("season", self.season), ("a time patch", self.patches.steps)):
            if length > self.input_len:
                raise ValueError(
                    f"input_len is {self.input_len}, shorter than {name} ({length} steps). "
                    "Lengthen the one or shorten the other."
                )
        levels = list(self.quantiles)
        if levels and not (
            levels == sorted(set(levels)) and 0.5 in levels and levels[0] > 0 and levels[-1] < 1
        ):
            raise ValueError(
                f"quantiles must rise, lie between 0 and 1 and include 0.5, as in [0.1, 0.5, 0.9]; "
                f"got {levels}."
            )

    def point(self, forecast: Tensor) -> Tensor:
        """``forecast`` as one number per value: with quantiles, the median."""
        return forecast[..., self.quantiles.index(0.5)] if self.quantiles else forecast

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F)``, or ``(B, horizon, N, F, quantiles)``."""
        recent = self.norm(hidden[:, -self.n_recent :]).transpose(1, 2).flatten(2)
        summary = self.patches.to_cells(self.summary(recent))  # (B, N, width)
        state = F.gelu(summary)

        series = window.values.permute(0, 2, 3, 1)  # (B, N, F, L)
        anchors = series[..., self.anchors]  # (B, N, F, horizon, anchors)
        start = anchors[..., 0]
        pulls = F.pad(anchors[..., 1:], (0, 1)) - start[..., None]  # the padded 0 is the centre
        gates = self.gates(state).unflatten(-1, (1, self.horizon, -1))
        point = start + (gates * pulls).sum(-1) + self.linear(series.to(recent.dtype))

        offsets = self.offsets(state).unflatten(-1, (self.horizon, -1)).transpose(1, 2)
        if window.known is not None:
            # What matters is the change since the step that the forecast starts from.
            now, then = window.known[:, self.input_len :], window.known[:, self.anchors[:, 0]]
            ahead = self.ahead(torch.cat([now, then], -1).to(recent.dtype))
            offsets = offsets + self.effects(F.gelu(summary[:, None] + ahead))

        point = point.permute(0, 3, 1, 2)
        if not self.quantiles:
            return point + offsets
        offsets = offsets.to(point.dtype).unflatten(-1, (-1, len(self.quantiles)))
        middle = self.quantiles.index(0.5)
        below = F.softplus(offsets[..., :middle]).flip(-1).cumsum(-1).flip(-1)
        above = F.softplus(offsets[..., middle + 1 :]).cumsum(-1)
        median = (point + offsets[..., middle])[..., None]
        return torch.cat([median - below, median, median + above], -1)


@register("readout", "impute")
@dataclass(eq=False, repr=False, kw_only=True)
class ImputeReadout(Readout):
    """The window with its gaps filled: the line between the nearest observations, corrected."""

    answers = "values"

    def __post_init__(self) -> None:
        super().__post_init__()
        width, n_values = 2 * self.d_model, self.features.n_values
        self.summary = nn.Linear(self.d_model, self.patches.steps * self.patches.cells * width)
        # A backbone is causal, so this is how a gap learns of the observation after it.
        self.sides = nn.Linear(4 * n_values, width)
        self.corrections = _quiet_linear(width, 2 * n_values)

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, T, N, F)``. The model puts the observations back."""
        hidden = self.norm(hidden)
        near = neighbours(window.values, window.observed)
        sides = torch.cat([near.before, near.after, near.since, near.until], -1).asinh()
        summary = self.patches.split(self.summary(hidden), window.values.shape[1])
        state = F.gelu(summary + self.sides(sides.to(hidden.dtype)))
        offset, tilt = self.corrections(state).chunk(2, -1)
        return near.line() + offset + tilt * (near.after - near.before)
