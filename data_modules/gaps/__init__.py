"""What it means that a series has no row at a step, or a row no value. It is decided here alone.

| Meaning | Decided in | The data then has |
|---|---|---|
| Nothing happened | ``missing_rows`` | Targets of 0 |
| Nobody measured | ``missing_rows``, ``sentinels`` | NaN |
| The series has not begun | ``lifetimes`` | NaN |
| The series has ended | ``lifetimes`` | No forecast, no score and no part in a total |
| No event, or no change of a covariate | ``covariates`` | 0, the empty word, or the last value |

Every decision can be made from the rows before any step, which is how backtests make it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

UNOBSERVED, ZERO, ZERO_WHILE_ACTIVE = MISSING_ROWS = ("unobserved", "zero", "zero_while_active")


@dataclass(frozen=True, kw_only=True)
class Gaps:
    """How a table's gaps were read. A checkpoint stores this, and has new data read alike.

    Args:
        missing_rows: One of ``MISSING_ROWS``.
        flags: The covariates in which a blank means that there was no event.
    """

    missing_rows: str
    flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, signature: Mapping[str, Any]) -> Self | None:
        """Those of the table that a data module's ``signature()`` describes, if it says."""
        if not (stored := signature.get("gaps")):
            return None
        return cls(missing_rows=stored["missing_rows"], flags=tuple(stored["flags"]))
