"""Where training, validation and test data begin and end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

SPLITS = ("train", "val", "test")


def check_shares(split: Sequence[Any], parts: int, forms: str) -> None:
    """Refuse a ``split`` that is not ``parts`` fractions or counts. ``forms`` words the choice."""
    numbers = not isinstance(split, str) and all(
        isinstance(share, int | float) and not isinstance(share, bool) and share >= 0
        for share in split
    )
    if not numbers or len(split) != parts or not (are_fractions(split) or _are_counts(split)):
        raise ValueError(f"split must be {forms}, not {split!r}.")


def are_fractions(split: Sequence[Any]) -> bool:
    """Whether the shares are fractions of the data, rather than counts."""
    return math.isclose(sum(split), 1, abs_tol=1e-6)


def _are_counts(split: Sequence[Any]) -> bool:
    return all(float(share).is_integer() for share in split) and sum(split) > 1


def ends_of(split: Sequence[Any], n: int) -> list[int]:
    """The row at which each share of ``n`` rows ends. Counts may run past ``n``."""
    if not are_fractions(split):
        return [int(end) for end in accumulate(split)]
    # Rounded first, because 365 * (0.7 + 0.1) falls a hair short of 292.
    ends = list(accumulate(split))
    return [math.floor(round(n * end / ends[-1], 6)) for end in ends]


def unused(split: Sequence[Any], n: int, unit: str) -> tuple[str, ...]:
    """A note if counts leave some of the ``n`` rows in no split, as percentages would."""
    if (left := n - ends_of(split, n)[-1]) <= 0:
        return ()
    return (
        f"split {list(split)} counts {unit}, and leaves {left:,} of the {n:,} out of training and "
        "scores. For shares, give fractions that sum to 1.",
    )


def check_counts(split: Sequence[Any], n: int, unit: str) -> None:
    """Refuse counts that ask for more than the ``n`` rows there are."""
    if ends_of(split, n)[-1] > n:
        raise ValueError(
            f"split {list(split)} asks for {int(sum(split)):,} {unit}, and the data has {n:,}. "
            "Lower the counts, or give fractions."
        )
