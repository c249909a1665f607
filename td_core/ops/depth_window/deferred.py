"""A matrix per cell and group whose latest rank-one updates have not been applied."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Deferred(NamedTuple):
    """``base + Σ_m columns[m] rows[m]ᵀ``: a state, or a state's gradient.

    ``base`` is stored transposed, ``(N, G, K, D)``, so that its long side is contiguous; None
    stands for zero. Each column is ``(N, G, D)`` and each row ``(N, G, K)``.
    """

    base: Tensor | None
    columns: Sequence[Tensor]
    rows: Sequence[Tensor]

    def plus(self, column: Tensor, row: Tensor) -> "Deferred":
        """This matrix with one more term."""
        return Deferred(self.base, [*self.columns, column], [*self.rows, row])
