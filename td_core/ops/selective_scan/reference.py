import torch
import torch.nn.functional as F
from torch import Tensor


def run(x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    """``h_t = exp(A Δ_t) h_{t-1} + Δ_t x_t B_t`` and ``y_t = (h_t · C_t + D x_t) silu(z_t)``.

    ``Δ = softplus(delta)``. Shapes: ``x``, ``delta``, ``z`` and ``y`` (M, L, E); ``A`` (E, N),
    negative; ``B`` and ``C`` (M, L, N); ``D`` (E,).
    """
    dt = F.softplus(delta)
    h = x.new_zeros(x.shape[0], *A.shape)
    ys = []
    for t in range(x.shape[1]):
        h = torch.exp(A * dt[:, t, :, None]) * h + (dt * x)[:, t, :, None] * B[:, t, None]
        ys.append((h * C[:, t, None]).sum(-1))
    return (torch.stack(ys, 1) + D * x) * F.silu(z)
