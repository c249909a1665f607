"""CSV and its relatives. The configured names find the header, and DuckDB parses the rest."""

import csv
import gzip
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, product
from pathlib import Path
from typing import IO

import duckdb
import numpy as np
import pyarrow as pa

from data_modules.sources.table.formats.aligned import is_aligned, read_aligned
from data_modules.sources.table.formats.stacked_header import find_header, rows_named
from data_modules.sources.table.options import Options, check_fields
from data_modules.sources.table.raw_columns import HEADER_ROWS, Part, find_columns, header_score

_SPLIT_NUMBER, _LONG_ROWS_READ = re.compile(r"-?\d+,[\d.]+"), 20
_HEADER_WIDTH = 3  # as `_parse` counts a row with just the header's fields
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SPARE = 4  # columns read past the header's last, to catch a row with too many fields
# When it pads short rows, DuckDB drops all that follows an unclosed quote. This last row shows it.
_END = "\n\2\n"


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
        raise _not_text(path, encoding) from None


def blocks(stream: IO[str]) -> Iterator[str]:
    """The rest of ``stream``, in runs of whole lines."""
    while block := stream.read(1 << 22):
        yield block + stream.readline()


@contextmanager
def plain_copy(path: Path, text: Iterable[str], n_columns: int) -> Iterator[str]:
    """``text`` as a UTF-8 file for DuckDB, refused as soon as it is too long."""
    with tempfile.TemporaryDirectory(prefix="td-table-") as folder:
        copy, n_lines = Path(folder, "rows"), 0
        with copy.open("w", encoding="utf-8", newline="") as out:
            for block in text:
                n_lines += block.count("\n")
                check_fields(str(path), n_lines * n_columns)
                out.write(block)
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
        raise _not_text(path, options.encoding)
    best, separator, has_names = _likeliest_header(top, options)
    if not has_names and is_aligned(top):
        with open_text(path, options.encoding) as stream:
            return read_aligned(path, stream.read(), options)
    header, lines = _header(path, top, best, separator, options)
    n_above = lines.stop
    positions = find_columns(str(path), header, options)

    def locate(row: int) -> tuple[int, str]:
        with open_text(path, options.encoding) as stream:
            rows = (r for r in _records(islice(stream, n_above, None), separator) if r[1])
            line, cells = next(islice(rows, row, None))
        return n_above + line, separator.join(cells)

    columns, widths, overflow = _parse(path, options, n_above, separator, header, positions)
    if overflow.any():
        line, content = locate(int(overflow.argmax()))
        raise _broken_row(
            path, line, f"it has more than the header's {len(header)} fields", content
        )
    # A field too few or too many shifts the rest, but it may as well be an empty last one.
    usual = np.bincount(widths, widths > 0, 1).argmax()
    odd = (widths > 0) & (widths != usual)
    numbers = [i for name, i in positions.items() if name not in options.axes + options.time]
    too_long = (widths > max(usual, _HEADER_WIDTH)) & (separator == ",")
    for row in np.flatnonzero(too_long)[:_LONG_ROWS_READ]:
        line, content = locate(int(row))
        pairs = (",".join(content.split(",")[i : i + 2]) for i in numbers)
        if split := next(filter(_SPLIT_NUMBER.fullmatch, pairs), None):
            problem = f"it has a field too many, so {split} may be one number"
            raise _broken_row(path, line, problem, content)
    notes = []
    if odd.any():
        notes.append(
            f"{path} has {odd.sum():,} row(s) with fewer or more fields than the others, first "
            f"row {locate(int(odd.argmax()))[0]}. Check that no value there has changed columns."
        )
    return Part(
        name=str(path),
        header=header,
        columns=columns,
        locate=locate,
        separator=separator,
        layout=f"separated by {_SEPARATORS[separator]}, {rows_named(lines)}",
        notes=tuple(notes),
    )


def _likeliest_header(top: list[str], options: Options) -> tuple[int, str, bool]:
    """Its line and separator, and whether it has a configured name among several."""

    def score(start: tuple[int, str]) -> tuple[int, bool, int]:
        _, cells = next(_records(iter(top[start[0] :]), start[1]))
        n_names, several = header_score(cells, options)
        # A lone name before tabs is found under any separator.
        return n_names, several, len(cells) if n_names and not several else 0

    best, separator = max(product(range(len(top)), _SEPARATORS), key=score)
    return best, separator, all(score((best, separator))[:2])


