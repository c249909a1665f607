"""Which variables of a labelled file are read, as which features, and which dimension is time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from data_modules.sources.arrays.files import File, holds_numbers
from data_modules.sources.arrays.grid_axes import RUNS, is_vertical
from data_modules.sources.arrays.layout import Layout
from data_modules.sources.table.time.dates import parse_times
from data_modules.utils import listed
from td_core.lattice import TIME, Label
from td_core.lattice.matching import as_whole


def targets_in(
    file: File,
    variables: Sequence[str],
    others: Sequence[str],
    time: Any,
    samples: str | None,
    series: bool,
) -> tuple[tuple[str, ...], str | None, tuple[str, ...]]:
    """The variables to read, any dimension whose levels become features, and notes."""
    data = file.dataset
    chosen = tuple(variables) or _widest(data, others)
    dims = set(max((data[name].dims for name in chosen), key=len))
    within = list(dims - {samples})
    along = time or (series and time_dimension(file, within, series))
    numeric = _numeric(data, others)
    timed = [name for name in numeric if along in data[name].dims]
    lacking = [dims - set(data[name].dims) for name in (variables if along else ()) or timed]
    levels = {dim for own in lacking if len(own) == 1 for dim in own} - {along, samples}
    levels = {dim for dim in levels if variables or is_vertical(dim, Layout(file, "", ()))}
    level = levels.pop() if len(levels) == 1 else None
    if level and not variables:
        chosen = tuple(name for name in timed if set(data[name].dims) | {level} == dims)
    varying = (name for name in numeric if {along, samples} & set(data[name].dims))
    notes = []
    if not variables and (left := [name for name in varying if name not in chosen]):
        notes.append(
            f"Left out, as they lie on another grid: {listed(left)}. To read one as an input, "
            "list it in known_covariates or covariates."
        )
    if along and not samples:
        notes += [
            f"{dim!r} is read as an axis. If it lists independent runs, set samples: {dim}."
            for dim in sorted(dims)
            if dim.lower() in RUNS
        ]
    return chosen, level, tuple(notes)


def features_of(file: File, names: Sequence[str], level: str | None) -> dict[str, tuple[str, Any]]:
    """The features that these variables give, as ``z_500``, with each one's variable and level."""
    data = file.dataset
    found: dict[str, tuple[str, Any]] = {}
    for name in names:
        if level is None or level not in data[name].dims:
            found[name] = name, None
            continue
        labels = (
            as_labels(file.coordinate(level)) if level in data.coords else range(data.sizes[level])
        )
        found |= {f"{name}_{as_whole(str(label))}": (name, label) for label in labels}
    return found


def _numeric(data: Any, others: Sequence[str]) -> list[str]:
    """The variables that hold numbers, less bounds and those that have another role."""
    bounds = {variable.attrs.get("bounds") for variable in data.variables.values()}
    named = data.data_vars.items()
    return [str(name) for name, v in named if holds_numbers(v) and name not in (*others, *bounds)]


def _widest(data: Any, others: Sequence[str]) -> tuple[str, ...]:
    """The numeric variables on the largest grid, which leaves out bounds and other metadata."""
    numeric = {name: (data[name].ndim, data[name].size) for name in _numeric(data, others)}
    if not numeric:
        raise ValueError(
            f"No numeric variable is left among [{listed(data.data_vars)}]. Check the file. Groups "
            "are read only in a file whose name ends in .h5 or .hdf5."
        )
    return tuple(name for name, size in numeric.items() if size == max(numeric.values()))


def time_dimension(file: File, dims: Sequence[str], series: bool) -> str | None:
    """The dimension with standard dates or named time; failing that, a series' other dates."""
    labels = {dim: file.coordinate(dim, lenient=True) for dim in dims if dim in file.dataset.coords}
    standard = [dim for dim, values in labels.items() if values.dtype.kind == "M"]
    dated = [dim for dim in dims if dim.lower() == TIME or dim in standard]
    if series and not dated:
        dated = [dim for dim, values in labels.items() if in_a_calendar(values)]
        named = (dim for dim in labels if dim.lower() == "date")
        dated += [
            dim
            for dim in named
            if labels[dim].dtype.kind in "iu" and as_a_table_reads(labels[dim]).dtype.kind == "M"
        ]
    if len(dated) > 1:
        raise ValueError(f"The dimensions {dated} could each be time. Name one as time.")
    return dated[0] if dated else None


def in_a_calendar(values: np.ndarray) -> bool:
    """Whether these are cftime dates."""
    return len(values) > 0 and hasattr(values[0], "calendar")


def as_labels(values: np.ndarray) -> list[Label]:
    if values.dtype.kind == "f":
        # By way of text, so that a float32 0.1 is the label 0.1 and matches a float64 one.
        return [float(str(value)) for value in values]
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, unit="auto").tolist()
    return values.tolist() if values.dtype.kind in "iu" else values.astype(str).tolist()


def as_a_table_reads(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers as dates, if they spell those as 20241201 and unix times do."""
    texts = pa.array(numbers.astype(np.int64)).cast(pa.large_string())
    return parse_times(texts, None, None).stamps if len(texts) else numbers.astype(np.int64)
