from torch import Tensor


def run(x: Tensor) -> Tensor:
    """``a sigmoid(b)`` for the halves ``a, b`` of the last axis: (..., 2E) to (..., E)."""
    a, b = x.chunk(2, -1)
    return a * b.sigmoid()
