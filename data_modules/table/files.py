"""From ``path`` to parts: which files are meant, and a reader for each format."""

from __future__ import annotations

import csv
import glob
import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from data_modules.table.delimited import blocks, open_text, plain_copy, query, read_delimited
from data_modules.table.options import Options, check_fields
from data_modules.table.part import HEADER_ROWS, Part, find_columns, fold, header_score
from data_modules.table.pivoted import unpivoted
from td_core.checks import one_of

_EXAMPLES = Path(__file__).parent / "examples"
_DAMAGE = (
    csv.Error,
    duckdb.InvalidInputException,
    EOFError,
    gzip.BadGzipFile,
    pa.ArrowInvalid,
    zipfile.BadZipFile,
    zlib.error,
)


def find_files(paths: Sequence[str]) -> list[Path]:
    """The files that paths, folders and globs name: in their order, each once."""
    files: dict[Path, Path] = {}
    for given in paths:
        path = Path(given).expanduser()
        if given.startswith("example://"):
            examples = {file.name.split(".")[0]: file for file in _EXAMPLES.glob("*.csv.gz")}
            one_of("example table", name := given.removeprefix("example://"), examples)
            found = [examples[name]]
        elif path.is_dir():
            found = [f for f in sorted(path.iterdir()) if _format(f) in _READERS and _visible(f)]
        elif path.exists():
            found = [path]
        else:
            found = list(filter(_visible, map(Path, sorted(glob.glob(str(path), recursive=True)))))
        if not found:
            raise FileNotFoundError(
                f"There is no table at {given}. Set `path` to a local file, folder or glob; a "
                f"relative one starts from {os.getcwd()}."
            )
        files |= {file.resolve(): file for file in found}
    return list(files.values())


def read_files(files: Sequence[Path], options: Options) -> list[Part]:
    """Read each file. With no ``targets`` configured, the first file's other columns are they."""
    parts: list[Part] = []
    for file in files:
        try:
            part = _READERS.get(_format(file), read_delimited)(file, options)
        except _DAMAGE as error:
            cause = re.sub(r' in file ".*?"', "", str(error).splitlines()[0])  # names our copy
            raise ValueError(
                f"{file} is damaged, or is not in the format that its name says "
                f"({cause}). Save it again, or correct its suffix."
            ) from None
        parts.append(unpivoted(part, options))
        options = with_targets(options, parts[0])
        check_fields(str(file), sum(map(len, parts)) * len(options.columns))
    return parts


def with_targets(options: Options, part: Part) -> Options:
    """``options`` with its targets spelt out."""
    others = tuple(name for name in part.columns if name not in options.columns)
    return replace(options, targets=options.targets or others)


def read_frame(frame: Any, options: Options) -> Part:
    """Read a DataFrame or a ``datasets.Dataset``."""
    read = _read_pandas if isinstance(frame, pd.DataFrame) else _read_dataset
    return unpivoted(read(frame, options), options)


def _read_pandas(frame: pd.DataFrame, options: Options) -> Part:
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex) and frame.index.name is None:
        frame = frame.rename_axis(options.time[0])
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    name, header = "The DataFrame", [str(column) for column in frame.columns]
    positions = find_columns(name, header, options)
    check_fields(name, len(frame) * len(positions))
    return _of_cells(name, header, {c: frame.iloc[:, i] for c, i in positions.items()}, 0)


def _read_dataset(frame: Any, options: Options) -> Part:
    name, header = "The Dataset", frame.column_names
    positions = find_columns(name, header, options)
    check_fields(name, len(frame) * len(positions))
    table = frame.with_format("arrow", columns=[header[i] for i in positions.values()])[:]
    columns = {}
    for column, i in positions.items():
        words = getattr(frame.features[header[i]], "names", None)  # a ClassLabel's
        columns[column] = pa.array(words).take(table[header[i]]) if words else table[header[i]]
    return _of_arrow(name, header, columns, 0)


