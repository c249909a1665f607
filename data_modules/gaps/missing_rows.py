"""Whether a missing row means that nothing happened, or that nobody measured.

Only series that have gaps are evidence. Where they cannot tell, and the two readings would give
forecasts far apart, the verdict is a doubt.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from data_modules.gaps.rows import Rows

_GAPPY = 0.02  # of a series' steps have no row
_FEWEST_MISSING = 10
_FEWEST_ONES, _ONES_PER_MISSING = 5, 0.05
_RARE = 0.05  # beside the number of ones
_OUTAGES = 0.01  # of the rows follow a gap, at most, where the gaps are a sensor's
_SCATTERED = 0.15  # of the rows follow a gap
_NOISY = 0.3  # the usual change from one row to the next, over their mean
_RATING_SCALES = (5, 7, 10)


class Verdict(NamedTuple):
    """Whether a missing row is a zero, or None if that cannot be told; and the evidence."""

    zero: bool | None
    because: str = ""


def with_gaps(rows: Rows) -> Rows:
    """The rows of the series that lack a notable share of theirs."""
    missing = rows.of_series(np.add, rows.skipped)
    return rows.where(missing >= _GAPPY * (missing + rows.counts.repeat(rows.counts)))


def are_transactions(rows: Rows, n_summed: np.ndarray, sums: np.ndarray, monthly: bool) -> bool:
    """Whether the rows sum events, as opposed to readings that come at fixed times.

    Args:
        n_summed: How many of the file's rows each row sums.
        sums: Their targets. A file of events has few that add up to nothing.
        monthly: Whether the steps differ in length.
    """
    if (np.nan_to_num(sums) == 0).all(1).mean() > 0.05:
        return False
    usual = pd.Series(n_summed).groupby(rows.series).transform("median").to_numpy()
    # The number of events varies by its square root, and that of readings hardly at all.
    slack = np.maximum(0.3 * np.sqrt(usual), 0.04 * monthly * usual)
    return bool(((usual >= 2) & (np.abs(n_summed - usual) <= slack)).mean() < 0.7)


def judge_values(rows: Rows, targets: np.ndarray) -> Verdict:
    """What the ``(rows, targets)`` values of series with gaps say of those gaps."""
    if rows.skipped.sum() < _FEWEST_MISSING:
        return Verdict(False)
    observed = ~np.isnan(targets)
    columns = [(rows.where(has), x[has]) for x, has in zip(targets.T, observed.T, strict=True)]
    verdicts = [_judge(*column) for column in columns if len(column[1])]
    if counts := next((verdict for verdict in verdicts if verdict.zero), None):
        # The revenue of no units is 0, and the temperature on such a day is not.
        if all((values > 0).mean() > 0.9 for _, values in columns):
            return counts
        if not all(verdict.zero for verdict in verdicts):
            return Verdict(None, "one target counts events and is never 0, and another does not")
        return counts
    return next((verdict for verdict in verdicts if verdict.zero is None), Verdict(False))


def _judge(rows: Rows, values: np.ndarray) -> Verdict:
    if (values < 0).mean() > 0.1:
        return Verdict(False)
    scattered, zeros = (rows.skipped > 0).mean() >= _SCATTERED, np.count_nonzero(values == 0)
    enough = max(_FEWEST_ONES, _ONES_PER_MISSING * rows.skipped.sum() / 10, 0.02 * len(values))
    if (values % 1 == 0).mean() > 0.9 and (ones := np.count_nonzero(values == 1)) >= enough:
        # Counts that are often 1 are often 0 too, so either zeros or gaps must be common.
        n_gaps = np.count_nonzero(rows.skipped)
        if zeros > _RARE * ones or n_gaps < max(_RARE * ones, _OUTAGES * len(values)):
            return Verdict(False)
        top = values.max()
        if top in _RATING_SCALES and (values == top).sum() > max(5, (values == top - 1).sum() / 2):
            return Verdict(None, f"its values may be counts, or ratings from 1 to {top:.0f}")
        return Verdict(
            True, f"the targets are small counts, and {'seldom' if zeros else 'never'} 0"
        )
    if not scattered or zeros > 0.01 * len(values):
        return Verdict(False)
    sizes = np.abs(values)
    changes = np.abs(np.diff(values)) / np.maximum((sizes[1:] + sizes[:-1]) / 2, 1e-30)
    # The mean, as the revenue of a slow seller is mostly that of one unit.
    if changes[~rows.is_first[1:]].mean() >= _NOISY or _are_multiples(rows, sizes):
        return Verdict(None, "its values are amounts that jump about, and never 0")
    return Verdict(False)


def _are_multiples(rows: Rows, sizes: np.ndarray) -> bool:
    """Whether the values are whole packs, or the takings at a fixed price."""
    packs = sizes / np.maximum(rows.of_series(np.minimum, sizes), 1e-30)
    return bool((np.abs(packs - packs.round()) < 1e-3).all() and packs.max() > 1)
