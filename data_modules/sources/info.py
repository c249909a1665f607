"""What a source says about its features and its time axis."""

from __future__ import annotations

from abc import ABC
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from data_modules.gaps import Gaps
from data_modules.sources.units import canonical_unit
from data_modules.timelines.timeline import Timeline
from td_core.data import LatticeSource, check_source

if TYPE_CHECKING:
    Source = LatticeSource
else:

    class Source(ABC):  # noqa: B024
        """How a source argument is annotated, so that YAML can name any class as one.

        Given the protocol, jsonargparse refuses a class without annotations, and gives no
        reason; given ``Any``, it cannot merge a flag into a config. ``info_of`` does the checking.
        """

        @classmethod
        def __subclasshook__(cls, other: type) -> bool:
            config = issubclass(other, str | list | tuple | Mapping | Namespace)
            parts = ("lattice", "__len__", "__getitem__")
            return not config and any(hasattr(other, part) for part in parts)


Static = tuple[str | float | None, ...]  # one word or number for each valid cell; None if unknown


@dataclass(frozen=True, kw_only=True)
class Runs:
    """The independent runs that a source's rows hold, one after another.

    Args:
        lengths: Each one's steps.
        names: Each one's label.
        dimension: What the data calls them.
        counts: How many train, validate and test, in that order, if their files' names say.
        constant: The covariates that never change within a run.
        step: The time between two steps, in the data's own unit, if it has one and no dates.
        starts: With ``step``, the time at which each begins.
    """

    lengths: tuple[int, ...]
    names: tuple[object, ...]
    dimension: str = "run"
    counts: tuple[int, int, int] | None = None
    constant: tuple[str, ...] = ()
    step: float | None = None
    starts: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SourceInfo:
    """The optional ``info`` of a source. Its features are ``targets + past + known``.

    Args:
        targets: The features to forecast or fill in; for samples, the input features.
        past: Covariates known only up to the present.
        known: Covariates known ahead.
        categories: The words of each text covariate, whose feature holds a word's index or NaN.
        static: For each covariate that never changes within a series, its value at each cell.
        timeline: When each step is. Without one, steps are numbered from 0.
        categorical_axes: Whether distance along an axis means nothing, as in a table.
        targets_axis: The lattice axis that lists the user's target columns, if one does.
        missing_is_zero: Whether the targets of a cell that the data never mentions are zero,
            rather than unobserved. It matters when a checkpoint has such a cell.
        notes: What was decided or noticed while reading, to be shown before training.
        grid: The axes that span a grid in space. Their labels, if any, are coordinates.
        sums: For an axis, the labels that are the sums of others, and so belong in no total.
        gaps: How a table's missing rows and empty cells were read.
        doubts: What could not be decided, and would change a forecast. A forecaster refuses the
            data with the first of these.
        leaks: How the data, as an old model needs it read, gives its targets away. A forecaster
            refuses to be scored on it.
        any_size: Whether the samples differ in size, and are padded with NaN at the axes' ends.
        time_axis: The lattice axis along which samples run in time, as a clip's frames do.
        spacing: The size of a scan's voxel along each axis, in millimetres.
        runs: Where the rows of one run end and the next begin, if there are several.
        units: Those of the features and targets that state any.
        vertical: The lattice axis of heights, depths or pressures, if there is one.
        levels: For each feature that is one level of a variable, that variable and the level.
    """

    targets: tuple[str, ...]
    past: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    static: Mapping[str, Static] = field(default_factory=dict)
    timeline: Timeline | None = None
    categorical_axes: bool = False
    targets_axis: str | None = None
    missing_is_zero: bool = False
    notes: tuple[str, ...] = ()
    grid: tuple[str, ...] = ()
    sums: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    gaps: Gaps | None = None
    doubts: tuple[str, ...] = ()
    leaks: tuple[str, ...] = ()
    any_size: bool = False
    time_axis: str | None = None
    spacing: tuple[float, ...] = ()
    runs: Runs | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    vertical: str | None = None
    levels: Mapping[str, tuple[str, object]] = field(default_factory=dict)

    @property
    def mixes_units(self) -> bool:
        """Whether the targets' errors cannot be added up. A run's fields each have their own."""
        units = (self.units.get(name, name if self.runs else "") for name in self.targets)
        return len(set(map(canonical_unit, units))) > 1

    @property
    def features(self) -> tuple[str, ...]:
        """All features' names, in the order of the data's last axis."""
        return (*self.targets, *self.past, *self.known)


def info_of(source: LatticeSource) -> SourceInfo:
    """A source's checked ``info``. Without one, every feature is a target."""
    n_features = check_source(source)
    name = type(source).__name__
    info = getattr(source, "info", None)
    if info is None:
        return SourceInfo(targets=numbered("value", n_features))
    if not isinstance(info, SourceInfo):
        raise ValueError(
            f"{name}.info must be a data_modules.SourceInfo; rename it or make it one."
        )
    if not info.targets or not n_features == len(info.features) == len(set(info.features)):
        raise ValueError(
            f"{name} has {n_features} feature(s), and its info names {list(info.features)}. "
            "Name each once, with at least one target."
        )
    for column, values in info.static.items():
        if len(values) != source.lattice.n_valid:
            raise ValueError(
                f"{name}.info.static[{column!r}] has {len(values):,} values. Give one for each of "
                f"the {source.lattice.n_valid:,} valid cells, in packed order."
            )
    return info


def numbered(stem: str, count: int) -> tuple[str, ...]:
    """Names for features that have none."""
    return (stem,) if count == 1 else tuple(f"{stem}{i}" for i in range(count))
