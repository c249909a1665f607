"""A zarr array that stands alone, read as a ``.npy`` file is."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.sources.arrays.files import masked, require, settle_fill
from data_modules.sources.grids import NpyRows, Rows
from data_modules.sources.paths import absolute
from td_core.lattice import TIME

_CODING = ("scale_factor", "add_offset", "missing_value", "valid_range", "valid_min", "valid_max")


def rows_of(array: Any) -> Any:
    """The rows of a zarr array or of the file that ``array`` names, or else ``array`` itself."""
    if isinstance(array, str | os.PathLike):
        path = absolute(array)
        if not ZarrRows.is_at(path):
            return NpyRows(path)
        import zarr

        return ZarrRows(zarr.open_array(path, mode="r"), path.name)
    return ZarrRows(array, "value") if type(array).__module__.startswith("zarr.") else array


@dataclass
class ZarrRows:
    """A zarr array by rows. They run along its dimension ``time``, or else along its first."""

    array: Any
    name: str

    @staticmethod
    def is_at(path: Path) -> bool:
        """Whether ``path`` is a zarr array, as opposed to a group of them or anything else."""
        if not any((path / name).is_file() for name in (".zarray", "zarr.json")):
            return False
        require(path, "xarray", "zarr")
        import zarr

        return isinstance(zarr.open(path, mode="r"), zarr.Array)

    @cached_property
    def _dims(self) -> list[str]:
        names = getattr(self.array.metadata, "dimension_names", None)
        names = list(names or self.array.attrs.get("_ARRAY_DIMENSIONS", ()))
        return names if all(names) else []

    @cached_property
    def _along(self) -> int:
        return self._dims.index(TIME) if TIME in self._dims else 0

    @cached_property
    def _coding(self) -> tuple[dict[str, Any], str | None]:
        """The attributes that say how to decode the values, and a note on its fill value."""
        own = self.array.attrs
        attributes = {name: own[name] for name in _CODING if name in own}
        if (fill := own.get("_FillValue")) is not None:
            from xarray.backends.zarr import FillValueCoder

            coded = isinstance(fill, str)  # xarray writes a float's bytes
            fill = FillValueCoder.decode(fill, self.array.dtype) if coded else fill
            attributes["_FillValue"] = fill
        return attributes, settle_fill(self.name, self.array, attributes)

    @property
    def axes(self) -> list[str] | None:
        """The names of the other dimensions, if the array has any."""
        return [dim for i, dim in enumerate(self._dims) if i != self._along] or None

    @property
    def notes(self) -> tuple[str, ...]:
        """What was decided about its fill value."""
        note = self._coding[1]
        return (note,) if note else ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole array's, with the rows first."""
        shape, along = tuple(self.array.shape), self._along
        return (*shape[along : along + 1], *shape[:along], *shape[along + 1 :])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> np.ndarray:
        values = self.array.oindex[(*[slice(None)] * self._along, rows)]
        values = np.moveaxis(values, self._along, 0)
        if not (attributes := self._coding[0]):
            return values
        import xarray

        coded = xarray.Variable([f"d{i}" for i in range(values.ndim)], values, attributes)
        variable = xarray.decode_cf(xarray.Dataset({"values": coded})).variables["values"]
        return masked(variable, variable.values)
