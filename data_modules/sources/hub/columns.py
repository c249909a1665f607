"""A column of a ``datasets.Dataset`` as a lazy array."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from data_modules.sources.grids import Rows


@dataclass
class Column:
    """A column as a lazy array. It is read as Arrow, which is fast and keeps the types."""

    rows: Any
    name: str

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The whole array's."""
        return (len(self), *self._read(slice(0, 1)).shape[1:])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        values = self._read(rows)
        if values.shape[1:] != self.shape[1:]:
            raise self._uneven()
        return values

    def _read(self, rows: Rows) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        values = self.rows[rows].column(0).combine_chunks()
        shape = [len(values)]
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        while hasattr(values.type, "value_field"):
            lengths = pc.list_value_length(values).unique().to_pylist()
            if len(lengths) != 1 or lengths[0] is None:
                raise self._uneven()
            shape, values = [*shape, lengths[0]], values.flatten()
        return values.to_numpy(zero_copy_only=False).reshape(shape)

    def _uneven(self) -> ValueError:
        return ValueError(
            f"The lists in column {self.name!r} differ in length, and samples must share one "
            "lattice. Pad them with NaN."
        )
