from torch import Tensor


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False, glu: bool = False
) -> Tensor:
    """``x weightᵀ + bias``, for ``x`` (..., K), ``weight`` (N, K) and ``bias`` (N,).

    ``gelu`` first replaces ``x`` by ``x Φ(x)``. ``glu`` then gives ``a sigmoid(b)`` for the halves
    ``a, b`` of the result.
    """
    if gelu:
        x = x * (1 + (x / 2**0.5).erf()) / 2
    y = x @ weight.T if bias is None else x @ weight.T + bias
    if glu:
        a, b = y.chunk(2, -1)
        return a * b.sigmoid()
    return y
