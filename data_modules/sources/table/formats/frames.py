"""Tables that are already in memory: pandas, polars and Arrow frames, and ``datasets``."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from data_modules.sources.table.formats.stacked_header import flat_header
from data_modules.sources.table.labels import words_of
from data_modules.sources.table.options import Options, check_fields
from data_modules.sources.table.raw_columns import Part, find_columns


def is_frame(given: object) -> bool:
    """Whether ``read_frame`` takes it."""
    arrow = hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")
    return arrow or isinstance(given, pd.DataFrame) or _is_dataset(given)


def read_frame(frame: Any, options: Options) -> Part:
    """Read a DataFrame, an Arrow table or a ``datasets.Dataset``."""
    if isinstance(frame, pd.DataFrame):
        return _read_pandas(frame, options)
    return (_read_dataset if _is_dataset(frame) else _read_arrow)(frame, options)


def of_arrow(
    name: str,
    header: Sequence[str],
    columns: dict[str, Any],
    first: int,
    typed: dict[str, np.ndarray] | None = None,
) -> Part:
    """A part whose rows are numbered from ``first``."""
    for column, array in columns.items():
        if isinstance(array.type, pa.BaseExtensionType) and "period" in array.type.extension_name:
            columns[column] = pa.array(array.to_pandas().dt.to_timestamp())

    def locate(row: int) -> tuple[int, str]:
        cells = (column[row] for column in columns.values())
        return first + row, ",".join(str(cell) if cell.is_valid else "" for cell in cells)

    return Part(name=name, header=header, columns=columns, locate=locate, typed=typed or {})


def of_cells(name: str, header: Sequence[str], cells: dict[str, pd.Series], first: int) -> Part:
    """A part from pandas columns, where one of Python objects may mix numbers, dates and text."""
    columns, numbers = {}, {}
    for column, series in cells.items():
        held = getattr(series.dtype, "categories", series).dtype
        if isinstance(held, pd.PeriodDtype):
            series = series.astype(held).dt.to_timestamp()
        elif isinstance(held, pd.SparseDtype):
            series = series.sparse.to_dense()
        elif held.kind == "M":  # Arrow drops the time zone of a categorical
            series = series.astype(held)
        elif held.kind in "Oc" and not isinstance(held, pd.StringDtype | pd.ArrowDtype):
            values = series.astype(object).where(series.notna(), None).tolist()
            stored = [v if isinstance(v, float | np.floating) else np.nan for v in values]
            numbers[column] = np.array(stored, np.float64)
            series = [None if v is None else str(v) for v in values]
        columns[column] = pa.array(series, from_pandas=True)
    return of_arrow(name, header, columns, first, numbers)


def _is_dataset(given: object) -> bool:
    return hasattr(given, "features") and hasattr(given, "num_rows")


def _positions(name: str, header: Sequence[str], n_rows: int, options: Options) -> dict[str, int]:
    positions = find_columns(name, header, options)
    check_fields(name, n_rows * len(positions))
    return positions


def flat_pandas(frame: pd.DataFrame, options: Options) -> pd.DataFrame:
    """``frame`` with one level of columns, its named index levels or index of times among them."""
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex) and frame.index.name is None:
        frame = frame.rename_axis(options.time[0])
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    if frame.columns.nlevels == 1 or options.time[0] in map(str, frame.columns):
        return frame
    rows = [
        ["" if pd.isna(cell) else str(cell) for cell in row]
        for row in zip(*frame.columns, strict=True)
    ]
    # pandas.read_csv gives such a name to an empty cell of a header.
    rows = [[re.sub(r"^Unnamed: \d+_level_\d+$", "", cell) for cell in row] for row in rows]
    levels = ["" if level is None else str(level) for level in frame.columns.names]
    return frame.set_axis(flat_header("The DataFrame", rows, options, levels=levels), axis=1)


def labels_of(values: pd.Series) -> dict[str, Any]:
    """A column's distinct ``values``, by the label that each is read as."""
    part = of_cells("The DataFrame", ["labels"], {"labels": values}, 0)
    words, codes = words_of([part], "labels")
    return dict(zip((words[code] for code in codes), values.iloc[part.positions], strict=True))


def _read_pandas(frame: pd.DataFrame, options: Options) -> Part:
    frame = flat_pandas(frame, options)
    name, header = "The DataFrame", [str(column) for column in frame.columns]
    positions = _positions(name, header, len(frame), options)
    return of_cells(name, header, {c: frame.iloc[:, i] for c, i in positions.items()}, 0)


def _read_arrow(frame: Any, options: Options) -> Part:
    name, table = "The DataFrame", pa.table(frame)
    positions = _positions(name, table.column_names, len(table), options)
    return of_arrow(name, table.column_names, {c: table[i] for c, i in positions.items()}, 0)


def _read_dataset(frame: Any, options: Options) -> Part:
    name, header = "The Dataset", frame.column_names
    positions = _positions(name, header, len(frame), options)
    table = frame.with_format("arrow", columns=[header[i] for i in positions.values()])[:]
    columns = {}
    for column, i in positions.items():
        words = getattr(frame.features[header[i]], "names", None)  # a ClassLabel's
        columns[column] = pa.array(words).take(table[header[i]]) if words else table[header[i]]
    return of_arrow(name, header, columns, 0)
