"""Rows to a lattice."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from data_modules.sources.info import SourceInfo
from data_modules.sources.table.formats.files import with_targets
from data_modules.sources.table.gaps import Reading, settle
from data_modules.sources.table.labels import (
    read_axis,
    read_categories,
    series_name,
    unmatched_exclusions,
)
from data_modules.sources.table.options import MAX_VALUES, Options
from data_modules.sources.table.raw_columns import Part, brief, fold, refuse
from data_modules.sources.table.static import static_values
from data_modules.sources.table.table import Table
from data_modules.sources.table.time.partial_steps import sums_of
from data_modules.sources.table.time.stamps import read_time
from data_modules.sources.table.time.stray_rows import find_strays
from data_modules.sources.table.values.marks import drop_sentinels, unmarked
from data_modules.sources.table.values.numbers import is_text, read_numbers
from data_modules.sources.table.values.rounding import rounding_notes
from data_modules.sources.table.values.totals import find_totals
from data_modules.timelines.timeline import Timeline
from data_modules.timelines.units import ticks_of
from td_core.lattice import Lattice

WIDE_TARGET = "value"  # the one target's name, once the target columns have become an axis


def assemble(parts: Sequence[Part], options: Options) -> Table:
    """Give the parts' columns their meaning, and order their rows by step and cell."""
    named, options = options.targets, with_targets(options, parts[0])
    name = parts[0].name + f" (and {len(parts) - 1} more)" * (len(parts) > 1)
    facts = _facts(parts, options)
    label_notes = unmatched_exclusions(parts, options)
    excluded = " that `exclude` keeps" * any(part.excluded for part in parts)
    if not (parts := [part for part in parts if len(part)]):
        raise ValueError(f"{name} has no rows below its header{excluded}.")
    lattice, cells, as_met, blank_notes = _place(parts, options)
    times = read_time(parts, options, cells)
    timeline = times.timeline
    _check_size(name, int(times.steps.max()) + 1, lattice, timeline, options)
    features, categories, notes = _features(parts, options)
    notes += drop_sentinels(features, cells, times.steps, options)
    notes = [*[note for part in parts for note in part.notes][:3], *times.notes, *notes]
    notes += [*label_notes, *blank_notes]
    if not named and len(options.targets) > 1:
        listed = brief(", ".join(options.targets), 200)
        notes.append(f"With no `targets` given, every other column is one: {listed}.")
    static = {
        column: static_values(parts, column, features.pop(column), cells, lattice, categories)
        for column in options.static_covariates
    }
    categories = {name: words for name, words in categories.items() if name not in static}

    keys = times.steps * lattice.n_valid + cells
    observed = np.column_stack([~np.isnan(features[target]) for target in options.targets])
    has_target = np.asarray(observed.any(1))
    strays = find_strays(parts, times, cells, has_target, options)
    if strays.last:
        raise strays.last
    ticks = ticks_of(times.stamps)[times.codes] if options.duplicates == "sum" else None
    del times, cells
    order = _order(keys)
    ordered = keys[order]
    if n_repeats := np.count_nonzero(ordered[1:] == ordered[:-1]):
        if options.duplicates == "error":
            raise _duplicate_error(parts, keys, lattice, timeline)
        ordered, features = _merged(keys, features, categories, options, lattice.n_valid)
        order = np.arange(len(ordered))
        notes.append(f"{n_repeats:,} duplicate rows were merged ({options.duplicates}).")
    values: np.ndarray = np.empty((len(ordered), len(features)), np.float32)
    for i, column in enumerate(features.values()):
        values[:, i] = column[order]
    lookalikes, doubts = _lookalikes(lattice, ordered, options)
    notes += [*lookalikes, *rounding_notes(lattice, ordered, order, features)]

    unobserved = np.isnan(values[:, : len(options.targets)])
    empty = [t for t, none in zip(options.targets, unobserved.all(0), strict=True) if none]
    if empty and (not options.targets_axis or len(empty) == len(options.targets)):
        raise ValueError(
            f"{name}, column {empty[0]!r}: it has no value at all. Leave it out of `targets`."
        )
    table = Table(
        lattice=lattice,
        info=SourceInfo(
            targets=options.targets,
            past=options.covariates,
            known=options.known_covariates,
            categories=categories,
            static=static,
            timeline=timeline,
            categorical_axes=True,
            notes=tuple(notes),
            doubts=tuple(doubts),
        ),
        keys=ordered,
        values=values,
        length=int(ordered[~unobserved.all(1)][-1]) // lattice.n_valid + 1,
        facts=facts,
        as_met={axis: positions.tolist() for axis, positions in as_met.items()},
    )
    if options.targets_axis:
        table, packed = _widened(table, options.targets_axis)
    if ticks is not None:
        row, column = np.nonzero(observed if options.targets_axis else has_target[:, None])
        steps, cells = np.divmod(keys[row], lattice.n_valid)
        cells = packed[cells, column] if options.targets_axis else cells
        summed_in = np.searchsorted(table.keys, steps * table.lattice.n_valid + cells)
        table = replace(table, sums=sums_of(summed_in, ticks[row], len(table.keys)))
    series = settle(table, options, Reading())
    # An early stray does no harm unless the steps after it are filled with zeros.
    if strays.first and series.zero_from is not None:
        raise strays.first
    sums, total_notes = find_totals(series, options)
    return replace(table, info=replace(table.info, sums=sums), total_notes=total_notes)


