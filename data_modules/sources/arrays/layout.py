"""How a file lays out its variables, so that predictions can be laid out alike."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from data_modules.sources.arrays.files import File
from data_modules.timelines.timeline import Timeline
from data_modules.timelines.units import UNIX

_DEGREES = {"latitude": "degrees?_?(north|N)", "longitude": "degrees?_?(east|E)"}
_POINTERS = ("bounds", "grid_mapping", "formula_terms")
# These describe how the source's own values are stored, or what range they had.
_OF_STORAGE = (
    *("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "coordinates"),
    *("valid_range", "valid_min", "valid_max", "actual_range"),
    *("ancillary_variables", "cell_measures"),
)


@dataclass
class Layout:
    """The labelled data behind a source.

    Args:
        rows: The dimension of the rows.
        axes: The dimension of each of the lattice's axes.
        stamps: The file's time stamps, if it has any.
        steps: The step that each of those falls in.
        level: The dimension whose levels are features, beside variables that have none.
    """

    file: File
    rows: str
    axes: Sequence[str]
    stamps: np.ndarray | None = None
    steps: np.ndarray | None = None
    level: str | None = None

    def at_cells(self, name: str) -> np.ndarray:
        """A variable of words or numbers at every cell of the grid, flat; NaN or "" if missing."""
        data = self.file.dataset
        values, dims = self.file.read(name, {}), data[name].dims
        if values.dtype.kind == "O":  # xarray gives a missing word as None or NaN.
            values = np.where(np.equal(values, np.array(None)) | (values != values), "", values)
        if values.dtype.kind in "OSU":
            values = values.astype(str)
        else:
            values = np.ma.filled(values.astype(float), np.nan)
        values = values.transpose([dims.index(axis) for axis in self.axes if axis in dims])
        index = tuple(slice(None) if axis in dims else None for axis in self.axes)
        return np.broadcast_to(values[index], [data.sizes[dim] for dim in self.axes]).ravel()

    def fixed_variables(self) -> list[str]:
        """The variables and coordinates that span some of the axes, and nothing else."""
        variables = self.file.dataset.variables.items()
        return [str(name) for name, v in variables if v.dims and set(v.dims) <= set(self.axes)]

    def latitude(self) -> str | None:
        """The variable that the CF conventions mark as latitude."""
        return self._marked("latitude")

    def longitude(self) -> str | None:
        """The variable that the CF conventions mark as longitude."""
        return self._marked("longitude")

    def _marked(self, what: str) -> str | None:
        for name in self.fixed_variables():
            marks = self.file.dataset.variables[name].attrs
            units = str(marks.get("units"))
            if marks.get("standard_name") == what or re.fullmatch(_DEGREES[what], units):
                return name
        return None

    def attributes(self, name: str) -> dict[str, Any]:
        """Those of a variable's attributes that hold for a prediction of it too."""
        variable = self.file.dataset.variables[name]
        # Opened with decode_coords="all", xarray keeps these in the encoding.
        own = {key: variable.encoding[key] for key in _POINTERS if key in variable.encoding}
        return {key: x for key, x in (own | variable.attrs).items() if key not in _OF_STORAGE}

    def surroundings(self, names: Sequence[str]) -> tuple[Any, dict[str, Any]]:
        """A dataset of the coordinates that have no rows, and the variables that they or ``names``
        point to: bounds, map projections and the terms of a vertical coordinate's formula.
        """
        import xarray

        data, kept = self.file.dataset, {*self.axes, self.level}
        within = [name for name in data.coords if set(data[name].dims) <= kept]
        fixed = {name for name, v in data.variables.items() if self.rows not in v.dims}
        linked: dict[str, Any] = {}
        copies = {name: self._copy(name) for name in within}
        for attributes in (*(copy.attrs for copy in copies.values()), *map(self.attributes, names)):
            pointed = {key: _named_in(key, attributes.get(key, "")) for key in _POINTERS}
            if not set(pointed["formula_terms"]) <= {*fixed, *names}:  # A term is not predicted.
                del attributes["formula_terms"], pointed["formula_terms"]
                attributes.setdefault("long_name", attributes.get("standard_name", "level"))
                for key in ("standard_name", "computed_standard_name"):
                    attributes.pop(key, None)
            for name in (name for each in pointed.values() for name in each if name in fixed):
                linked[name] = self._copy(name)
                linked[name].attrs.pop("formula_terms", None)
        linked = {name: v for name, v in linked.items() if name not in v.dims}
        coords = {name: copy for name, copy in copies.items() if name not in linked}
        return xarray.Dataset(coords=coords, attrs=dict(data.attrs)), linked

    def _copy(self, name: str) -> Any:
        return self._like(name, self.file.coordinate(name, lenient=True))

    def time_bounds(self, steps: np.ndarray) -> tuple[str, Any] | None:
        """The name and the values of some steps' bounds, if the file's own steps have any."""
        import xarray

        data = self.file.dataset
        name = self.attributes(self.rows).get("bounds", "") if self.rows in data.coords else ""
        if name not in data.variables or self.steps is None or self.stamps is None:
            return None
        last = int(self.steps.argmax())
        edges = np.asarray(self.file.read(name, {self.rows: slice(last, last + 1)})).ravel()
        holder = self.file.holder_of(name, last)
        edges = holder.decoded(self.rows, edges)
        later = (steps - self.steps[last]).tolist()
        if edges.dtype.kind in "iuf":
            values = edges + np.diff(edges) * np.array(later)[:, None]
        else:
            low, high = (
                edges.astype("datetime64[us]").tolist() if edges.dtype.kind == "M" else edges
            )
            values = np.array([[_moved(edge, low, high, n) for edge in (low, high)] for n in later])
            values = values.astype(edges.dtype)
        dims = self.rows, next(dim for dim in data.variables[name].dims if dim != self.rows)
        return name, xarray.Variable(dims, values, encoding={"_FillValue": None})

    def samples(self, rows: np.ndarray) -> Any:
        """The coordinate of some samples, or None if they have none."""
        if self.rows not in self.file.dataset.coords:
            return None
        return self._like(self.rows, self.file.coordinate(self.rows, lenient=True)[rows])

    def times(self, timeline: Timeline, steps: np.ndarray) -> Any:
        """The coordinate of some steps: the file's own stamps, and like them past its end."""
        own, at = self.stamps, self.steps
        if own is None or at is None:
            return self.rows, steps
        stamps = timeline.stamps(steps)
        if own.dtype.kind == "f" and (own % 1).any():  # The timeline only counts such steps.
            stamps = own[0] + steps * (float(own[-1]) - float(own[0])) / max(1, len(own) - 1)
        elif hasattr(own[0], "calendar") and stamps.dtype.kind == "M":
            stamps = np.array([type(own[0])(*x.timetuple()[:6]) for x in stamps.tolist()])
        elif own.dtype.kind in "iuf" and timeline.dated:
            stamps = _spelt_like(int(own[0]), timeline.stamps(at[:1]), stamps)
        if own.dtype.kind in "iufM":
            stamps = stamps.astype(own.dtype)
        if stamps.dtype == own.dtype:
            _, ours, theirs = np.intersect1d(steps, at, return_indices=True)
            stamps[ours] = own[theirs]
        return self._like(self.rows, stamps)

    def _like(self, name: str, values: np.ndarray) -> Any:
        """A coordinate with other ``values``. Dates are stored in its units and calendar."""
        import xarray

        own = self.file.dataset.variables[name]
        attributes, encoding = self.attributes(name), {"_FillValue": None}
        if self.rows in own.dims:
            attributes.pop("bounds", None)
        if values.dtype.kind == "M" or (values.size and hasattr(values.flat[0], "calendar")):
            for key in ("units", "calendar"):
                if (value := attributes.pop(key, own.encoding.get(key))) is not None:
                    encoding[key] = value
            if str(encoding.get("units")).strip().lower().startswith(("month", "year")):
                del encoding["units"]  # xarray could not read such a file back.
            if values.dtype.kind == "O":
                encoding["calendar"] = values.flat[0].calendar
            if np.dtype(own.encoding.get("dtype", own.dtype)).kind == "f":
                encoding["dtype"] = "float64"  # type: ignore[assignment]
        return xarray.Variable(own.dims, values, attributes, encoding)


