"""From data in its own units, with gaps, to the channels that an encoder reads."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from td_core.heads.features import CYCLES, Features
from td_core.heads.gaps import last_observed, neighbours

# In standard deviations of the training data. Without it a flat window would divide by zero.
_LEAST_SPREAD = 0.1
# Channels are linear to about this many standard deviations, and logarithmic beyond.
_LINEAR_RANGE = 8.0


class Scale(nn.Module):
    """A mean and a standard deviation per row and feature; the identity until it is ``set``."""

    mean: Tensor
    std: Tensor

    def __init__(self, rows: int, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(rows, features))
        self.register_buffer("std", torch.ones(rows, features))

    def set(self, mean: Tensor | float, std: Tensor | float) -> None:
        """Take ``mean`` and ``std``, which broadcast to ``(rows, features)``."""
        mean, std = (torch.as_tensor(part, dtype=self.mean.dtype) for part in (mean, std))
        if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
            raise ValueError("Scaling needs a finite mean and a finite, positive std.")
        try:
            mean, std = mean.expand_as(self.mean), std.expand_as(self.std)
        except RuntimeError:
            raise ValueError(
                f"Scaling of shapes {tuple(mean.shape)} and {tuple(std.shape)} does not broadcast "
                f"to (cells, features) = {tuple(self.mean.shape)}."
            ) from None
        self.mean.copy_(mean)
        self.std.copy_(std)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow ``.to``, but not below float32: in bfloat16 a mean of 1,001 is 1,000."""

        def keep_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype.itemsize >= 4 else tensor.to(moved.device, torch.float32)

        return super()._apply(keep_precision, recurse)


class Window(NamedTuple):
    """A batch as a readout sees it, in the packed form.

    Attributes:
        values: ``(B, [T], N, F)``, standardised, with the gaps filled.
        observed: Of the same shape; true where ``values`` is an observation.
        known: ``(B, [T + horizon], N, width)``, the channels of the covariates known ahead.
        offset: With ``factor``, turns a standardised value ``z`` into ``offset + factor * z``.
        factor: See ``offset``.
    """

    values: Tensor
    observed: Tensor
    known: Tensor | None
    offset: Tensor
    factor: Tensor


class Channels(nn.Module):
    """Scales values and covariates, fills and flags their gaps, and adds the calendar."""

    def __init__(self, features: Features, n_cells: int) -> None:
        super().__init__()
        self.features = features
        self.scale = Scale(n_cells, features.n_values + len(features.covariates))
        # Keyed by column number: a user's column name need not be a valid module name.
        self.words = nn.ModuleDict(
            {
                str(column): nn.Embedding(len(words) + 1, features.width(name), padding_idx=0)
                for column, name in enumerate(features.covariates)
                if (words := features.categories.get(name)) is not None
            }
        )
        self.harmonics = [
            (period, k)
            for period, count in map(CYCLES.__getitem__, features.calendar)
            for k in range(1, count + 1)
        ]
        self.n_channels = (
            features.n_values * (4 if features.centre else 2)
            + sum(map(features.width, features.covariates))
            + 2 * len(self.harmonics)
        )

    def forward(
        self, values: Tensor, times: Tensor | None, covariates: Tensor | None
    ) -> tuple[Tensor, Window]:
        """The ``(B, [T], N, n_channels)`` channels of packed inputs, and their ``Window``."""
        features = self.features
        offset, factor = (s[:, : features.n_values] for s in (self.scale.mean, self.scale.std))
        z, observed = _standardised(values, offset, factor)
        channels = [observed.to(z.dtype)]
        if features.centre:
            level, spread = _window_statistics(z, observed)
            z = torch.where(observed, (z - level) / spread, 0)
            offset, factor = offset + factor * level, factor * spread
            channels += [level.asinh(), spread.log()]
        z = self._filled(z, observed)
        channels.append(_squashed(z))

        known = []
        if covariates is not None:
            steps = values.shape[1]
            for column, name in enumerate(features.covariates):
                if name in features.known:
                    known.append(self._covariate(covariates, column))
                    channels.append(known[-1][:, :steps])
                else:
                    channels.append(self._covariate(covariates[:, :steps], column))
        if self.harmonics:
            channels.append(self._calendar(times, z))

        joined = torch.cat([c.to(z.dtype).expand(*z.shape[:-1], -1) for c in channels], -1)
        return joined, Window(z, observed, torch.cat(known, -1) if known else None, offset, factor)

    def _filled(self, z: Tensor, observed: Tensor) -> Tensor:
        if self.features.fill == "forward":
            return last_observed(z, observed)[0]
        if self.features.fill == "interpolate":
            return neighbours(z, observed).line()
        return z

    def _covariate(self, covariates: Tensor, column: int) -> Tensor:
        x = covariates[..., column]
        if str(column) not in self.words:
            at = self.features.n_values + column
            z, observed = _standardised(x, self.scale.mean[:, at], self.scale.std[:, at])
            if self.features.fill == "forward":
                z = last_observed(z, observed)[0]
            return torch.stack([_squashed(z), observed.to(z.dtype)], -1)
        name = self.features.covariates[column]
        count = len(self.features.categories[name])
        has_values = not (x.is_meta or torch.compiler.is_compiling())
        if has_values and ((x < 0) | (x >= count) | (x % 1 > 0)).any():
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


def _standardised(x: Tensor, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    observed = ~x.isnan()
    return (torch.where(observed, x, mean) - mean) / std, observed


def _window_statistics(z: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """Each series' mean and spread over time. One with no observation keeps the training scale."""
    count = observed.sum(1, keepdim=True)
    level = z.sum(1, keepdim=True) / count.clamp(1)
    squares = torch.where(observed, z - level, 0).square().sum(1, keepdim=True)
    return level, torch.where(count > 0, (squares / count.clamp(1) + _LEAST_SPREAD**2).sqrt(), 1)


def _squashed(z: Tensor) -> Tensor:
    return _LINEAR_RANGE * (z / _LINEAR_RANGE).asinh()