def _order(keys: np.ndarray) -> np.ndarray:
    """``argsort(keys)``, in linear time for the usual table: no duplicates, and few gaps."""
    if keys.max() < 2 * len(keys):
        rows = np.full(keys.max() + 1, -1, np.int32)
        rows[keys] = np.arange(len(keys), dtype=np.int32)
        if len(order := rows[rows >= 0]) == len(keys):
            return order
    return np.argsort(keys)


def _place(
    parts: Sequence[Part], options: Options
) -> tuple[Lattice, np.ndarray, dict[str, np.ndarray], list[str]]:
    """The lattice of the cells that occur, each row's packed cell, each ``as_met``, and notes."""
    axes = {axis: read_axis(parts, axis, options) for axis in options.axes}
    labels = {name: axis.labels for name, axis in axes.items()}
    grid = Lattice([len(words) for words in labels.values()], options.axes, None, True, labels)
    flat = np.zeros(sum(map(len, parts)), np.int64)
    for axis in axes.values():
        flat *= len(axis.labels)
        flat += axis.positions
    cells, valid = pd.factorize(flat, sort=True)
    lattice = Lattice.from_dict(grid.to_dict() | {"cells": valid})
    notes = [note for axis in axes.values() for note in axis.notes]
    return lattice, cells, {name: axis.as_met for name, axis in axes.items()}, notes


def _check_size(
    name: str, n_steps: int, lattice: Lattice, timeline: Timeline, options: Options
) -> None:
    n_features = len(options.targets) + len(options.all_covariates) * (
        len(options.targets) if options.targets_axis else 1
    )
    if n_steps * lattice.n_valid * n_features > MAX_VALUES:
        raise ValueError(
            f"{name} spans {n_steps:,} steps ({timeline.step}, from {timeline.label(0)} to "
            f"{timeline.label(n_steps - 1)}) x {lattice.n_valid:,} valid cells x {n_features} "
            f"features, and the limit is {MAX_VALUES:,} values. Set a longer `step` with "
            "`duplicates: sum` or `mean`, or use fewer rows or axes."
        )


def _features(
    parts: Sequence[Part], options: Options
) -> tuple[dict[str, np.ndarray], dict[str, tuple[str, ...]], list[str]]:
    """Targets and covariates as numbers, the words of the text covariates, and notes."""
    names = options.targets + options.all_covariates
    parts = [unmarked(part, names, options) for part in parts]
    text = [c for c in options.all_covariates if c in options.order or is_text(parts, c)]
    read = [read_numbers(part, [c for c in names if c not in text], options) for part in parts]
    features, categories = {}, {}
    for column in names:
        if column in text:
            categories[column], features[column] = read_categories(parts, column, options)
        else:
            features[column] = np.concatenate([numbers.pop(column) for numbers, _ in read])
    notes = list(dict.fromkeys(note for _, notes in read for note in notes))
    return features, categories, notes


def _duplicate_error(
    parts: Sequence[Part], keys: np.ndarray, lattice: Lattice, timeline: Timeline
) -> ValueError:
    repeats = np.flatnonzero(pd.Series(keys).duplicated())
    repeated = pd.unique(keys[repeats])
    shown = []
    for key in repeated[:3]:
        step, cell = divmod(int(key), lattice.n_valid)
        shown.append(series_name(lattice, cell, timeline.label(step)))
    problem = (
        f"{len(repeats):,} duplicate row{'s' * (len(repeats) > 1)}, with the labels and time of "
        f"an earlier one: {', '.join(shown)}{' and more' * (len(repeated) > 3)}. Add the column "
        "that tells them apart to `axes`, or set `duplicates` to sum, mean or last."
    )
    if timeline.step.endswith(("hour", "minute", "minutes")) and not timeline.zone:
        problem += " If a clock change repeats local hours, set `time_zone`, such as Europe/Berlin."
    return refuse(parts, int(repeats[0]), None, problem)


