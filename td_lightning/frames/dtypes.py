"""Giving a table of ours the types of the caller's frame, so that the two merge."""

import calendar
import datetime
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from data_modules import TableSource
from data_modules.sources.table.formats.frames import flat_pandas, labels_of
from data_modules.sources.table.raw_columns import fold
from data_modules.timelines.timeline import Timeline
from data_modules.timelines.zones import localised

_STEPS_COMPARED = 500
_FORMATS = ["%Y-%m-%d", "%Y-%m", "%Y%m%d", "%Y%m", "%Y", "%G-W%V", "%b %Y", "%B %Y", "%b-%y"]
_FORMATS += ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%Y %b", "%YM%m"]
# What strftime cannot do: nothing, capitals, no leading zeros, and offsets as +01:00 and as Z.
_EDITS = [
    ("^$", ""),
    ("[a-z]+", lambda found: found[0].upper()),
    (r"(?<![\d:])0(?=\d\b)", ""),
    (r"([+-]\d\d)(\d\d)$", r"\1:\2"),
    (r"\+0000$", "Z"),
]
Spelling = Callable[[pd.Series], pd.Series]


class CallersTypes:
    """The kind of a frame, and the types and spellings of its labels and times.

    Args:
        frame: What ``source`` reads. A path or a ``Dataset`` has no types to follow.
        has_totals: Whether a null label marks a total, and so cannot stand for a blank.
    """

    def __init__(self, frame: Any, source: TableSource, has_totals: bool = False) -> None:
        self.frame, self.source = frame, source
        self.blank = None if has_totals else source.options.blank_label

    def restore(self, table: pd.DataFrame) -> Any:
        """``table`` as that kind of frame, with those types in whichever columns both have."""
        options, frame = self.source.options, self.frame
        is_pandas = isinstance(frame, pd.DataFrame)
        if not (is_pandas or hasattr(frame, "__arrow_c_stream__")):
            return table
        given = flat_pandas(frame, options) if is_pandas else pa.table(frame)
        header = list(given.columns if is_pandas else given.column_names)
        theirs = {fold(str(name)): name for name in header} | {str(name): name for name in header}
        like = {name: name for name in (*options.axes, *options.time)}
        if len(options.time) == 1 and "origin" not in like:
            like["origin"] = options.time[0]
        elif len(options.time) == 1:
            like["origin_"] = options.time[0]
        table, found = table.copy(deep=False), {}
        for name, model in like.items():
            own = theirs.get(model, theirs.get(fold(model)))
            if name in table and own is not None:
                distinct = _distinct(given[own])
                convert = self._labels if model in options.axes else self._times
                values, found[name] = convert(table[name], distinct, model), own
                table[name] = _column(values, table.index)
        targets = [theirs.get(name) for name in options.targets]
        single = all(t is not None and _distinct(given[t][:1]).dtype == "float32" for t in targets)
        if not (targets and single):
            table = _widened(table)
        table = table.rename(
            columns={name: own for name, own in found.items() if like[name] == name}
        )
        if is_pandas:
            return table
        types = {own if like[name] == name else name: own for name, own in found.items()}
        return _as_frame_like(frame, table, types)

    def _labels(self, ours: pd.Series, given: pd.Series, name: str) -> Any:
        codes, words = pd.factorize(ours)
        known = labels_of(given)
        if self.blank is not None and given.isna().any():
            known.setdefault(self.blank, None)
        categorical = isinstance(given.dtype, pd.CategoricalDtype)
        plain = given.dtype.categories.dtype if categorical else given.dtype
        # A label that only the model knows has no value in this frame to copy.
        values = pd.Series([known.get(str(word), word) for word in words], dtype=object)
        with suppress(ValueError, TypeError):
            values = values.astype(plain)
        if categorical:
            new = pd.Index(values.dropna()).difference(given.dtype.categories)
            values = values.astype(given.cat.add_categories(new).dtype)
        elif (codes < 0).any() and values.dtype.kind in "iub":
            values = values.convert_dtypes()
        return values.array.take(codes, allow_fill=True)

    def _times(self, ours: pd.Series, given: pd.Series, name: str) -> Any:
        codes, stamps = pd.factorize(ours)
        if isinstance(given.dtype, pd.CategoricalDtype):  # Its categories lack the future.
            given = given.astype(given.dtype.categories.dtype)
        timeline, n = self.source.info.timeline or Timeline.steps(), len(self.source)
        past = pd.Series(timeline.columns(np.arange(max(0, n - _STEPS_COMPARED), n))[name])
        found = _stamps_like(
            pd.Series(stamps), given.dropna(), past, self.source.options.date_format
        )
        if found is None:
            warnings.warn(
                f"The times in {name!r} could not be spelt as in your table, such as "
                f"{given.iloc[0]!r}. To merge the two, convert your column with pd.to_datetime.",
                stacklevel=2,
            )
            return ours
        return found.array.take(codes)


