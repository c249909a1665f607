"""Gives a table's gaps their meaning, by the rules in ``data_modules.gaps``, and says so."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd

from data_modules.gaps import UNOBSERVED, ZERO, ZERO_WHILE_ACTIVE, Gaps
from data_modules.gaps.covariates import Filler, is_flag, sharing
from data_modules.gaps.lifetimes import launches
from data_modules.gaps.missing_rows import Verdict, are_transactions, judge_values, with_gaps
from data_modules.gaps.rows import Rows, usual_times
from data_modules.sources.table.labels import series_name
from data_modules.sources.table.options import Options
from data_modules.sources.table.table import Series, Table
from data_modules.sources.table.time import partial_steps
from data_modules.timelines.holidays import holiday_names
from data_modules.timelines.timeline import Timeline
from data_modules.timelines.units import ticks_of

# The most that a known covariate may give away: the share of its values that show that their row
# exists, times the share of the steps that have none.
_TELLING = 0.02
_YEAR = 365.25 * 86_400  # seconds


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the table alone does not decide.

    Attributes:
        origin: Only the rows before this step are evidence, and only they have targets.
        stored: How the table that a model was trained on was read.
        infers: False for a model that was trained with every gap left as the options said.
    """

    origin: int | None = None
    stored: Gaps | None = None
    infers: bool = True


def settle(table: Table, options: Options, reading: Reading) -> Series:
    """The table as a series, with notes on what was decided and doubts on what could not be."""
    return _Settling(table, options, reading).series()