def _merged(
    keys: np.ndarray,
    features: dict[str, np.ndarray],
    categories: dict[str, tuple[str, ...]],
    options: Options,
    n_valid: int,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """One row per key. Only targets are summed: the price of two sales is not twice as high."""
    groups = pd.DataFrame(features).groupby(keys)
    if options.duplicates == "last":
        merged = groups.last(skipna=False)
    else:
        merged = groups.agg({c: "last" if c in categories else "mean" for c in features})
        if options.duplicates == "sum":
            targets = groups[list(options.targets)]
            sums, sizes = targets.sum(min_count=1), groups.size().to_numpy()[:, None]
            blanks = sizes - targets.count()
            if options.step and options.partial_steps != "keep" and blanks.any(axis=None):
                # A series whose values are often empty means 0 by that. Others lack a part.
                balance = (10 * blanks - sizes).groupby(blanks.index % n_valid).cumsum()
                sums = sums.mask((10 * blanks > sizes) & (balance < 0))
            merged[list(options.targets)] = sums
    return merged.index.to_numpy(), {column: merged[column].to_numpy() for column in features}


def _widened(table: Table, axis: str) -> tuple[Table, np.ndarray]:
    """The table with its targets as a last axis, and the new cell of each old one and target.

    A series with no value is absent.
    """
    lattice, targets = table.lattice, table.info.targets
    steps, cells = np.divmod(table.keys, lattice.n_valid)
    exists = np.zeros((lattice.n_valid, len(targets)), bool)
    for i in range(len(targets)):
        exists[cells[~np.isnan(table.values[:, i])], i] = True
    old, column = np.nonzero(exists)
    wide = Lattice.from_coords(
        np.column_stack([lattice.coords.numpy()[old], column]),
        (*lattice.shape, len(targets)),
        (*lattice.names, axis),
        time=True,
        labels=lattice.labels | {axis: targets},
    )
    packed = exists.cumsum().reshape(exists.shape) - 1
    static = {name: tuple(each[i] for i in old) for name, each in table.info.static.items()}
    row, column = np.nonzero(exists[cells])
    return replace(
        table,
        lattice=wide,
        info=replace(table.info, targets=(WIDE_TARGET,), targets_axis=axis, static=static),
        keys=steps[row] * wide.n_valid + packed[cells[row], column],
        values=np.column_stack([table.values[row, column], table.values[row, len(targets) :]]),
    ), packed


def _lookalikes(
    lattice: Lattice, keys: np.ndarray, options: Options
) -> tuple[list[str], list[str]]:
    """Notes on labels that are spelt almost alike, and doubts on those that seem to be one."""
    notes, doubts = [], []
    for i, (axis, labels) in enumerate(lattice.labels.items()):
        words = [fold(unicodedata.normalize("NFKC", str(word))).rstrip(".\0") for word in labels]
        spellings = pd.factorize(np.array(words, object))[0]
        if (counts := np.bincount(spellings)).max() == 1:
            continue
        alike = [brief(str(labels[at])) for at in np.flatnonzero(spellings == counts.argmax())]
        notes.append(f"On {axis!r}, {' and '.join(alike[:3])} are kept as different labels.")
        coords = lattice.coords.numpy().copy()
        coords[:, i] = spellings[coords[:, i]]
        joined = np.unique(coords, axis=0, return_inverse=True)[1].ravel()
        steps, cells = np.divmod(keys, lattice.n_valid)
        take_turns = len(pd.unique(steps * lattice.n_valid + joined[cells])) == len(keys)
        if take_turns and joined.max() + 1 < lattice.n_valid and axis not in options.order:
            doubts.append(
                f"On {axis!r}, {' and '.join(alike[:3])} never have a row at the same step, so "
                "they seem to be one series. Spell them alike. If they do differ, list the axis's "
                "labels in `order`."
            )
    return notes, doubts


def _facts(parts: Sequence[Part], options: Options) -> dict[str, str]:
    used = set(map(fold, options.columns))
    ignored = [cell.strip() for cell in parts[0].header if cell.strip() and fold(cell) not in used]
    facts = {
        "read from": parts[0].name + f" and {len(parts) - 1} more files" * (len(parts) > 1),
        "layout": "; ".join(dict.fromkeys(part.layout for part in parts if part.layout)),
        "rows": f"{sum(map(len, parts)):,}",
        "columns not used": ", ".join(ignored),
    }
    return {name: fact for name, fact in facts.items() if fact}
