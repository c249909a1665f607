"""The ``analog`` readout: each lead chooses which past steps to copy, and how to mend them."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.heads.analog.context import N_PARTS, Context
from td_core.heads.analog.encoder import COARSE, FINE, STEP_WIDTH, Encoded, token_counts
from td_core.heads.analog.lags import N_LAG_FEATURES, N_PRIORS, N_SLOPES, N_SPANS
from td_core.heads.pretrained import PretrainedReadout
from td_core.ops.common.precision import no_autocast
from td_core.registry import register
from td_core.transforms.channels import Window

LEVELS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MIDDLE = LEVELS.index(0.5)
_DEVIATIONS = tuple(map(NormalDist().inv_cdf, LEVELS))
_HEADS = 4  # Half of them copy in each view.
_N_TERMS = N_PARTS + N_SPANS + N_SLOPES  # a head's copy, and each of its corrections
_N_FINDINGS = _N_TERMS + 4
_PRIOR_GAIN = 5.0
_MOST_PAIRS = 2**16  # of a lead and a past step, that are weighed at once when nothing is learnt
_LONG_ENOUGH = 28  # observations of one value, after which no other is expected


@register("readout", "analog")
@dataclass(eq=False, repr=False, kw_only=True)
class AnalogReadout(PretrainedReadout):
    """The whole horizon in one pass, after the ``analog`` encoder."""

    levels = LEVELS
    forecasts_any_lead = True

    def __post_init__(self) -> None:
        super().__post_init__()
        width = self.d_model
        self.unpatch = nn.Linear(width, FINE * width)
        self.of_step = nn.Linear(STEP_WIDTH, width, bias=False)
        self.of_token = nn.Linear(width, STEP_WIDTH)
        self.key = nn.Linear(STEP_WIDTH, STEP_WIDTH, bias=False)
        self.of_lag = nn.Linear(N_LAG_FEATURES, STEP_WIDTH - N_PRIORS)
        self.query = nn.Linear(width, _HEADS * (2 * STEP_WIDTH + 1))
        self.of_findings = nn.Linear(_HEADS * _N_FINDINGS, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.sizes = [_HEADS * (_N_TERMS - 1), _HEADS, _HEADS + 1, len(LEVELS) - 1, 1, 1, 1]
        self.out = nn.Linear(width, sum(self.sizes))
        nn.init.normal_(self.out.weight, std=1e-3)
        nn.init.zeros_(self.out.bias)

    def _distribution(self, hidden: Tensor, window: Window) -> Tensor:
        if not isinstance(window.ahead, Encoded):
            raise ValueError("The analog readout needs encoder: {kind: analog}.")
        context, y = window.ahead.context, self.forecast(hidden, window.ahead)
        # A series that has never changed stays as it is. Only a short one may yet surprise.
        doubt = 2 * (1 - context.n_seen / _LONG_ENOUGH).relu() * context.n_seen.clamp(min=1).rsqrt()
        flat = torch.cat([doubt * deviation for deviation in (*_DEVIATIONS, 0)], -1)[:, None]
        y = torch.where(context.scaling.varies[..., None], y, flat)
        y = y.maximum(context.scaling.floor[..., None])
        return y.unflatten(0, window.values[:, 0].shape).movedim(3, 1)

    def forecast(self, hidden: Tensor, encoded: Encoded) -> Tensor:
        """``(series, horizon, levels + 1)``: the quantiles and the mean, which ignore the floor."""
        context, steps = encoded.context, encoded.context.usable.shape[-1]
        horizon = encoded.steps.shape[1] - steps
        n_coarse, n_fine, n_ahead = token_counts(steps, horizon)
        tokens = self.norm(hidden.transpose(1, 2).flatten(0, 1))
        behind, ahead = tokens.split([n_coarse + n_fine, n_ahead], 1)
        past, future = encoded.steps.split([steps, horizon], 1)
        old, new = self.of_token(behind).split([n_coarse, n_fine], 1)
        by_step = torch.cat([_repeated(old, COARSE), _repeated(new, FINE)], 1)[:, -steps:]
        keys = self.key(F.gelu(past + by_step))
        of_lags = context.of_lags.to(keys.dtype)
        lags = torch.cat([of_lags[..., :N_PRIORS], F.gelu(self.of_lag(of_lags))], -1)
        state = self.unpatch(ahead).unflatten(-1, (FINE, -1)).flatten(1, 2)[:, :horizon]
        state = state + self.of_step(future)
        queries = self.query(state).unflatten(-1, (_HEADS, -1)).transpose(1, 2)
        at_once = horizon if self.training else max(FINE, _MOST_PAIRS // steps)
        reads = [
            _copied(queries[:, :, first : first + at_once], keys, lags, context, first)
            for first in range(0, horizon, at_once)
        ]
        values, shifts = (torch.cat(part, 3) for part in zip(*reads, strict=True))
        copy, removed, findings = _findings(values, shifts, context)
        state = state + self.of_findings(findings.to(state.dtype))
        state = state + self.mlp(state)
        with no_autocast(state):
            answers = self.out(state.to(self.out.weight.dtype)).to(copy.dtype)
            return _quantiles(answers.split(self.sizes, -1), copy, removed, shifts, context)


def _repeated(tokens: Tensor, times: int) -> Tensor:
    return tokens[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def by_source(by_lag: Tensor, steps: int) -> Tensor:
    """``(..., leads, steps + leads)`` by lag, as ``(..., leads, steps)`` by the step it reaches."""
    leads = by_lag.shape[-2]
    return by_lag.flatten(-2)[..., leads - 1 : -1].unflatten(-1, (leads, -1))[..., :steps]


def by_lag(by_source: Tensor) -> Tensor:
    """The inverse of ``by_source``, with 0 at the lags that reach no step."""
    leads = by_source.shape[-2]
    rows = F.pad(by_source, (0, leads - 1)).flatten(-2)
    return F.pad(rows, (leads - 1, 1)).unflatten(-1, (leads, -1))


def _copied(
    queries: Tensor, keys: Tensor, lags: Tensor, context: Context, first: int
) -> tuple[Tensor, Tensor]:
    """Each head's weighted means of the parts and of their shifts, for the leads from ``first``.

    They are ``(series, views, heads, leads, parts + 2)``, where the last two are the mean square
    of the series and its share of zeros, and ``(series, views, heads, leads, parts, spans)``.
    """
    leads, steps = queries.shape[2], keys.shape[1]
    stop = lags.shape[1] - first
    reach = slice(stop - steps - leads, stop)
    for_step, for_lag, for_place = queries.split([STEP_WIDTH, STEP_WIDTH, 1], -1)
    priors, learnt = for_lag.split([N_PRIORS, STEP_WIDTH - N_PRIORS], -1)
    for_lag = torch.cat([_PRIOR_GAIN * (1 + priors / 2), learnt / 2], -1)
    barred = torch.zeros_like(keys[:, None, :, 0]).masked_fill(~context.usable[:, None], -1e4)
    scores = torch.baddbmm(barred, for_step.flatten(1, 2), keys.mT, alpha=0.5)
    lag_scores = (for_lag.flatten(1, 2) @ lags[:, reach].mT).unflatten(1, (_HEADS, leads))
    scores = scores.unflatten(1, (_HEADS, leads)) + by_source(lag_scores, steps)
    with no_autocast(scores):
        if context.places is not None:
            then, now = context.places[..., :steps], context.places[..., steps + first :]
            now = now[..., :leads].mT
            apart = now.square().sum(-1, keepdim=True) + then.square().sum(1, keepdim=True)
            apart = (apart - 2 * now @ then).clamp(min=0).log1p()[:, None].to(scores.dtype)
            scores = torch.addcmul(scores, F.softplus(2 * for_place), apart, value=-2)
        weights = scores.softmax(-1, dtype=context.parts.dtype).unflatten(1, (2, -1))
        # Measured from the recent level, so that rounding in the weights does not count.
        parts = context.parts[..., :steps] - _recent(context)[:, :, None] * _is_series(context)
        zeros = context.of_steps[:, None, None, :steps, 2].expand(-1, 2, -1, -1)
        parts = torch.cat([parts, parts[:, :, :1].square(), zeros], 2)
        values = weights.flatten(2, 3) @ parts.mT
        shifts = by_lag(weights).flatten(2, 3) @ context.shifts[..., reach].flatten(2, 3).mT
    shifts = shifts.unflatten(-1, (N_PARTS, N_SPANS))
    return values.unflatten(2, (-1, leads)), shifts.unflatten(2, (-1, leads))


def _recent(context: Context) -> Tensor:
    """``(series, views, 1)``: the level at the origin."""
    return context.parts[:, :, 0, -1:]


def _is_series(context: Context) -> Tensor:
    return torch.arange(N_PARTS, device=context.parts.device)[:, None] == 0


def _findings(values: Tensor, shifts: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's copy, the change in the other parts since, and what the network is told."""
    copy, others, square, zeros = values.split([1, N_PARTS - 1, 1, 1], -1)
    removed = context.parts[:, :, None, 1:, context.usable.shape[-1] :].mT - others
    trends = context.trends[:, :, None].mT.expand(*copy.shape[:-1], -1)
    spread = ((square - copy.square()).clamp(min=0) + 1e-6).sqrt()
    sizes = torch.cat([copy, removed, shifts[..., 0, :], trends, spread], -1)
    copy = copy + _recent(context)[..., None, None]
    told = [sizes / context.unit[..., None, None, None], copy, copy + removed[..., 1:2], 2 * zeros]
    return copy, removed, torch.cat(told, -1).asinh().movedim(3, 1).flatten(2)


