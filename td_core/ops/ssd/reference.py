import torch
from torch import Tensor


def run(
    x: Tensor, a: Tensor, weight: Tensor, own: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> Tensor:
    """``h_t = exp(a_t) h_{t-1} + weight_t x_t B_tᵀ``, read as ``y_t = h_t C_t + D x_t``.

    In its own step's read, an input counts with ``own_t`` in place of ``weight_t``. Mamba-2 passes
    Δ for both; Mamba-3's trapezoid makes them differ.

    Shapes: ``x`` and ``y`` (M, L, H, P); ``a`` (at most 0), ``weight`` and ``own`` (M, L, H);
    ``B`` and ``C`` (M, L, G, N), each group serving H / G neighbouring heads; ``D`` (H,).
    """
    M, L, H, P = x.shape
    B, C = (t.repeat_interleave(H // t.shape[2], 2) for t in (B, C))
    h = x.new_zeros(M, H, P, B.shape[-1])
    ys = []
    for t in range(L):
        past = a[:, t, :, None, None].exp() * h
        new = x[:, t, :, :, None] * B[:, t, :, None, :]
        ys.append(((past + own[:, t, :, None, None] * new) * C[:, t, :, None, :]).sum(-1))
        h = past + weight[:, t, :, None, None] * new
    return torch.stack(ys, 1) + D[:, None] * x