def _format(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _visible(file: Path) -> bool:
    """Whether it is a file, and neither hidden nor the lock of a workbook that is open in Excel."""
    return file.is_file() and not file.name.startswith((".", "~$"))


def _of_arrow(
    name: str,
    header: Sequence[str],
    columns: dict[str, Any],
    first: int,
    typed: dict[str, np.ndarray] | None = None,
) -> Part:
    """A part whose rows are numbered from ``first``."""

    def locate(row: int) -> tuple[int, str]:
        cells = (column[row] for column in columns.values())
        return first + row, ",".join(str(cell) if cell.is_valid else "" for cell in cells)

    return Part(name=name, header=header, columns=columns, locate=locate, typed=typed or {})


def _of_cells(name: str, header: Sequence[str], cells: dict[str, pd.Series], first: int) -> Part:
    """A part from pandas columns, where one of Python objects may mix numbers, dates and text."""
    columns, numbers = {}, {}
    for column, series in cells.items():
        if isinstance(series.dtype, pd.PeriodDtype):
            series = series.dt.to_timestamp()
        held = getattr(series.dtype, "categories", series).dtype
        if held.kind in "Oc" and not isinstance(held, pd.StringDtype | pd.ArrowDtype):
            values = series.astype(object).where(series.notna(), None).tolist()
            numbers[column] = np.array([v if isinstance(v, float) else np.nan for v in values])
            series = [
                None if v is None else str(v).removesuffix(".0" * isinstance(v, float))
                for v in values
            ]
        columns[column] = pa.array(series, from_pandas=True)
    return _of_arrow(name, header, columns, first, numbers)


def _read_parquet(path: Path, options: Options) -> Part:
    with pq.ParquetFile(path) as file:
        header = file.schema_arrow.names
        positions = find_columns(str(path), header, options)
        check_fields(str(path), file.metadata.num_rows * len(positions))
        table = file.read([header[i] for i in positions.values()])
    columns = {column: table[header[i]] for column, i in positions.items()}
    for column, array in columns.items():
        if isinstance(array.type, pa.BaseExtensionType) and "period" in array.type.extension_name:
            columns[column] = pa.array(array.to_pandas().dt.to_timestamp())
    return _of_arrow(str(path), header, columns, 1)


def _read_json(path: Path, options: Options) -> Part:
    with (
        open_text(path, options.encoding) as stream,
        plain_copy(path, blocks(stream), len(options.columns)) as copy,
    ):
        keys = "SELECT DISTINCT json_keys(json) AS keys FROM read_json_objects(?) ORDER BY 1"
        records = query(keys, [copy])["keys"].to_pylist()
        if not (header := list(dict.fromkeys(key for record in records for key in record or ()))):
            raise ValueError(f"{path} has no records. Write one JSON object on each line.")
        positions = find_columns(str(path), header, options)
        for column in positions:
            if len(alike := [key for key in header if fold(key) == fold(column)]) > 1:
                raise ValueError(f"{path} has the keys {alike}. Spell {column!r} in one way.")
        # Taken as JSON, a value is text as typed, and a number only where it has no quotes.
        names = [f"c{i}" for i in positions.values()]
        select = ", ".join(f"{c} ->> '$', try_cast({c}::VARCHAR AS DOUBLE)" for c in names)
        table = query(
            f"SELECT {select} FROM read_json(?, columns = ?) AS t({', '.join(names)})",
            [copy, {header[i]: "JSON" for i in positions.values()}],
        )
    columns = dict(zip(positions, table.columns[::2], strict=True))
    typed = {c: n.to_numpy() for c, n in zip(positions, table.columns[1::2], strict=True)}
    return _of_arrow(str(path), header, columns, 1, typed)


def _read_workbook(path: Path, options: Options) -> Part:
    import openpyxl

    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except KeyError:
            raise zipfile.BadZipFile("the archive holds no workbook") from None
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if options.sheet is not None:
            one_of(f"sheet of {path}:", options.sheet, sheets)
            sheets = {options.sheet: sheets[options.sheet]}
        headers = {}
        for title, sheet in sheets.items():
            sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
            top = islice(sheet.iter_rows(values_only=True), HEADER_ROWS)
            rows = [["" if cell is None else str(cell) for cell in row] for row in top] or [[]]
            n_above, header = max(enumerate(rows, 1), key=lambda r: header_score(r[1], options))
            headers[title] = (header_score(header, options), n_above, header)
        title = max(headers, key=lambda title: headers[title][0])
        score, n_above, header = headers[title]
        name = f"{path}, sheet {title!r}"
        positions = find_columns(name, header, options)
        if len(rivals := [title for title in headers if headers[title][0] == score]) > 1:
            raise ValueError(
                f"{path} has these columns on the sheets {rivals}. Set `sheet` to one."
            )
        body = sheets[title].iter_rows(min_row=n_above + 1, max_col=len(header), values_only=True)
        cells = [list(map(_undrifted, row)) for row in body]
    frame = pd.DataFrame(cells, columns=range(len(header)), dtype=object)
    part = _of_cells(name, header, {c: frame[i] for c, i in positions.items()}, n_above + 1)
    part.layout = f"sheet {title!r}, header in row {n_above}"
    return part


def _undrifted(cell: object) -> object:
    """A workbook's times are fractions of a day, so a column filled down drifts to 00:59:59.998."""
    if isinstance(cell, datetime) and not 10_000 < cell.microsecond < 990_000:
        return (cell + timedelta(milliseconds=10)).replace(microsecond=0)
    return cell


_READERS: dict[str, Callable[[Path, Options], Part]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".xlsx": _read_workbook,
    ".xlsm": _read_workbook,
}
