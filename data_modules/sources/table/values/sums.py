"""The rows of a matrix that are sums of other rows.

Three searches propose sums: all the other rows, a run of neighbouring rows, and any rows at all, by
least squares. A proposal counts only if it holds too closely, and too often, to be chance.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

Proposal = tuple[int, np.ndarray]  # a row, and the rows whose sum it may be

ENOUGH = 200  # sums, past which the search stops
_LEVELS = 4  # of subtotals within totals
_MOST_SOLVED = 400  # rows, for least squares
_MOST_PROPOSALS = 20_000
_HOLDS = 0.8  # in this share of the values: an agency suppresses some, and revises others


def find_sums(matrix: np.ndarray, n_added: int = 1) -> dict[int, np.ndarray]:
    """The rows that equal the sum of two or more others, each with those others.

    Args:
        matrix: ``(rows, values)``, NaN where unobserved.
        n_added: How many rounded numbers were added up to give each value, at most.
    """
    values = np.nan_to_num(matrix)
    rows = np.flatnonzero(values.any(1))
    found: dict[int, np.ndarray] = {}
    if len(rows) < 3:
        return found
    judge = _Judge(values, ~np.isnan(matrix), _last_digit(values) * n_added**0.5)
    for _ in range(_LEVELS):
        left, known = values[rows], len(found)
        proposals = chain(_all_others(left), _runs(left, judge), _solved(left))
        for total, parts in islice(proposals, _MOST_PROPOSALS):
            if rows[total] not in found and judge.accepts(rows[total], rows[parts]):
                found[int(rows[total])] = rows[parts]
                if len(found) > ENOUGH:
                    return found
        rows = rows[~np.isin(rows, list(found))]
        if len(found) == known or len(rows) < 3:
            break
    return found


@dataclass
class _Judge:
    """Decides whether a row is a sum, when all values were rounded to multiples of ``unit``."""

    values: np.ndarray
    observed: np.ndarray
    unit: float

    def slack(self, totals: np.ndarray, n_parts: np.ndarray | int) -> np.ndarray:
        """By how much a total may differ from its parts' sum through rounding alone."""
        size = np.abs(totals)
        return np.minimum(self.unit * np.sqrt(n_parts + 1), 0.02 * size) + 1e-6 * size

    def accepts(self, row: int, rows: np.ndarray) -> bool:
        """Whether ``row`` is the sum of ``rows``."""
        total, parts = self.values[row].astype(np.float64), self.values[rows]
        summed, sizes = parts.sum(0, np.float64), np.abs(parts)
        slack = self.slack(total, len(rows)) + 2e-7 * sizes.sum(0)
        judged = self.observed[row] & self.observed[rows].any(0) & ((total != 0) | (summed != 0))
        equal = judged & (np.abs(total - summed) <= slack)
        if not total[equal].any() or equal.sum() < _HOLDS * judged.sum():
            return False
        # A match is unlikely as far as the total moves, and as it is more than its largest part.
        total, rest = total[equal], (sizes.sum(0) - sizes.max(0))[equal]
        moves = np.abs(np.diff(total, prepend=0))
        # Values may come in coarser steps than their digits, as multiples of a price do.
        grain = max(self.unit, np.diff(np.unique(np.r_[0, total, parts[:8, equal].ravel()])).min())
        bits = np.log2(1 + np.minimum(moves, rest) / (grain + 2 * slack[equal])).sum()
        return bits - 4 * (judged & ~equal).sum() > 10 + 2 * np.log2(len(self.values))


def _last_digit(values: np.ndarray) -> float:
    """The power of ten to which the values seem rounded, or 0."""
    some = values[values != 0]
    some = some[:: 1 + len(some) // 2003].astype(np.float64)
    for unit in 10.0 ** np.arange(3, -7, -1):
        if (np.abs(some - np.round(some / unit) * unit) <= 2e-7 * np.abs(some)).all():
            return float(unit)
    return 0.0


def _all_others(values: np.ndarray) -> Iterator[Proposal]:
    """The row that is nearest to half of all rows."""
    total = int(np.abs(values - values.sum(0) / 2).sum(1).argmin())
    yield total, np.delete(np.arange(len(values)), total)


def _runs(values: np.ndarray, judge: _Judge) -> Iterator[Proposal]:
    """Rows that seem to be the sum of those just below them, or just above."""
    n = len(values)
    fullest = np.argsort(-np.count_nonzero(values, 0), kind="stable")
    # Two sums over values: one gives each run's length, and the other a first check.
    halves = [values[:, fullest[i : max(2, len(fullest) // 2) : 2]] for i in (0, 1)]
    probes = np.stack([half.sum(1, np.float64) for half in halves])
    for order in (np.arange(n), np.arange(n)[::-1]):
        own = probes[:, order]
        before = np.c_[np.zeros(2), own.cumsum(1)]
        ranked = np.argsort(before[0], kind="stable")
        ordered = before[0, ranked]
        wanted = before[0, 1:] + own[0]
        ends = ranked[np.searchsorted((ordered[1:] + ordered[:-1]) / 2, wanted)]
        lengths = np.maximum(0, ends - np.arange(1, n + 1))
        errors = np.abs(before[:, ends] - before[:, 1:] - own)
        close = (errors <= judge.slack(own, lengths * halves[0].shape[1])).all(0)
        for i in np.flatnonzero(close & (lengths > 1) & own.any(0)):
            yield order[i], np.sort(order[i + 1 : ends[i]])


def _solved(values: np.ndarray) -> Iterator[Proposal]:
    """Sums that show when each row is regressed on the smaller ones."""
    if len(values) > min(_MOST_SOLVED, values.shape[1]):
        return
    values = values.astype(np.float64)
    # Of equal rows only one stays, or they would share a weight of 1.
    norms, order = np.unique(np.sqrt(values**2 @ np.linspace(1, 2, values.shape[1])), True)
    scaled = values[order] / norms[:, None]
    lower = np.linalg.cholesky(scaled @ scaled.T + 1e-12 * np.eye(len(order)))
    # Row i of the inverse holds the weights that take the rows before it out of row i.
    weights = np.linalg.inv(lower) / norms
    weights = np.round(weights / np.diag(weights)[:, None])
    for row in weights[(np.abs(weights).max(1) == 1) & (np.count_nonzero(weights, 1) > 2)]:
        # With negative values, the total need not be the largest of the rows.
        alone, parts = sorted((order[row > 0], order[row < 0]), key=len)
        if len(alone) == 1:
            yield alone[0], np.sort(parts)
