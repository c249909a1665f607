"""When rounding to float32 spoils a series. Tables and arrays are judged by the same rule."""

from typing import TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)

# Differences below this share of a value are float64's own noise, as in 0.1 + 0.2 and 0.3.
_NOISE = 1e-13
# A change is spoilt if rounding alters it by more than this share of itself.
_SPOILT = 0.1
# Near a turning point any smooth series has a few such changes.
_TOLERATED, _FEWEST = 0.25, 3


def judge_changes(values: Array, changes: Array, errors: Array) -> tuple[Array, Array]:
    """Which ``changes`` of ``values`` are real, and which of those the ``errors`` spoil."""
    real = abs(changes) > _NOISE * abs(values)
    return real, real & (abs(errors) > _SPOILT * abs(changes))


def too_many_spoilt(n_real: Array, n_spoilt: Array) -> Array:
    """Which series to warn of, given each one's counts from ``judge_changes``."""
    return (n_spoilt > _TOLERATED * n_real) & (n_spoilt >= _FEWEST)
