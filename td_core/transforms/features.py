"""What a whole model takes and gives: the ``features`` block of its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from td_core.checks import one_of, positive

# Each cycle's length in seconds, and its harmonics. Three tell the seven weekdays apart.
CYCLES = {"day": (86_400, 2), "week": (604_800, 3), "year": (31_556_952, 2)}


@dataclass(frozen=True, kw_only=True)
class Features:
    """The columns of a whole model's inputs and outputs, and how the inputs are prepared.

    Args:
        values: The names of the features in ``values``, or their number.
        past: The covariates that are known only up to the present.
        known: The covariates that are known ahead. ``covariates`` holds ``past``, then ``known``.
        categories: The words of each text covariate, whose column holds a word's index.
        outputs: The classes or output features, or their number. By default, ``values``.
        calendar: The cycles that are read from ``times``.
        fill: What stands in for an unobserved value, beside the flag that marks it: the series'
            mean, the last observation, or a line between the two nearest.
        centre: Standardise each series by its own window. Every step then depends on the whole
            window, so the model is no longer causal within it.
        minimum: In evaluation mode, answers below this are raised to it.
        scale: Where each series' mean and spread come from: the model's ``stored`` ones, or the
            series' own ``history``, which is the window and whatever is given from before it.
            With no time axis, ``sample`` takes each feature's over the sample's own cells.
        static: The covariates that never change within a series. The model holds their values.
        block_cells: A lattice with more cells than this is run in blocks of at most as many.
        floor_at_zero: In evaluation mode, a series gets no negative forecast if, in the window and
            the history given with it, it has at most one negative value for every ten zeros.
        crop: A larger grid is run in tiles of this size, as in ``{"lat": 64, "lon": 64}``.
        overlap: The share of a tile's length that is blended with each of its neighbours.
        clock_step: The seconds in a step, if ``times`` are on a local clock that changes. A
            forecast then lines the steps up by their time of day.
        padded: Samples may have any size. What lies past a sample's last value along an axis is
            padding, and changes no answer.
        usual_gap: For sequences of uneven steps, whose last feature is the time since the step
            before: the gap that counts as one step.
        mirror: In evaluation mode, average the answers for a sample and its mirror images along
            these axes, each of which doubles the time. Name only axes that training flipped, and
            whose mirror changes no class and no value's sign.
    """

    values: int | tuple[str, ...] = 1
    past: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    outputs: int | tuple[str, ...] | None = None
    calendar: tuple[Literal["day", "week", "year"], ...] = ()
    fill: Literal["mean", "forward", "interpolate"] = "mean"
    centre: bool = False
    minimum: float | None = None
    scale: Literal["stored", "history", "sample"] = "stored"
    static: tuple[str, ...] = ()
    block_cells: int | None = None
    floor_at_zero: bool = False
    crop: Mapping[str, int] | None = None
    overlap: float = 0.25
    clock_step: int | None = None
    padded: bool = False
    usual_gap: float | None = None
    mirror: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        positive(**{"features.values": self.n_values, "features.outputs": self.n_outputs})
        for name in ("block_cells", "clock_step"):
            if getattr(self, name) is not None:
                positive(**{f"features.{name}": getattr(self, name)})
        positive(**{f"features.crop.{axis}": size for axis, size in (self.crop or {}).items()})
        if self.crop and self.block_cells is not None:
            raise ValueError("Give features.crop or features.block_cells, not both.")
        if not 0 <= self.overlap <= 0.75:
            raise ValueError(f"features.overlap is a share from 0 to 0.75, not {self.overlap}.")
        names = [*self.covariates, *self.static]
        if len(set(names)) < len(names):
            raise ValueError(f"Name each covariate once; features has {names}.")
        for name in self.categories:
            one_of("covariate in features.categories", name, names)

    @property
    def n_values(self) -> int:
        """The size of the last axis of ``values``."""
        return _count(self.values)

    @property
    def value_names(self) -> tuple[str, ...]:
        """The names of the features in ``values``, or their numbers as text."""
        return _names(self.values)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the classes or output features, or their numbers as text."""
        return _names(self.values if self.outputs is None else self.outputs)

    @property
    def n_outputs(self) -> int:
        """The number of classes or output features."""
        return _count(self.values if self.outputs is None else self.outputs)

    @property
    def covariates(self) -> tuple[str, ...]:
        """The names along the last axis of ``covariates``."""
        return (*self.past, *self.known)

    def width(self, covariate: str) -> int:
        """How many channels stand for a covariate: a word's embedding, or a number and its flag."""
        words = self.categories.get(covariate)
        return 2 if words is None else min(len(words) + 1, 8)

    def channels_of(self, covariates: tuple[str, ...]) -> list[tuple[str, str]]:
        """A name for each channel of the given covariates."""
        return [(f"covariate {i}", name) for name in covariates for i in range(self.width(name))]


def _names(names: int | tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(str, range(names))) if isinstance(names, int) else names


def _count(names: int | tuple[str, ...]) -> int:
    return names if isinstance(names, int) else len(names)