def _named_in(key: str, value: object) -> list[str]:
    """The variables in an attribute such as ``crs``, ``crs: x y`` or ``a: a_coeff ps: PS``."""
    words = str(value).split()
    if key == "grid_mapping" and ":" in str(value):
        return [word[:-1] for word in words if word.endswith(":")]
    return [word for word in words if not word.endswith(":")]


def _moved(edge: Any, low: Any, high: Any, count: int) -> Any:
    """``edge``, after ``count`` steps like the one from ``low`` to ``high``."""
    if not (
        low.day == high.day == 1
        and (months := 12 * (high.year - low.year) + high.month - low.month)
    ):
        return edge + count * (high - low)
    years, month = divmod(edge.month - 1 + count * months, 12)
    return edge.replace(year=edge.year + years, month=month + 1)


def _spelt_like(number: int, meaning: np.ndarray, stamps: np.ndarray) -> np.ndarray:
    """``stamps`` as numbers, spelt in the way in which ``number`` has that ``meaning``."""

    def spellings(dates: np.ndarray) -> Iterator[Any]:
        index = pd.DatetimeIndex(dates)
        for fields in range(2, 7):
            yield index.strftime("%Y%m%d%H%M%S"[: 2 * fields]).astype(np.int64)
        yield from (index.strftime("%G%V").astype(np.int64), 10 * index.year + index.quarter)
        yield from (index.as_unit("ns").asi8 // unit for unit in UNIX.values())

    pairs = zip(spellings(meaning), spellings(stamps), strict=True)
    return np.array(min(pairs, key=lambda pair: abs(int(pair[0][0]) - number))[1])
