"""From data in its own units, with gaps, to the channels that an encoder reads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from td_core.lattice.partition import OverSlabs, unsplit
from td_core.transforms.features import CYCLES, Features
from td_core.transforms.imputation import last_observed, neighbours
from td_core.transforms.scalers import CellValues, History, Scale, nonzero

# In the series' long-run standard deviations. Without it a flat window would divide by zero.
_LEAST_SPREAD = 0.1
# Channels are linear to about this many standard deviations, and logarithmic beyond.
_LINEAR_RANGE = 8.0


class Window(NamedTuple):
    """A batch as a readout sees it, in the packed form.

    Attributes:
        values: ``(B, [T], N, F)``, standardised, with the gaps filled.
        observed: Of the same shape; true where ``values`` is an observation.
        known: ``(B, [T + horizon], N, width)``, the channels of the covariates known ahead.
        offset: With ``factor``, turns a standardised value ``z`` into ``offset + factor * z``.
        factor: See ``offset``.
        raw: The values as they were given.
        ahead: Whatever an encoder that reads the window hands on to its readout.
    """

    values: Tensor
    observed: Tensor
    known: Tensor | None
    offset: Tensor
    factor: Tensor
    raw: Tensor
    ahead: object = None


class Channels(nn.Module):
    """Scales values and covariates, fills and flags their gaps, and adds the calendar.

    Attributes:
        names: What each channel holds, by which weights are matched to another model's.
    """

    def __init__(self, features: Features, n_cells: int) -> None:
        super().__init__()
        self.features = features
        self.over_slabs: OverSlabs = unsplit
        self.by_history = features.scale == "history"
        n_columns = features.n_values + len(features.covariates)
        stored = features.scale == "stored"
        self.scale = Scale(n_cells if stored else 1, n_columns, unused=not stored)
        self.columns = (*features.covariates, *features.static)
        # Keyed by column number: a user's column name need not be a valid module name.
        self.words = nn.ModuleDict(
            {
                str(column): nn.Embedding(len(words) + 1, features.width(name), padding_idx=0)
                for column, name in enumerate(self.columns)
                if (words := features.categories.get(name)) is not None
            }
        )
        if features.static:
            self.static = CellValues(n_cells, len(features.static))
            self.static_scale = Scale(1, len(features.static))
        self.harmonics = [
            (period, k)
            for period, count in map(CYCLES.__getitem__, features.calendar)
            for k in range(1, count + 1)
        ]
        parts = ["observed", *["history"] * self.by_history, *["level", "spread"] * features.centre]
        self.names = [(part, name) for part in (*parts, "value") for name in features.value_names]
        self.names += features.channels_of(self.columns)
        self.names += [(wave, f"{p}/{k}") for wave in ("sin", "cos") for p, k in self.harmonics]
        self.n_channels = len(self.names)

    def forward(
        self,
        values: Tensor,
        times: Tensor | None,
        covariates: Tensor | None,
        history: History | None = None,
    ) -> tuple[Tensor, Window]:
        """The ``(B, [T], N, n_channels)`` channels of packed inputs, and their ``Window``."""
        features = self.features
        channels, window = self._values(values, history)
        known = []
        if covariates is not None:
            steps = values.shape[1]
            for column, name in enumerate(features.covariates):
                x = covariates[:, : None if name in features.known else steps, :, column]
                encoded = self._covariate(x, column, steps, history)
                channels.append(encoded[:, :steps])
                known += [encoded] * (name in features.known)
        channels += self._static()
        z = window.values
        if self.harmonics:
            channels.append(self._calendar(times, z))
        joined = torch.cat([c.to(z.dtype).expand(*z.shape[:-1], -1) for c in channels], -1)
        return joined, window._replace(known=torch.cat(known, -1) if known else None)

    def _values(self, values: Tensor, history: History | None) -> tuple[list[Tensor], Window]:
        own = slice(0, self.features.n_values)
        if self.by_history:
            whole = whole_history(values, history)
            offset, factor = whole.mean[:, None], whole.std[:, None]
        elif self.features.scale == "sample":
            offset, factor = sample_scale(values, self.over_slabs)
        else:
            offset, factor = self.scale.mean[:, own], self.scale.std[:, own]
        z, observed = _standardised(values, offset, factor)
        channels = [observed.to(z.dtype)]
        level = spread = None
        if self.features.centre:
            level, spread = _window_statistics(z, observed)
        if self.by_history:
            # How much of what is known lies before the window, and so how far to trust the mean.
            older = (whole.count - observed.sum(1))[:, None]
            channels.append(older / (older + values.shape[1]))
        if level is not None and spread is not None:
            z = torch.where(observed, (z - level) / spread, 0)
            offset, factor = offset + factor * level, factor * spread
            channels += [level.asinh(), spread.log()]
        if self.by_history:
            # A series that has stopped is taken up where it was last seen.
            offset = torch.where(observed.any(1, keepdim=True), offset, whole.last[:, None])
        z = self._filled(z, observed)
        return [*channels, _squashed(z)], Window(z, observed, None, offset, factor, values)

    def _filled(self, z: Tensor, observed: Tensor) -> Tensor:
        if self.features.fill == "forward":
            return last_observed(z, observed)[0]
        if self.features.fill == "interpolate":
            return neighbours(z, observed).line()
        return z

    def _covariate(self, x: Tensor, column: int, steps: int, history: History | None) -> Tensor:
        if str(column) in self.words:
            return self._embedded(x, column)
        at = self.features.n_values + column
        if self.by_history:
            older = history and history.features(slice(at, at + 1))
            whole = whole_history(x[:, :steps, :, None], older)
            count, mean, std = (part[:, None, :, 0] for part in whole[:3])
            x = torch.where(count > 0, x, torch.nan)  # With no past, a value means nothing.
        else:
            mean, std = self.scale.mean[:, at], self.scale.std[:, at]
        z, observed = _standardised(x, mean, std)
        # A covariate's first change has no spread to be measured in, so only its direction counts.
        z = torch.where(std > 0, z, z.sign())
        if self.features.fill == "forward":
            z = last_observed(z, observed)[0]
        return torch.stack([_squashed(z), observed.to(z.dtype)], -1)

    def _static(self) -> Sequence[Tensor]:
        channels = []
        for i in range(len(self.features.static)):
            x, column = self.static.values[:, i], len(self.features.covariates) + i
            if str(column) in self.words:
                channels.append(self._embedded(x, column))
            else:
                z, seen = _standardised(
                    x, self.static_scale.mean[:, i], self.static_scale.std[:, i]
                )
                channels.append(torch.stack([_squashed(z), seen.to(z.dtype)], -1))
        return channels

    def _embedded(self, x: Tensor, column: int) -> Tensor:
        name = self.columns[column]
        count = len(self.features.categories[name])
        # Training on a GPU goes without this check, which would wait for the device at every step.
        readable = x.is_cpu or not (self.training or x.is_meta)
        checks = readable and not torch.compiler.is_compiling()
        if checks and ((x < 0) | (x >= count) | (x % 1 > 0)).any():
            raise ValueError(
                f"The text covariate {name!r} must hold the index of one of its {count} words "
                "(see model.features.categories), or NaN."
            )
        return self.words[str(column)](torch.where(x.isnan(), 0, x + 1).long())

    def _calendar(self, times: Tensor | None, z: Tensor) -> Tensor:
        if times is None:  # zero is each channel's average over its cycle
            return z.new_zeros(2 * len(self.harmonics))
        times = times[:, : z.shape[1], None]
        # The remainder is taken on integers, as float32 cannot hold a date to the second.
        turns = [(times * k % period).to(z.dtype) / period for period, k in self.harmonics]
        angles = 2 * math.pi * torch.stack(turns, -1)
        return torch.cat([angles.sin(), angles.cos()], -1)


def whole_history(window: Tensor, older: History | None) -> History:
    """The summary of a window and all before it. ``older`` may have more features than it."""
    recent = History.of(window)
    return recent if older is None else older.features(slice(0, window.shape[-1])).then(recent)


def sample_scale(values: Tensor, over_slabs: OverSlabs = unsplit) -> tuple[Tensor, Tensor]:
    """The mean and spread of each feature over the observed cells of ``(B, N, F)`` samples."""
    count = over_slabs((~values.isnan()).sum(1, keepdim=True)).clamp(min=1)
    mean = over_slabs(values.nansum(1, keepdim=True)) / count
    return mean, (over_slabs((values - mean).square().nansum(1, keepdim=True)) / count).sqrt()


def _standardised(x: Tensor, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    observed = ~x.isnan()
    return (torch.where(observed, x, mean) - mean) / nonzero(std), observed


def _window_statistics(z: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """Each series' mean and spread over time. One with no observation keeps its long-run scale."""
    count = observed.sum(1, keepdim=True)
    level = z.sum(1, keepdim=True) / count.clamp(1)
    squares = torch.where(observed, z - level, 0).square().sum(1, keepdim=True)
    return level, torch.where(count > 0, (squares / count.clamp(1) + _LEAST_SPREAD**2).sqrt(), 1)


def _squashed(z: Tensor) -> Tensor:
    return _LINEAR_RANGE * (z / _LINEAR_RANGE).asinh()
