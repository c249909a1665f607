from typing import Any

import torch
from torch import Tensor


def run(C: Tensor, log_dt: Tensor, log_A_real: Tensor, A_imag: Tensor, *rest: Any) -> Tensor:
    """``C Ā^l B̄`` for ``l < length``, where ``rest`` is ``(P, B, length)`` or just ``(length,)``.

    With P and B it is S4: ``diag(A) - P P*``, by the bilinear step. Without, it is S4D: ``diag(A)``
    and ones, by zero-order hold. Each complex value stands for a conjugate pair, and is stored as
    two reals. Shapes: ``C`` (K, E, N, 2); ``log_dt`` (E,); ``log_A_real`` and ``A_imag`` (E, N);
    ``P`` and ``B`` (E, N, 2); the output (K, E, length).
    """
    *low_rank, length = rest
    dt = log_dt.exp()[:, None, None]
    A = _with_conjugates(torch.stack([-log_A_real.exp(), A_imag], -1))[..., None]
    eye = torch.eye(A.shape[1], dtype=dt.dtype, device=dt.device)
    if low_rank:
        P, B = (_with_conjugates(pairs)[..., None] for pairs in low_rank)
        half = dt / 2 * (A * eye - P @ P.mH)
        step, h = torch.linalg.solve(eye - half, eye + half), torch.linalg.solve(eye - half, dt * B)
    else:
        step, h = (dt * A).exp() * eye, (dt * A).expm1() / A
    taps = []
    for _ in range(length):
        taps.append((_with_conjugates(C) * h[..., 0]).real.sum(-1))
        h = step @ h
    return torch.stack(taps, -1)


def _with_conjugates(pairs: Tensor) -> Tensor:
    real, imag = pairs.unbind(-1)
    return torch.cat([torch.complex(real, imag), torch.complex(real, -imag)], -1)