def _quantiles(
    answers: tuple[Tensor, ...], copy: Tensor, removed: Tensor, shifts: Tensor, context: Context
) -> Tensor:
    """Mend each head's copy, take a mean of the heads, and lay the quantiles around it."""
    gates, choice, mean_choice, gaps, size, offset, skew = answers
    gates = gates.unflatten(-1, (2, _HEADS // 2, -1)).movedim(1, 3)
    of_parts, of_shifts, of_trends = gates.split([N_PARTS - 1, N_SPANS, N_SLOPES], -1)
    # What a part explains is taken out of the shifts too.
    shifts = shifts[..., 0, :] - (of_parts[..., None] * shifts[..., 1:, :]).sum(-2)
    terms = [of_parts * removed, of_shifts * shifts, of_trends * context.trends[:, :, None].mT / 2]
    linear, logarithmic = (copy[..., 0] + torch.cat(terms, -1).sum(-1)).unbind(1)
    heads = torch.cat([linear, context.scaling.linear(logarithmic)], 1).mT
    size = context.unit[:, :1, None] * (7 * (size / 4).tanh()).exp()
    median = ((2 * choice).softmax(-1) * heads).sum(-1, keepdim=True) + size * offset
    below, above = (0.4 * size * (4 * (gaps / 3).tanh()).exp()).split(_MIDDLE, -1)
    middle = median.maximum(context.scaling.floor[..., None])
    mean = ((2 * mean_choice).softmax(-1) * torch.cat([heads, middle], -1)).sum(-1, keepdim=True)
    sides = median - below.cumsum(-1).flip(-1), median + above.cumsum(-1)
    return torch.cat([sides[0], median, sides[1], mean + size * skew / 2], -1)
