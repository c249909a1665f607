"""CSV and its relatives. The configured names find the header, and DuckDB parses the rest."""

from __future__ import annotations

import csv
import gzip
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_modules.table.options import Options, check_fields
from data_modules.table.part import HEADER_ROWS, Part, find_columns, header_score

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SPARE = 2  # columns read past the header's last, to catch a row with too many fields


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """A text file, gzipped or not, with plain line ends and no byte-order mark."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as stream:
            if stream.read(1) != "\ufeff":
                stream.seek(0)
            yield stream
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding} text. Set `encoding` to the file's own, such as cp1252 "
            "(Excel's CSV in the West) or utf-16 (its Unicode text)."
        ) from None


@contextmanager
def plain_copy(path: Path, stream: IO[str], n_columns: int) -> Iterator[str]:
    """The rest of ``stream`` as a UTF-8 file for DuckDB, refused as soon as it is too long."""
    with tempfile.TemporaryDirectory(prefix="td-table-") as folder:
        copy, n_lines = Path(folder, "rows"), 0
        with copy.open("w", encoding="utf-8", newline="") as out:
            while block := stream.read(1 << 22):
                n_lines += block.count("\n")
                check_fields(str(path), n_lines * n_columns)
                out.write(block)
            out.write("\n")
        yield str(copy)


def query(sql: str, parameters: list[object]) -> pa.Table:
    """Run ``sql``. Whatever came from the user goes in ``parameters``."""
    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        return connection.sql(sql, params=parameters).to_arrow_table()


def read_delimited(path: Path, options: Options) -> Part:
    """Read the configured columns as text."""
    with open_text(path, options.encoding) as stream:
        top = list(islice(iter(lambda: stream.readline(1 << 20), ""), HEADER_ROWS))
    if not "".join(top).strip():
        raise ValueError(f"{path} is empty.")
    if "\0" in top[0]:
        raise ValueError(
            f"{path} is not {options.encoding} text. Set `encoding`, perhaps to utf-16-le, or "
            "save it as CSV, Parquet, JSON Lines or xlsx."
        )
    n_above, separator, header = max(
        (
            (i + n_lines, separator, cells)
            for i in range(len(top))
            for separator in _SEPARATORS
            for n_lines, cells in islice(_records(iter(top[i:]), separator), 1)
        ),
        key=lambda found: header_score(found[2], options),
    )
    positions = find_columns(str(path), header, options)

    def locate(row: int) -> tuple[int, str]:
        with open_text(path, options.encoding) as stream:
            rows = (r for r in _records(islice(stream, n_above, None), separator) if r[1])
            line, cells = next(islice(rows, row, None))
        return n_above + line, separator.join(cells)

    # Columns go by position, so that no name of the user's reaches the SQL.
    width = len(header)
    while not header[width - 1].strip():
        width -= 1
    every = {f"c{i}": "VARCHAR" for i in range(len(header) + _SPARE)}
    past = ", ".join(list(every)[width:])
    sql = (
        f"SELECT {', '.join(f'c{i}' for i in positions.values())}, concat({past}) FROM read_csv("
        "?, delim = ?, columns = ?, header = false, auto_detect = false, quote = '\"', "
        "escape = '\"', new_line = '\\n', null_padding = true, parallel = false)"
    )
    with open_text(path, options.encoding) as stream:
        for _ in range(n_above):
            stream.readline()
        with plain_copy(path, stream, len(positions)) as copy:
            try:
                *columns, overflow = query(sql, [copy, separator, every]).columns
            except duckdb.InvalidInputException as error:
                raise _malformed(path, str(error), n_above) from None
    overflowing = np.asarray(pc.not_equal(pc.utf8_trim_whitespace(overflow), ""))
    if overflowing.any():
        line, content = locate(int(overflowing.argmax()))
        raise _broken_row(path, line, f"it has more than the header's {width} fields", content)
    return Part(
        name=str(path),
        header=header,
        columns=dict(zip(positions, columns, strict=True)),
        locate=locate,
        separator=separator,
        layout=f"separated by {_SEPARATORS[separator]}, header in row {n_above}",
    )


def _records(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's last line, counted from 1, and its fields."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, cells


def _broken_row(path: Path, line: int, problem: str, content: str) -> ValueError:
    return ValueError(
        f"{path}, row {line}: {problem}. Put a field that holds the separator in double quotes, "
        f"and double any quote inside it. The row reads: {content[:200]!r}"
    )


def _malformed(path: Path, message: str, n_above: int) -> ValueError:
    found = re.search(r"Line: (\d+)\s+Original Line: (.*)", message)
    if not found:
        return ValueError(f"{path} is not well-formed CSV: {message.splitlines()[0]}")
    problem = "a quote is not closed" if "unterminated" in message else "it has too many fields"
    return _broken_row(path, n_above + int(found[1]), problem, found[2])
