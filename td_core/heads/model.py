"""A whole model: scaling, an encoder, a backbone and a readout."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import positive
from td_core.heads.channels import Channels, Scale
from td_core.heads.features import Features
from td_core.heads.readouts import Readout
from td_core.heads.series_readouts import Forecasting, ImputeReadout

_LATEST_SECOND = 10**11  # any date since 1973 exceeds this in a finer unit


class Model(nn.Module):
    """A model that takes data in its own units and answers in them. ``td_core.build`` makes one.

    Attributes:
        lattice: The data's lattice. With patches, ``backbone.lattice`` is coarser.
        features: The names of the columns that go in and come out.
        scale: ``scale.set(mean, std)`` gives the statistics of the values, then the covariates.
        output_scale: The same for the outputs, unless the readout answers in the values.
    """

    def __init__(
        self, inputs: Channels, encoder: nn.Module, backbone: nn.Module, readout: Readout
    ) -> None:
        super().__init__()
        self.inputs, self.encoder, self.backbone, self.readout = inputs, encoder, backbone, readout
        self.features: Features = inputs.features
        self.lattice = readout.patches.lattice
        if readout.answers != "values":
            rows = self.lattice.n_valid if readout.answers == "cells" else 1
            self.output_scale = Scale(rows, self.features.n_outputs)

    @property
    def scale(self) -> Scale:
        """The statistics by which the values and covariates are standardised."""
        return self.inputs.scale

    def forward(
        self, values: Tensor, times: Tensor | None = None, covariates: Tensor | None = None
    ) -> Tensor:
        """The readout's answer, dense or packed as ``values`` is, and zero at absent cells.

        Args:
            values: ``(B, [T], *shape, F)`` or ``(B, [T], n_valid, F)``; NaN where unobserved.
            times: ``(B, T)`` or ``(T,)`` int64 seconds since 1970. A forecast's steps may follow.
            covariates: Laid out as ``values``. A forecast needs ``T + horizon`` steps of those
                known ahead, and reads only ``T`` steps of the others.
        """
        horizon = self.readout.horizon if isinstance(self.readout, Forecasting) else 0
        checked = self._checked(values, times, covariates, horizon)
        return self._in_form_of(values, self._answer(*checked))

    def rollout(
        self,
        values: Tensor,
        steps: int,
        times: Tensor | None = None,
        covariates: Tensor | None = None,
    ) -> Tensor:
        """A forecast of any number of ``steps``, made by feeding forecasts back as observations.

        ``times`` and ``covariates`` cover the window and then the ``steps``. With quantiles the
        median is fed back, so past the trained horizon the intervals are too narrow.
        """
        readout = self.readout
        if not isinstance(readout, Forecasting):
            raise ValueError("Only a model with the forecast readout can be rolled out.")
        positive(steps=steps)
        window, times, covariates = self._checked(values, times, covariates, steps)
        length, horizon = readout.input_len, readout.horizon
        if times is not None and times.shape[1] == length and steps > horizon:
            raise ValueError(f"times must cover the window and all {steps} steps after it.")
        if covariates is not None:
            missing = length + steps + horizon - covariates.shape[1]
            covariates = F.pad(covariates, (0, 0, 0, 0, 0, missing), value=torch.nan)
            covariates[:, length:, :, : len(self.features.past)] = torch.nan

        parts = []
        for start in range(0, steps, horizon):
            span = slice(start, start + length + horizon)
            context = (None if x is None else x[:, span] for x in (times, covariates))
            parts.append(self._answer(window, *context))
            window = torch.cat([window, readout.point(parts[-1])], 1)[:, -length:]
        return self._in_form_of(values, torch.cat(parts, 1)[:, :steps])

    def _answer(self, values: Tensor, times: Tensor | None, covariates: Tensor | None) -> Tensor:
        channels, window = self.inputs(values, times, covariates)
        hidden = self.backbone(self.encoder(channels.to(self.readout.norm.weight.dtype)))
        y = self.readout(hidden, window)
        if self.readout.answers != "values":
            y = self.output_scale.mean + self.output_scale.std * y
        elif y.ndim > values.ndim:
            y = window.offset[..., None] + window.factor[..., None] * y
        else:
            y = window.offset + window.factor * y
        if self.features.minimum is not None and not self.training:
            y = y.clamp(self.features.minimum)
        if isinstance(self.readout, ImputeReadout):
            y = torch.where(window.observed, values, y)
        return y

    def _checked(
        self, values: Tensor, times: Tensor | None, covariates: Tensor | None, ahead: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        features = self.features
        values = self._packed("values", values, features.n_values)
        batch, length = values.shape[:2]
        if isinstance(self.readout, Forecasting) and length != self.readout.input_len:
            raise ValueError(
                f"Axis 'time' of values has {length} steps, and this model reads "
                f"{self.readout.input_len}. Pass the latest ones, padded in front with NaN."
            )
        lengths = (length + ahead, length) if ahead else (length,)

        if times is not None:
            if not self.lattice.time:
                raise ValueError("This model's lattice has no time axis, so it takes no times.")
            _check_tensor("times", times)
            if times.dtype != torch.int64:
                raise ValueError(f"times must be int64 seconds since 1970, not {times.dtype}.")
            # Training goes without this check, which would wait for the device at every step.
            checks = features.calendar and not (self.training or torch.compiler.is_compiling())
            if checks and (times.abs() > _LATEST_SECOND).any():
                raise ValueError(
                    f"times must be seconds since 1970, and {int(times.abs().max())} is past the "
                    "year 5000. Convert milliseconds, microseconds or nanoseconds to seconds."
                )
            times = times.expand(batch, -1) if times.ndim == 1 else times
            if times.shape not in [(batch, n) for n in lengths]:
                raise ValueError(_wrong_steps("times", times.shape, batch, lengths))
        elif features.calendar:
            warnings.warn(
                "This model reads the calendar, and is less accurate without times.", stacklevel=2
            )

        if covariates is None:
            if features.covariates:
                raise ValueError(
                    f"This model needs the covariates {', '.join(features.covariates)}. Pass them "
                    "in that order, with NaN for what is not known."
                )
            return values, times, None
        if not features.covariates:
            raise ValueError("This model has no covariates, and some were passed.")
        covariates = self._packed("covariates", covariates, len(features.covariates))
        lengths = lengths[:1] if features.known else lengths
        if covariates.shape[:2] not in [(batch, n) for n in lengths]:
            raise ValueError(_wrong_steps("covariates", covariates.shape, batch, lengths))
        return values, times, covariates

    def _is_packed(self, x: Tensor) -> bool:
        return x.ndim == 3 + self.lattice.time and x.shape[-2] == self.lattice.n_valid

    def _packed(self, name: str, x: Tensor, width: int) -> Tensor:
        _check_tensor(name, x)
        lattice = self.lattice
        if not self._is_packed(x):
            if x.ndim != 2 + len(lattice.axes):
                lead = "batch, time, " if lattice.time else "batch, "
                axes = "".join(
                    f"{a}={n}, " for a, n in zip(lattice.names, lattice.shape, strict=True)
                )
                raise ValueError(
                    f"{name} must be ({lead}{axes}features={width}) or, packed, ({lead}"
                    f"cells={lattice.n_valid}, features={width}); got {tuple(x.shape)}."
                )
            x = lattice.gather(x)
        if x.shape[-1] != width:
            raise ValueError(f"The last axis of {name} needs {width} features, not {x.shape[-1]}.")
        return x.to(torch.promote_types(x.dtype, self.scale.mean.dtype))

    def _in_form_of(self, values: Tensor, y: Tensor) -> Tensor:
        if self._is_packed(values) or self.readout.answers == "sample":
            return y
        after_cells = 2 + self.lattice.time
        return self.lattice.scatter(y.flatten(after_cells)).unflatten(-1, y.shape[after_cells:])


def _check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(x).__name__}. Use torch.as_tensor.")


def _wrong_steps(name: str, shape: torch.Size, batch: int, lengths: tuple[int, ...]) -> str:
    steps = " or ".join(map(str, lengths))
    return f"{name} must have {batch} samples of {steps} steps each; its shape is {tuple(shape)}."