def _header(
    path: Path, top: list[str], best: int, separator: str, options: Options
) -> tuple[list[str], range]:
    """The columns' names, and the lines that they take."""
    # A title may leave a quote open, so each line above is read by itself.
    rows = [next(_records(iter([line]), separator))[1] for line in top[:best]]
    starts = list(range(best + 1))
    for n_lines, cells in _records(iter(top[best:]), separator):
        rows.append(cells)
        starts.append(best + n_lines)
    header, taken = find_header(str(path), rows, best, options)
    return header, range(starts[taken.start], starts[taken.stop])


def _parse(
    path: Path,
    options: Options,
    n_above: int,
    separator: str,
    header: list[str],
    positions: dict[str, int],
) -> tuple[dict[str, pa.ChunkedArray], np.ndarray, np.ndarray]:
    """The columns, each row's width, and whether it has text past the header's last field.

    A width is 0 for a blank row, and otherwise counts only the fields near the header's end.
    """
    # Columns go by position, so that no name of the user's reaches the SQL.
    every = [f"c{i}" for i in range(len(header) + _SPARE)]
    wanted = ", ".join(every[i] for i in positions.values())
    # With this nullstr, NULL means that a row had no such field, and not that it was empty.
    last = every[max(0, len(header) - 2) :]
    widths = " + ".join(f"({name} IS NOT NULL)::INTEGER" for name in last)
    sql = rf"""
        SELECT {wanted},
            CASE WHEN trim(concat({wanted})) = '' THEN 0 ELSE 1 + {widths} END::TINYINT,
            trim(concat({", ".join(every[len(header) :])})) <> '',
            c0 = chr(2)
        FROM read_csv(?, delim = ?, columns = ?, header = false, auto_detect = false, quote = '"',
            escape = '"', new_line = '\n', nullstr = ?, null_padding = true, parallel = false)
    """
    with open_text(path, options.encoding) as stream:
        for _ in range(n_above):
            stream.readline()
        # DuckDB refuses a row wider than `every`, even one of separators alone.
        wide = separator * len(every)
        blank = re.compile(f"^[{separator}]+$", re.MULTILINE)
        text = (blank.sub(separator, block) if wide in block else block for block in blocks(stream))
        with plain_copy(path, chain(text, [_END]), len(positions)) as copy:
            try:
                rows = query(sql, [copy, separator, dict.fromkeys(every, "VARCHAR"), "\1"])
            except duckdb.InvalidInputException as error:
                raise _malformed(path, str(error), n_above) from None
    if not len(rows) or not rows.columns[-1][-1].as_py():
        raise _unclosed(path, options.encoding, n_above, separator)
    *columns, counts, overflow, _ = rows[:-1].columns
    return dict(zip(positions, columns, strict=True)), counts.to_numpy(), overflow.to_numpy()


def _records(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's last line, counted from 1, and its fields."""
    # Under a wrong separator, a wide table's whole line is one field.
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, cells


def _not_text(path: Path, encoding: str) -> ValueError:
    return ValueError(
        f"{path} is not {encoding} text. Set `encoding` to the file's own, such as cp1252 (Excel's "
        "CSV in the West) or utf-16. If it is no text file, save it as CSV, Parquet or xlsx."
    )


def _broken_row(path: Path, line: int, problem: str, content: str) -> ValueError:
    return ValueError(
        f"{path}, row {line}: {problem}. Put a field that holds the separator in double quotes, "
        f"and double any quote inside it. The row reads: {content[:200]!r}"
    )


def _unclosed(path: Path, encoding: str, n_above: int, separator: str) -> ValueError:
    """The error for a quote that runs to the end of the file, and so starts its last record."""
    starts = deque([0, 0], maxlen=2)
    with open_text(path, encoding) as stream:
        try:
            starts.extend(line for line, _ in _records(islice(stream, n_above, None), separator))
        except csv.Error:  # the field is too long to finish
            starts.append(0)
        stream.seek(0)
        content = next(islice(stream, n_above + starts[0], None)).rstrip()
    return _broken_row(path, n_above + starts[0] + 1, "a quote is not closed", content)


def _malformed(path: Path, message: str, n_above: int) -> ValueError:
    found = re.search(r"Line: (\d+)\s+Original Line: (.*)", message)
    if not found:
        return ValueError(f"{path} is not well-formed CSV: {message.splitlines()[0]}")
    problem = "it has too many fields" if "Columns" in message else "a quote is not closed"
    return _broken_row(path, n_above + int(found[1]), problem, found[2])
