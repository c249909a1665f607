"""Checking a whole model's inputs, and putting them in the packed form."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.lattice import Lattice
from td_core.transforms.features import Features
from td_core.transforms.scalers import History

_LATEST_SECOND = 10**11  # any date since 1973 exceeds this in a finer unit


class Inputs(NamedTuple):
    """A model's arguments, packed."""

    values: Tensor
    times: Tensor | None
    covariates: Tensor | None
    history: History | None

    def cells(self, chosen: Tensor) -> "Inputs":
        """The same for some of the cells."""
        values, times, covariates, history = self
        covariates = None if covariates is None else covariates[..., chosen, :]
        return Inputs(values[..., chosen, :], times, covariates, history and history.cells(chosen))


class Checker(NamedTuple):
    """What a model's inputs must look like.

    Attributes:
        dtype: The least precision to compute in.
        reads_values: Whether to check values too, which on a GPU means waiting for it.
    """

    lattice: Lattice
    features: Features
    dtype: torch.dtype
    reads_values: bool

    def is_packed(self, x: Tensor) -> bool:
        """Whether ``x`` has one axis of valid cells."""
        return x.ndim == 3 + self.lattice.time and x.shape[-2] == self.lattice.n_valid

    def packed(self, name: str, x: Tensor, *widths: int) -> Tensor:
        """``x``, which must have one of ``widths`` features, in the packed form."""
        _check_tensor(name, x)
        lattice, width = self.lattice, " or ".join(map(str, dict.fromkeys(widths)))
        if not self.is_packed(x):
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
        if x.shape[-1] not in widths:
            raise ValueError(f"The last axis of {name} needs {width} features, not {x.shape[-1]}.")
        return x.to(torch.promote_types(x.dtype, self.dtype))

    def times(self, times: Tensor | None, batch: int, lengths: tuple[int, ...]) -> Tensor | None:
        """``(batch, steps)``, with one of ``lengths`` steps."""
        if times is None:
            if self.features.calendar or self.features.clock_step:
                warnings.warn(
                    "This model reads the calendar, and is less accurate without times.",
                    stacklevel=2,
                )
            return None
        if not self.lattice.time:
            raise ValueError("This model's lattice has no time axis, so it takes no times.")
        _check_tensor("times", times)
        if times.dtype != torch.int64:
            raise ValueError(f"times must be int64 seconds since 1970, not {times.dtype}.")
        if self.features.calendar and self.reads_values and (times.abs() > _LATEST_SECOND).any():
            raise ValueError(
                f"times must be seconds since 1970, and {int(times.abs().max())} is past the "
                "year 5000. Convert milliseconds, microseconds or nanoseconds to seconds."
            )
        times = times.expand(batch, -1) if times.ndim == 1 else times
        if times.shape not in [(batch, n) for n in lengths]:
            raise ValueError(_wrong_steps("times", times.shape, batch, lengths))
        return times

    def covariates(self, x: Tensor | None, batch: int, lengths: tuple[int, ...]) -> Tensor | None:
        """Packed covariates. Those known ahead need the first of ``lengths`` steps."""
        features = self.features
        if x is None:
            if features.covariates:
                raise ValueError(
                    f"This model needs the covariates {', '.join(features.covariates)}. Pass them "
                    "in that order, with NaN for what is not known."
                )
            return None
        if not features.covariates:
            raise ValueError("This model has no covariates, and some were passed.")
        x = self.packed("covariates", x, len(features.covariates))
        lengths = lengths[:1] if features.known else lengths
        if x.shape[:2] not in [(batch, n) for n in lengths]:
            raise ValueError(_wrong_steps("covariates", x.shape, batch, lengths))
        return x

    def history(self, older: Tensor | History | None, batch: int) -> History | None:
        """The summary of the steps before the window, with a column for each covariate too."""
        if older is None:
            return None
        if self.features.scale != "history":
            raise ValueError("This model has a stored scale, so it takes no history.")
        widths = self.features.n_values, self.features.n_values + len(self.features.covariates)
        if not isinstance(older, History):
            older = History.of(self.packed("history", older, *widths))
        shape = tuple(older.count.shape)
        if shape not in [(batch, self.lattice.n_valid, width) for width in widths]:
            raise ValueError(
                f"history must cover {batch} samples of {self.lattice.n_valid} cells, as values "
                f"does; its summary has the shape {shape}."
            )
        return History(*(F.pad(part, (0, widths[1] - shape[-1])) for part in older))


def _check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(x).__name__}. Use torch.as_tensor.")


def _wrong_steps(name: str, shape: torch.Size, batch: int, lengths: tuple[int, ...]) -> str:
    steps = " or ".join(map(str, lengths))
    return f"{name} must have {batch} samples of {steps} steps each; its shape is {tuple(shape)}."
