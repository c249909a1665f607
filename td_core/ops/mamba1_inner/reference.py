from torch import Tensor

from td_core.ops.causal_conv import causal_conv
from td_core.ops.selective_scan import selective_scan


def run(
    projected: Tensor,
    taps: Tensor,
    bias: Tensor,
    x_weight: Tensor,
    dt_weight: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
) -> Tensor:
    """``projected`` holds x and then z, of E columns each. The output is (M, L, E).

    Shapes: ``taps`` (E, K); ``x_weight`` (R + 2N, E); ``dt_weight`` (E, R); ``A`` (E, N), negative.
    """
    (E, N), R = A.shape, dt_weight.shape[1]
    x, z = projected[..., : 2 * E].chunk(2, -1)
    x = causal_conv(x, taps, bias)
    low_rank, B, C = (x @ x_weight.T).split([R, N, N], -1)
    return selective_scan(x, low_rank @ dt_weight.T + dt_bias, A, B, C, D, z)
