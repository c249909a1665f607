"""A column of a ``datasets.Dataset`` as a lazy array."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from data_modules.sources.grids import Rows
from data_modules.sources.ragged import stacked


@dataclass
class Column:
    """A column as a lazy array. It is read as Arrow, which is fast and keeps the types."""

    rows: Any
    name: str

    @cached_property
    def shapes(self) -> np.ndarray | None:
        """Each row's shape, if the rows are sequences of unequal length."""
        import pyarrow.compute as pc

        column = self.rows[:].column(0)
        if not hasattr(column.type, "value_field"):
            return None
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if not lengths.all():
            raise ValueError(f"Row {lengths.argmin()} of column {self.name!r} is empty. Remove it.")
        if (lengths == lengths[0]).all():
            return None
        rest = self._even(column[:1].combine_chunks()).shape[2:]
        return np.array([(length, *rest) for length in lengths])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The whole array's."""
        if self.shapes is not None:
            return (len(self), *self.shapes.max(0).tolist())
        return (len(self), *self.unpadded.shape)

    @property
    def unpadded(self) -> np.ndarray:
        """The first row in its own type, which padding would change."""
        return np.asarray(self._read(slice(0, 1))[0])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        values = self._read(rows)
        if self.shapes is not None:
            own = zip(values, self.shapes[rows].tolist(), strict=True)
            if any(list(row.shape) != shape for row, shape in own):
                raise self._uneven()
            return stacked(values, self.shape[1:])
        if np.shape(values[0]) != self.shape[1:]:
            raise self._uneven()
        return np.asarray(values)

    def _read(self, rows: Rows) -> Any:
        """An array, or a list with one for each row."""
        values = self.rows[rows].column(0).combine_chunks()
        if self.shapes is None:
            return self._even(values)
        return np.split(self._even(values.flatten()), self.shapes[rows, 0].cumsum()[:-1])

    def _even(self, values: Any) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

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
            f"The inner lists of column {self.name!r} differ in length, and only a row's first "
            "dimension may. Pad them with NaN."
        )