class _Settling:
    def __init__(self, table: Table, options: Options, reading: Reading) -> None:
        self.table, self.options, self.reading = table, options, reading
        self.timeline, self.n_targets = cast(Timeline, table.info.timeline), len(table.info.targets)
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.first, self.length = 0, reading.origin or table.length
        self.judges_sums = bool(table.sums and options.step and options.partial_steps != "keep")
        if self.judges_sums:
            self.first, self.length, notes = partial_steps.complete_steps(table, reading.origin)
            self.notes += notes
        n_valid = table.lattice.n_valid
        self.steps, self.cells = np.divmod(table.keys, n_valid)
        self.inside = (self.steps >= self.first) & (self.steps < self.length)
        self.has_target = table.has_target()
        self.observed = self.inside & self.has_target
        self.n_missing = (self.length - self.first) * n_valid - int(self.inside.sum())
        self.usual_times = usual_times(self.steps[self.observed], self.timeline)

    @cached_property
    def rows(self) -> Rows:
        """Those with a target."""
        index, usual = np.flatnonzero(self.observed), np.resize(self.usual_times, self.length)
        return Rows.of(index, self.cells[index], self.steps[index], usual)

    def series(self) -> Series:
        table, info, n_valid = self.table, self.table.info, self.table.lattice.n_valid
        missing_rows, incomplete = self._missing_rows(), None
        self.notes += self._gap_notes(missing_rows)
        if self.judges_sums:
            incomplete, notes = partial_steps.incomplete_sums(table, self.rows)
            self.notes += notes
        zero_from = np.zeros(n_valid, np.int64) if missing_rows == ZERO else None
        if missing_rows == ZERO_WHILE_ACTIVE:
            zero_from = launches(self.rows, n_valid, self.length)
            if incomplete is not None:
                zero_from = np.maximum(zero_from, incomplete[:, 0])
        flags: tuple[str, ...] = ()
        fillers = {}
        if self.reading.infers:
            flags = self._flags()
            fillers = self._fillers(flags, missing_rows != UNOBSERVED)
            self._doubt_zeros_at_zeros()
        info = replace(
            info,
            categories={
                name: (*words, "") if name in flags else words
                for name, words in info.categories.items()
            },
            known=(*info.known, *holiday_names(self.timeline, self.options.holidays)),
            missing_is_zero=missing_rows == ZERO,
            gaps=Gaps(missing_rows=missing_rows, flags=flags) if self.reading.infers else None,
            notes=(*info.notes, *self.notes, *table.total_notes),
            doubts=(*info.doubts * self.reading.infers, *self.doubts),
            leaks=() if self.reading.infers else self._leaks(missing_rows != UNOBSERVED),
        )
        return Series(
            table=table,
            info=info,
            first=self.first,
            length=self.length,
            zero_from=zero_from,
            incomplete=incomplete,
            fillers=fillers,
            holidays=self.options.holidays,
            # In a backtest, a row that is missing ahead is part of the answer.
            needs_rows=self.usual_times & (self.reading.origin is None),
        )

    def _missing_rows(self) -> str:
        stored = self.reading.stored
        if self.options.missing_rows:
            return self.options.missing_rows
        if stored and stored.missing_rows != UNOBSERVED:
            self.notes += ["A missing row counts as 0, as in training."] * bool(self.n_missing)
            return stored.missing_rows
        complete = not self.n_missing and self.observed.sum() == self.inside.sum()
        if complete or not self.reading.infers or self.options.duplicates == "mean":
            return UNOBSERVED
        rows = with_gaps(self.rows)
        verdict = self._verdict(rows)
        blank = self._blanks_among(rows) > rows.skipped.sum() / 2
        if verdict.zero and not blank:
            self.notes.append(
                f"A missing row counts as 0 once its series has begun, as {verdict.because}. If "
                "it means that nobody measured, set `missing_rows: unobserved`."
            )
            return ZERO_WHILE_ACTIVE
        if verdict.zero or (verdict.zero is None and not blank):
            self.doubts.append(self._doubt(rows, verdict, blank))
        return UNOBSERVED

    def _verdict(self, gappy: Rows) -> Verdict:
        targets, sums = self.table.values[:, : self.n_targets], self.table.sums
        rows = gappy if len(gappy) else self.rows
        if sums is not None and len(rows):
            n_summed, _, first_tick, _ = sums.parts[rows.index].T
            moved = sums.ticks[first_tick] != ticks_of(self.timeline.stamps(rows.steps))
            monthly = "month" in self.timeline.unit
            if (n_summed.mean() > 1.05 or moved.mean() > 0.5) and are_transactions(
                rows, n_summed, targets[rows.index], monthly
            ):
                return Verdict(True, "the rows are sums of transactions")
        per_year = self.timeline.dated and _YEAR / self.timeline.duration
        return judge_values(gappy, targets[gappy.index], per_year)

    def _blanks_among(self, rows: Rows) -> int:
        """How many rows with no target lie between those of a series."""
        first, last = np.zeros((2, self.table.lattice.n_valid), np.int64)
        first[rows.series[rows.starts]] = rows.steps[rows.starts]
        last[rows.series[rows.starts]] = rows.steps[rows.starts + rows.counts - 1]
        steps, cells = (x[self.inside & ~self.observed] for x in (self.steps, self.cells))
        return int(np.count_nonzero((steps > first[cells]) & (steps < last[cells])))

    def _doubt(self, rows: Rows, verdict: Verdict, blank: bool) -> str:
        after = int(np.argmax(rows.skipped > 0))
        before, then = (
            f"{self.table.values[rows.index[i], 0]:g} at {self.timeline.label(rows.steps[i])}"
            for i in (after - 1, after)
        )
        name = series_name(self.table.lattice, rows.series[after]).replace("()", "the series")
        kind = "an empty target" if blank else "no row"
        zero = "write 0 there" if blank else f"set `missing_rows: {ZERO_WHILE_ACTIVE}`"
        return (
            f"{self.table.facts['read from']} has {kind} at {rows.skipped.sum():,} steps inside "
            f"its series, and {verdict.because}. For one, {name} has {before}, and next {then}. "
            f"The forecast depends on what that means. If nothing happened, {zero}. If nobody "
            "measured, set `missing_rows: unobserved`."
        )

    def _gap_notes(self, missing_rows: str) -> list[str]:
        """On the steps and values that the rows leave out."""
        table, label, zero = self.table, self.timeline.label, missing_rows != UNOBSERVED
        length, n_valid = self.reading.origin or table.length, table.lattice.n_valid
        within = self.steps < length
        seen = pd.unique(self.steps[within if zero else within & self.has_target])
        notes = []
        if n_empty := length - len(seen):
            # The first three gaps lie among this many steps, however long the axis is.
            first = np.setdiff1d(np.arange(min(length, len(seen) + 3)), seen)[:3]
            fate = "without rows, and filled with zeros" if zero else "unobserved in every cell"
            notes.append(
                f"{n_empty:,} of {length:,} steps {'is' if n_empty == 1 else 'are'} {fate}: "
                f"{', '.join(map(label, first))}{' and more' * (n_empty > 3)}."
            )
        n_missing = length * n_valid - int(within.sum())
        if n_missing > n_empty * n_valid and not zero and not self.doubts:
            notes.append(
                f"{n_missing:,} of {length * n_valid:,} rows are missing, and count as unobserved. "
                f"If no row means that nothing happened, set `missing_rows: {ZERO_WHILE_ACTIVE}`."
            )
        if self.steps[-1] >= length:
            use = "give the covariates known ahead" if table.info.known else "have no target"
            notes.append(
                f"The targets end at {label(length - 1)}. The later rows, up to "
                f"{label(self.steps[-1])}, {use}."
            )
        return notes

    @cached_property
    def _is_zero(self) -> np.ndarray:
        """For each row, whether it says that nothing happened."""
        return (np.nan_to_num(self.table.values[:, : self.n_targets]) == 0).all(1)

    def _flags(self) -> tuple[str, ...]:
        info, flags = self.table.info, []
        if self.reading.stored:
            return tuple(name for name in self.reading.stored.flags if name in info.features)
        for name in (*info.past, *info.known):
            column = self.table.values[:, info.features.index(name)]
            if np.isnan(column[self.observed]).any():
                rows = self.rows.where(~self._is_zero[self.rows.index])
                if is_flag(rows, column[rows.index], name in info.categories, name in info.known):
                    flags.append(name)
                    self.notes.append(f"An empty {name!r} counts as no event.")
        return tuple(flags)

    def _fillers(self, flags: tuple[str, ...], zero: bool) -> dict[int, Filler]:
        info, fillers = self.table.info, {}
        n_valid = self.table.lattice.n_valid
        dense = len(self.steps) == (self.steps[-1] + 1) * n_valid
        for name in dict.fromkeys((*flags, *info.known)):
            feature = info.features.index(name)
            values = self.table.values[:, feature]
            blank, rest = np.isnan(values), np.nan
            if name in flags:
                rest = len(info.categories.get(name, ()))
                values = np.where(blank, np.float32(rest), values)
            elif (dense and not blank.any()) or blank.all():
                continue
            given = ~np.isnan(values)
            earlier = given & (self.steps < self.length)
            if name not in flags + tuple(info.categories) and (
                np.count_nonzero(values[earlier] == 0) > earlier.sum() / 2
            ):
                rest = 0
            coords = self.table.lattice.coords.numpy()
            groups = sharing(coords, self.cells[earlier], self.steps[earlier], values[earlier])
            tells = name in info.known and (zero or self._is_blank_at_zeros(~given))
            rows = self.cells[given], self.steps[given], values[given]
            fillers[feature] = filler = Filler.of(groups, *rows, rest, backwards=tells)
            if tells:
                self._doubt_if_telling(name, filler)
        return fillers

    def _leaks(self, zero: bool) -> tuple[str, ...]:
        """On the known covariates whose gaps, if they are not filled, mark the targets of 0."""
        info, skipped = self.table.info, self.rows.skipped.sum()
        lacks_rows = zero and skipped > _TELLING * (skipped + len(self.rows))
        return tuple(
            f"The known covariate {name!r} has no value where a target is 0, and this model was "
            "trained to read those gaps, which give the answer away. Its scores would flatter "
            "it. Fit it again, or give the covariate at every step."
            for name in info.known
            if lacks_rows
            or self._is_blank_at_zeros(np.isnan(self.table.values[:, info.features.index(name)]))
        )

    def _doubt_zeros_at_zeros(self) -> None:
        """Small counts are often 0 by chance, which nothing that is known ahead can foretell."""
        info, values = self.table.info, self.table.values
        for name in (name for name in info.known if name not in info.categories):
            column = values[:, info.features.index(name)]
            given = self.observed & ~np.isnan(column)
            if (at_zero := given & (column == 0)).sum() < 20:
                continue
            agree = (at_zero & self._is_zero).sum() / (at_zero | given & self._is_zero).sum()
            if agree > 0.95 and (values[given & ~at_zero, 0] == 1).mean() > 0.1:
                self.doubts.append(
                    f"The known covariate {name!r} is 0 just where the target is, as at "
                    f"{self.timeline.label(self.steps[at_zero.argmax()])}, so it would give the "
                    "answer away. Leave it empty there. Or, if it is not known ahead, move it from "
                    "`known_covariates` to `covariates`."
                )

    def _is_blank_at_zeros(self, blank: np.ndarray) -> bool:
        zeros, others = (blank[self.observed & at] for at in (self._is_zero, ~self._is_zero))
        return bool(len(zeros) and len(others) and zeros.mean() > 2 * others.mean() + 0.05)

    def _doubt_if_telling(self, name: str, filler: Filler) -> None:
        rows = filler.rows(np.resize(self.usual_times, self.length))
        surprises, missing = filler.surprises(rows), rows.skipped.sum()
        if not missing or surprises.mean() * missing / (missing + len(rows)) <= _TELLING:
            return
        at = int(np.argmax(rows.skipped > 0))
        cell = int(np.argmax(filler.groups == rows.series[at]))
        before, after = map(self.timeline.label, rows.steps[at - 1 : at + 1])
        self.doubts.append(
            f"The known covariate {name!r} has a value only where a target is not 0, so it would "
            f"give the answer away: {series_name(self.table.lattice, cell).replace('()', 'it')} "
            f"has none between {before} and {after}. It changes too often to be filled in. Add "
            "rows that give it for the other steps too, with targets of 0. Or, if it is not known "
            "ahead, move it from `known_covariates` to `covariates`."
        )
