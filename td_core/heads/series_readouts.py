"""Readouts that answer with a series' own values: its next steps, or its gaps."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import positive
from td_core.heads.readouts import Readout
from td_core.registry import register
from td_core.transforms.channels import Window
from td_core.transforms.imputation import neighbours

LONGEST_PASS = 1024  # the most leads that pretraining forecasts at once
_RECENT_TOKENS = 8  # the head reads this many; older ones reach it through the backbone
_SEASONS = 4
_STEP_WIDTH = 32
_GATE_GAIN = 4  # lets the gate shut within the few hundred steps of a short run


def _near_zero_linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A layer that starts near zero, but not at it, so what feeds it has a gradient at once."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=1e-4)
    return layer


@dataclass(eq=False, repr=False, kw_only=True)
class Forecasting(Readout):
    """The base of readouts that forecast: they answer ``(B, horizon, N, F, [quantiles])``.

    Args:
        input_len: The steps in ``values``.
        horizon: The steps to forecast.
        quantiles: Rising levels, 0.5 among them. The answer gains a last axis for them, along
            which it never falls.
        mean: Forecast the mean too, which adds up over series as medians do not. It is one more
            entry on that last axis, after the quantiles or after the single point forecast.
    """

    input_len: int
    horizon: int
    quantiles: tuple[float, ...] = ()
    mean: bool = False

    answers = "values"
    forecasts_any_lead = False  # whether its weights serve a longer horizon than its own

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(input_len=self.input_len, horizon=self.horizon)
        self._require_in_window("a time patch", self.patches.steps, "encoder.size.time")
        levels = list(self.quantiles)
        if levels and not (
            levels == sorted(set(levels)) and 0.5 in levels and levels[0] > 0 and levels[-1] < 1
        ):
            raise ValueError(
                f"quantiles must rise, lie between 0 and 1 and include 0.5, as in [0.1, 0.5, 0.9]; "
                f"got {levels}."
            )

    def _require_in_window(self, what: str, steps: int, key: str) -> None:
        if steps > self.input_len:
            raise ValueError(
                f"input_len is {self.input_len}, shorter than {what} ({steps} steps). Set "
                f"input_len to at least {steps}, or {key} to at most {self.input_len}."
            )

    def pass_for(self, steps: int) -> int:
        """How many leads a rollout of ``steps`` forecasts at once."""
        return max(self.horizon, min(steps, LONGEST_PASS) * self.forecasts_any_lead)

    @property
    def n_levels(self) -> int:
        """The number of quantiles, or 1 for a point forecast."""
        return max(len(self.quantiles), 1)

    def joined(self, levels: Tensor, mean: Tensor | None = None) -> Tensor:
        """The answer, from the ``(..., n_levels)`` quantiles or point forecast and the mean."""
        if mean is not None:
            return torch.cat([levels, mean[..., None]], -1)
        return levels if self.quantiles else levels[..., 0]

    def point(self, forecast: Tensor) -> Tensor:
        """``forecast`` as one number per value: with quantiles, the median."""
        if self.quantiles:
            return forecast[..., self.quantiles.index(0.5)]
        return forecast[..., 0] if self.mean else forecast

    def quantiles_of(self, forecast: Tensor) -> Tensor:
        """The quantiles alone, on the last axis."""
        if not self.quantiles:
            raise ValueError("This model forecasts no quantiles. Train it with some.")
        return forecast[..., : self.n_levels]

    def mean_of(self, forecast: Tensor) -> Tensor:
        """The forecast of the mean."""
        if not self.mean:
            raise ValueError("This model does not forecast the mean. Train it with mean: true.")
        return forecast[..., self.n_levels]


@register("readout", "linear")
@dataclass(eq=False, repr=False, kw_only=True)
class LinearForecastReadout(Forecasting):
    """One linear map from a cell's tokens to its forecast, so that the backbone does all the work.

    It reads neither the window's values nor the covariates of the steps ahead.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        n_tokens = math.ceil(self.input_len / self.patches.steps)
        per_cell = self.horizon * self.features.n_values * (self.n_levels + self.mean)
        self.head = nn.Linear(n_tokens * self.d_model, self.patches.cells * per_cell)

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F)``, or ``(B, horizon, N, F, quantiles)``."""
        y = self.patches.to_cells(self.head(self.norm(hidden).transpose(1, 2).flatten(2)))
        y = y.unflatten(-1, (self.horizon, self.features.n_values, -1)).transpose(1, 2)
        levels = y[..., : self.n_levels]
        levels = levels.sort(-1).values if self.quantiles else levels
        return self.joined(levels, y[..., -1] if self.mean else None)


@register("readout", "forecast")
@dataclass(eq=False, repr=False, kw_only=True)
class ForecastReadout(Forecasting):
    """The next ``horizon`` steps of every series.

    The forecast is the last season repeated, plus corrections that a small network sets for each
    step, from the backbone's summary, the step's own history and the covariates known ahead:

    - pulls towards the same step of earlier seasons, their median, the last value and the centre;
    - an offset and a linear map of the window, behind a gate. A series that repeats exactly has no
      seasonal pull and can shut the gate, so its forecast stays exact.

    Args:
        season: The length of the repeating pattern; 1 starts from the last value.
    """

    season: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        positive(season=self.season)
        self._require_in_window("season", self.season, "readout.season")
        features, width = self.features, 2 * self.d_model
        steps = torch.arange(self.horizon) % self.season + self.input_len - self.season
        seasons = min(self.input_len // self.season, _SEASONS)
        anchors = [steps - k * self.season for k in range(seasons)]
        anchors.append(torch.full_like(steps, self.input_len - 1))
        self.anchors: Tensor
        self.register_buffer("anchors", torch.stack(anchors, 1), persistent=False)

        self.n_recent = min(math.ceil(self.input_len / self.patches.steps), _RECENT_TOKENS)
        n_pulls = len(anchors) + 1
        self.summary = nn.Linear(self.n_recent * self.d_model, self.patches.cells * width)
        self.by_step = nn.Linear(width, self.horizon * _STEP_WIDTH)
        self.by_feature = nn.Linear(width, features.n_values * _STEP_WIDTH)
        self.by_history = nn.Linear(2 * n_pulls + len(anchors), _STEP_WIDTH)
        if features.known:
            known = sum(map(features.width, features.known))
            self.by_known = nn.Linear(2 * known, features.n_values * _STEP_WIDTH)
        self.linear = _near_zero_linear(self.input_len, self.horizon, bias=False)
        self.gates = _near_zero_linear(_STEP_WIDTH, n_pulls + 1)
        self.offsets = _near_zero_linear(_STEP_WIDTH, self.n_levels)
        if self.mean:
            self.to_mean = _near_zero_linear(_STEP_WIDTH, n_pulls + 2)

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, horizon, N, F)``, or ``(B, horizon, N, F, quantiles)``."""
        recent = self.norm(hidden[:, -self.n_recent :]).transpose(1, 2).flatten(2)
        summary = F.gelu(self.patches.to_cells(self.summary(recent)))  # (B, N, width)

        anchors, seen = (  # (B, horizon, N, F, anchors)
            x[:, self.anchors].movedim(2, -1) for x in (window.values, window.observed)
        )
        start, last_three = anchors[..., :1], anchors[..., :-1][..., :3]
        typical = last_three.sort(-1).values[..., last_three.shape[-1] // 2, None]
        # The padded 0 is the centre.
        pulls = F.pad(torch.cat([anchors[..., 1:], typical], -1), (0, 1)) - start
        damped = pulls.asinh()
        history = torch.cat([damped, damped.abs(), ~seen], -1)

        state = (  # (B, horizon, N, F, _STEP_WIDTH)
            self.by_history(history.to(recent.dtype))
            + self.by_step(summary).unflatten(-1, (self.horizon, 1, -1)).transpose(1, 2)
            + self.by_feature(summary)[:, None].unflatten(-1, (-1, _STEP_WIDTH))
        )
        if window.known is not None:
            # What matters is the change since the step that the forecast starts from.
            now, then = window.known[:, self.input_len :], window.known[:, self.anchors[:, 0]]
            known = self.by_known(torch.cat([now, then], -1).to(recent.dtype))
            state = state + known.unflatten(-1, (-1, _STEP_WIDTH))
        state = F.gelu(state)

        gates, offsets = self.gates(state).to(start.dtype), self.offsets(state).to(start.dtype)
        middle = self.quantiles.index(0.5) if self.quantiles else 0
        linear = self.linear(window.values.movedim(1, -1).to(recent.dtype)).movedim(-1, 1)
        free = linear + offsets[..., middle]
        opening = 2 * torch.sigmoid(_GATE_GAIN * gates[..., 0])
        point = start[..., 0] + (gates[..., 1:] * pulls).sum(-1) + opening * free
        mean = None
        if self.mean:
            # The same pulls again, from the point forecast, which the mean's loss must not move.
            base = point.detach()[..., None]
            terms = F.pad(torch.cat([start, start + pulls], -1) - base, (0, 1), value=1.0)
            mean = base[..., 0] + (self.to_mean(state).to(start.dtype) * terms).sum(-1)
        if not self.quantiles:
            return self.joined(point[..., None], mean)
        below = F.softplus(offsets[..., :middle]).flip(-1).cumsum(-1).flip(-1)
        above = F.softplus(offsets[..., middle + 1 :]).cumsum(-1)
        median = point[..., None]
        if self.features.scale == "history" and 1 < self.season < self.input_len:
            noise = self._noise(window)[..., None]
            below, above = noise * below, noise * above
        return self.joined(torch.cat([median - below, median, median + above], -1), mean)

    def _noise(self, window: Window) -> Tensor:
        """``(B, 1, N, F)``: the mean change from one season to the next, or 1 if there is none.

        Intervals are measured in this. In units of a series' spread, which includes its seasons,
        a model trained on regular series would give a new, noisy one far too narrow an interval.
        """
        values, observed, lag = window.values, window.observed, self.season
        pairs = observed[:, lag:] & observed[:, :-lag]
        changes = torch.where(pairs, values[:, lag:] - values[:, :-lag], 0)
        total = changes.abs().sum(1, keepdim=True)
        # One more change, of a whole spread, keeps a few small ones from closing the interval.
        return torch.where(total > 0, (total + 1) / (pairs.sum(1, keepdim=True) + 1), 1)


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
        self.corrections = _near_zero_linear(width, 2 * n_values)

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        """``(B, T, N, F)``. The model puts the observations back."""
        hidden = self.norm(hidden)
        near = neighbours(window.values, window.observed)
        sides = torch.cat([near.before, near.after, near.since, near.until], -1).asinh()
        summary = self.patches.split(self.summary(hidden), window.values.shape[1])
        state = F.gelu(summary + self.sides(sides.to(hidden.dtype)))
        offset, tilt = self.corrections(state).chunk(2, -1)
        return near.line() + offset + tilt * (near.after - near.before)
