import torch
from torch import Tensor


def run(x: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """``h_t = A h_{t-1} + B x_t`` and ``y_t = 2 Re(C h_t)``, with a complex diagonal ``A``.

    Each dimension of size 2 is a real and an imaginary part. Shapes: ``x`` and ``y`` (M, L, E);
    ``A`` (N, 2); ``B`` (N, 2, E); ``C`` (E, N, 2).
    """
    A, B, C = (torch.complex(*t.unbind(dim)) for t, dim in ((A, 1), (B, 1), (C, 2)))
    h = A.new_zeros(x.shape[0], A.shape[0])
    ys = []
    for t in range(x.shape[1]):
        h = A * h + x[:, t].to(B.dtype) @ B.T
        ys.append(2 * (h @ C.T).real)
    return torch.stack(ys, 1)
