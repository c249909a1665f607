"""One file's columns, whatever its format, and how its header is found."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_modules.table.options import Options
from td_core.checks import nearest

HEADER_ROWS = 100  # how far down a header is looked for
# A CSV file that we wrote guards a text such as =1+1 with an apostrophe.
GUARD = re.compile(r"^'(?=[=+\-@].)")
_STAMP_LIKE = re.compile(r"^\d+$|\d{4}|\d[-/.]\d|^[A-Za-z]{3}[- ]\d\d$")


@dataclass(kw_only=True)
class Part:
    """The configured columns of one file or frame, under their configured names.

    Attributes:
        locate: From a row's position as read to its number as the user sees it, and its content.
        typed: For a text column, the cells that the file stores as numbers, else NaN. They are
            beyond any doubt about decimal commas.
    """

    name: str
    header: Sequence[str]
    columns: dict[str, pa.Array]
    locate: Callable[[int], tuple[int, str]]
    typed: dict[str, np.ndarray] = field(default_factory=dict)
    separator: str | None = None
    layout: str = ""
    notes: tuple[str, ...] = ()
    _kept: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name in self.columns:  # in place, so that each column is freed before the next
            self.columns[name] = _tidy(self.columns[name])
        if all(column.null_count for column in self.columns.values()):
            filled = np.zeros(len(self), bool)
            for column in self.columns.values():
                filled |= np.asarray(column.is_valid())
            self._kept = kept = np.flatnonzero(filled)
            self.columns = {name: column.take(kept) for name, column in self.columns.items()}
            self.typed = {name: numbers[kept] for name, numbers in self.typed.items()}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def text(self, column: str) -> pa.Array:
        """A column as text, null where empty."""
        try:
            return self.columns[column].cast(pa.large_string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise ValueError(
                f"{self.name}, column {column!r}: it holds {self.columns[column].type}. "
                "Store one label, time or number in each row."
            ) from None

    def is_numeric(self, column: str) -> bool:
        """Whether the file's format makes the whole column numbers."""
        kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
        return any(kind(self.columns[column].type) for kind in kinds)

    def numbers(self, column: str) -> np.ndarray:
        """The cells that the file stores as numbers, and NaN for the others."""
        if self.is_numeric(column):
            return floats(self.columns[column])
        return self.typed[column] if column in self.typed else np.full(len(self), np.nan)

    def origin(self, row: int) -> tuple[int, str]:
        """A row's number as the user sees it, and its content."""
        return self.locate(int(row if self._kept is None else self._kept[row]))

    def refuse(self, row: int, column: str | None, problem: str) -> ValueError:
        """The error for a ``problem``, a sentence with its remedy, that quotes the row."""
        number, content = self.origin(row)
        where = f"{self.name}, row {number}" + (f", column {column!r}" if column else "")
        return ValueError(f"{where}: {problem} The row reads: {brief(content, 200)}")


def refuse(parts: Sequence[Part], row: int, column: str | None, problem: str) -> ValueError:
    """``Part.refuse`` for a row counted through all the parts."""
    for part in parts:
        if row < len(part):
            break
        row -= len(part)
    return part.refuse(row, column, problem)


def brief(text: str, limit: int = 60) -> str:
    """A user's text, quoted and cut short for a message."""
    return repr(text[:limit]) + "..." * (len(text) > limit)


def floats(array: pa.Array) -> np.ndarray:
    """Numbers, or their plain spellings, as float64 with NaN for null."""
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _tidy(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One plain array, with its text trimmed and null for whatever is empty."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        if pc.any(empty := pc.equal(column, "")).as_py():
            column = pc.if_else(empty, None, column)
    elif pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def fold(name: str) -> str:
    """A column's name without its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFC", GUARD.sub("", name)).casefold().split())


def header_score(cells: Iterable[str], options: Options) -> tuple[int, bool]:
    """How much a row looks like the header: the configured names in it, and if it has several."""
    names = {fold(cell) for cell in cells if cell.strip()}
    return sum(fold(column) in names for column in options.columns), len(names) > 1


def find_columns(name: str, header: Sequence[str], options: Options) -> dict[str, int]:
    """The position in ``header`` of each column to read.

    Where the time and the one target are no columns but the header has dates, those are read.
    """
    header = [GUARD.sub("", cell.strip()) for cell in header]
    folded = [fold(cell) for cell in header]
    named, others = options.columns, [] if options.targets else [c for c in header if c]
    melted = options.time + options.targets
    if len(options.time) == len(options.targets) == 1 and not set(map(fold, melted)) & set(folded):
        dates = list(filter(_STAMP_LIKE.search, header))
        if len(dates) > 1:
            named, others = options.axes + options.all_covariates, dates
    found: dict[str, int] = {}
    for column in named:
        exact = [i for i, cell in enumerate(header) if cell == column]
        matches = exact or [i for i, cell in enumerate(folded) if cell == fold(column)]
        matches = [i for i in matches if i not in found.values()]
        if not matches:
            shown = [repr(cell[:60])[1:-1] for cell in header if cell]
            raise ValueError(f"{name} has no column {column!r}. {nearest(column, shown)}")
        if len(matches) > 1:
            raise ValueError(f"{name} has {len(matches)} columns {column!r}. Rename all but one.")
        found[column] = matches[0]
    taken, wanted = set(found.values()), set(others)
    for i, cell in enumerate(header):
        if cell in wanted and i not in taken:
            if cell in found:
                raise ValueError(f"{name} has two columns {cell!r}. Rename one.")
            found[cell] = i
    if not options.targets and len(found) == len(named):
        raise ValueError(f"{name} has no column left to be a target. Name one in `targets`.")
    return found