def _column(values: Any, index: pd.Index) -> pd.Series:
    """Left to itself, pandas would turn a column of objects that are text into one of ``str``."""
    return pd.Series(values, index, object if values.dtype.name == "object" else None)


def _distinct(column: Any) -> pd.Series:
    if isinstance(column, pd.Series):
        return column.drop_duplicates()
    if pa.types.is_dictionary(column.type):
        column = pa.chunked_array([c.dictionary for c in column.chunks], column.type.value_type)
    if column.type == pa.string_view():
        column = column.cast(pa.large_string())
    return pd.Series(column.unique().to_pandas())


def _widened(table: pd.DataFrame) -> pd.DataFrame:
    """With float64 for float32. The truth goes by way of its digits, so that 0.1 stays 0.1."""
    for name in table.select_dtypes("float32"):
        column = table[name].to_numpy()
        table[name] = (column.astype(str) if "_actual" in name else column).astype(np.float64)
    return table


def _as_frame_like(frame: Any, table: pd.DataFrame, types: dict[str, str]) -> Any:
    """``types`` names, for some columns, the column of ``frame`` whose type they take."""
    arrow = pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata()
    if type(frame).__module__.partition(".")[0] == "polars":
        import polars as pl

        result = pl.DataFrame(arrow)
        for name, own in types.items():
            with suppress(pl.exceptions.InvalidOperationError):  # as for a label new to an Enum
                result = result.cast({name: frame.schema[own]})
        return result
    schema = pa.table(frame).schema
    for name, own in types.items():
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            cast = arrow[name].cast(schema.field(own).type)
            arrow = arrow.set_column(arrow.column_names.index(name), name, cast)
    return arrow


def _stamps_like(
    stamps: pd.Series, given: pd.Series, past: pd.Series, date_format: str | None
) -> pd.Series | None:
    """``stamps`` in the type of ``given``, which is how the caller wrote the ``past`` ones."""
    dtype, dated = given.dtype, stamps.dtype.kind == "M"
    if isinstance(dtype, pd.ArrowDtype):
        found = _stamps_like(stamps, pd.Series(pa.array(given).to_pandas()), past, date_format)
        return None if found is None else found.astype(dtype)
    if dated and isinstance(dtype, pd.PeriodDtype):
        return stamps.dt.to_period(dtype.freq)
    if dated and dtype.kind == "M":
        if (zone := getattr(dtype, "tz", None)) is None:
            stamps = stamps.dt.tz_localize(None)
        elif stamps.dt.tz is None:
            stamps = pd.Series(localised(stamps.to_numpy(), zone))
        return stamps.astype(dtype)
    if dated and isinstance(first := given.iloc[0], datetime.date):
        stamps = stamps if getattr(first, "tzinfo", None) else stamps.dt.tz_localize(None)
        return stamps if isinstance(first, datetime.datetime) else stamps.dt.date
    if not dated and dtype.kind in "iuf":
        return stamps.astype(dtype)
    # Text, or numbers that stand for dates: take the spelling that gives most of the caller's own.
    texts = given.astype(str).str.removesuffix(".0")
    example = texts.iloc[-1].replace("24:00", "23:00")
    spellings = _of_dates(example, date_format) if dated else _of_numbers()
    # A column that stacks periods also has spellings too coarse to tell the steps apart.
    matches = {
        spell: (texts.isin(spelt := spell(past)).sum() * (spelt.nunique() >= 0.95 * past.nunique()))
        for spell in spellings
    }
    best = max(matches, key=matches.__getitem__)
    return best(stamps).astype(dtype) if matches[best] else None


def _of_dates(example: str, date_format: str | None) -> Iterator[Spelling]:
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(example, dayfirst) for dayfirst in (False, True)]
    for code in [date_format, *guesses, *_FORMATS]:
        if code and "%" in code:
            yield from (partial(_spelt, code, *edit) for edit in _EDITS)
            yield partial(_with_24, code)
    for mark in ("Q", "-Q", " Q"):
        yield lambda s, mark=mark: s.dt.year.astype(str) + mark + s.dt.quarter.astype(str)  # type: ignore[misc]


def _spelt(code: str, pattern: str, replacement: Any, stamps: pd.Series) -> pd.Series:
    return stamps.dt.strftime(code).str.replace(pattern, replacement, regex=True)


def _with_24(code: str, stamps: pd.Series) -> pd.Series:
    """Midnight as 24:00 of the day before."""
    eve = (stamps - pd.Timedelta(days=1)).dt.strftime(code.replace("%H", "24"))
    return stamps.dt.strftime(code).mask(stamps == stamps.dt.normalize(), eve)


def _of_numbers() -> Iterator[Spelling]:
    yield lambda s: s.astype(str)
    yield lambda s: s.astype(str).str.zfill(2)
    yield lambda s: "Q" + s.astype(str)
    for names in (calendar.month_abbr, calendar.month_name):
        yield lambda s, names=names: s.map(dict(enumerate(names))).astype(str)  # type: ignore[misc]
