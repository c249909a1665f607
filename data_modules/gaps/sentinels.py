"""Numbers such as -999, which stand for a missing value though no file says so."""

from collections.abc import Iterator, Sequence

import numpy as np

_NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999)
_LOW = -np.array([*_NINES, 32767, 32768, 2**31], np.float32)
_HUGE = np.array([1e20, 9.96921e36], np.float32)
# Those that are hardly ever real, and so can be told without seeing all the values.
BLATANT = np.concatenate([_LOW, _HUGE])
_BY_SIGN = {-1: np.append(_LOW, [-99, -99.9, -99.99]), 1: np.append(_HUGE, _NINES)}
# The most that another value may reach of a mark. A large price is likelier meant than a low one.
NEAREST = {-1: 0.5, 1: 0.1}


def sentinels_in(values: np.ndarray, real: Sequence[float]) -> Iterator[float]:
    """Those of a column that lie far beyond all its other values, less the ``real`` ones."""
    for sign, outermost in ((-1, np.fmin), (1, np.fmax)):
        marks = np.setdiff1d(_BY_SIGN[sign].astype(np.float32), np.array(real, np.float32))
        while np.isin(np.float32(mark := outermost.reduce(values, initial=np.nan)), marks):
            rest = values[values != mark]
            others = outermost.reduce(rest, initial=np.nan)
            if others / mark >= NEAREST[sign] or (np.isnan(others) and sign > 0):
                break
            values = rest
            yield mark
