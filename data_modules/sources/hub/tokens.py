"""A column of token ids in a ``datasets`` set, as one long sequence."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.sources.hub.loading import load_split
from data_modules.sources.info import SourceInfo
from td_core.checks import one_of, plain_arguments
from td_core.lattice import Lattice

TOKEN = "token"
IGNORED = -100  # the label of a token that is no target
_MASK, _LABELS = "attention_mask", "labels"
_ROWS_AT_ONCE, _ROWS_COMPARED = 10_000, 100


class HubTokenSource:
    """The token ids in one column of a Hugging Face data set, with its rows joined end to end.

    The ids stay in the set's memory-mapped Arrow files. Only each row's length is held. Tokens
    whose ``attention_mask`` is 0 are left out, and those whose ``labels`` are -100 are no targets.

    Args:
        path: As for ``HubSource``, or a folder that ``save_to_disk`` wrote.
        column: Each of its rows is one id, a list of any length, or a list of grids of ids.
        split: The split, with a slice if wanted: ``train``, ``train[:1000]``.
        axes: Names for the dimensions of those grids, such as ``[height, width]``.
        name: The data set's configuration, if it has several.
        revision: The commit or tag on the hub.
    """

    info = SourceInfo(targets=(TOKEN,))

    @plain_arguments("path")
    def __init__(
        self,
        path: str | Any,
        column: str = "input_ids",
        split: str = "train",
        axes: list[str] | None = None,
        name: str | None = None,
        revision: str | None = None,
    ) -> None:
        self.path, self.column, self.split, self.axes = path, column, split, axes
        self.name, self.revision = name, revision

    @cached_property
    def _rows(self) -> Any:
        data, _ = load_split(self.path, self.split, self.name, self.revision)
        one_of("column", self.column, data.features)
        used = [name for name in data.features if name in (self.column, _MASK, _LABELS)]
        return data.select_columns(used).with_format("arrow")

    def _has_one_per_token(self, column: str) -> bool:
        import pyarrow as pa

        if column == self.column or column not in self._rows.features:
            return False
        own, other = (self._lists(0, _ROWS_COMPARED, name) for name in (self.column, column))
        flat = not pa.types.is_nested(other.type.value_type)
        return flat and np.array_equal(_lengths(own), _lengths(other))

    @cached_property
    def _is_masked(self) -> bool:
        return self._has_one_per_token(_MASK)

    @cached_property
    def _has_labels(self) -> bool:
        """Tags and translations go by that name too, and say nothing of the next token."""
        if not self._has_one_per_token(_LABELS):
            return False
        ids, labels = (_flat(self._lists(0, _ROWS_COMPARED, c)) for c in (self.column, _LABELS))
        return bool(((labels == ids) | (labels == IGNORED)).all())

    def ignored(self, start: int, stop: int) -> Tensor:
        """``(stop - start,)``: the steps that are read, and are no targets."""
        if not self._has_labels:
            return torch.zeros(stop - start, dtype=torch.bool)
        return torch.from_numpy(self._read(start, stop, _LABELS) == IGNORED)

    def _lists(self, start: int, stop: int, name: str) -> Any:
        """Some rows as an Arrow array of lists, on the mapped memory where that is in one piece."""
        import pyarrow as pa

        column = self._rows[start:stop].column(name)
        rows = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        rows = rows.storage if isinstance(rows, pa.ExtensionArray) else rows
        if hasattr(rows.type, "value_field"):
            return rows
        return pa.FixedSizeListArray.from_arrays(rows, 1)

    @cached_property
    def _starts(self) -> np.ndarray:
        """The step at which each row begins, and then the number of steps."""
        lengths = [np.zeros(1, np.int64)]
        for start in range(0, len(self._rows), _ROWS_AT_ONCE):
            rows = start, start + _ROWS_AT_ONCE
            lengths.append(_lengths(self._lists(*rows, self.column)))
            if self._is_masked:
                mask = self._lists(*rows, _MASK)
                if not np.array_equal(_lengths(mask), lengths[-1]):
                    raise ValueError(f"{_MASK} and {self.column} differ in a row's length.")
                kept = np.append(0, (_flat(mask) != 0).cumsum())
                lengths[-1] = np.diff(kept[lengths[-1].cumsum()], prepend=0)
        starts = np.concatenate(lengths).cumsum()
        if not starts[-1]:
            raise ValueError(f"Column {self.column!r} of split {self.split!r} has no tokens.")
        return starts

    @cached_property
    def lattice(self) -> Lattice:
        """The grid of one step, which plain sequences lack."""
        shape = self._read(0, 1, self.column).shape[1:]
        if self.axes is not None and len(self.axes) != len(shape):
            raise ValueError(
                f"axes names {len(self.axes)} dimension(s), and each step of column "
                f"{self.column!r} has the shape {shape}. Leave out the first, which is time."
            )
        return Lattice(shape, self.axes, time=True)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        shape = self.lattice.shape
        ids = self._read(start, stop, self.column) if start < stop else np.empty((0, *shape))
        if ids.shape[1:] != shape:
            raise self._uneven()
        # Float64, so that an id too large for float32 is refused and not rounded.
        ids = np.where(ids == IGNORED, -1, ids.astype(np.float64))
        return torch.from_numpy(ids).view(len(ids), math.prod(shape), 1)

    def _read(self, start: int, stop: int, column: str) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right").tolist()
        steps = self._lists(first - 1, last, column).flatten()
        if self._is_masked:
            steps = steps.filter(_flat(self._lists(first - 1, last, _MASK)) != 0)
        ids, shape = steps.slice(start - self._starts[first - 1], stop - start), [stop - start]
        while hasattr(ids.type, "value_field"):
            lengths = pc.list_value_length(ids).unique().to_pylist()
            if len(lengths) != 1 or not lengths[0]:
                raise self._uneven()
            ids, shape = ids.flatten(), [*shape, lengths[0]]
        if not (pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type)):
            raise ValueError(
                f"Column {self.column!r} holds {ids.type}, and not token ids. Tokenise it first, "
                "or write it to a file for data_modules.TextSource."
            )
        return ids.to_numpy(zero_copy_only=False).reshape(shape)

    def _uneven(self) -> ValueError:
        return ValueError(
            f"The grids in column {self.column!r} differ in shape, and all steps must share one "
            "lattice. Pad them with -1."
        )


def _lengths(lists: Any) -> np.ndarray:
    import pyarrow.compute as pc

    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _flat(lists: Any) -> np.ndarray:
    return lists.flatten().to_numpy(zero_copy_only=False)
