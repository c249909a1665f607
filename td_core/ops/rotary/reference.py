import torch
from torch import Tensor


def run(projected: Tensor, rates: Tensor, H: int) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, (M, L, H, P) each, from ``projected`` (M, L, 3 H P), which holds them in turn.

    At step t, channels ``(2i, 2i + 1)`` of q and k turn by ``t rates_i``; ``rates`` is (P // 2,).
    """
    q, k, v = projected.unflatten(-1, (3, H, -1)).unbind(2)
    steps = torch.arange(q.shape[1], device=q.device)[:, None]
    columns = list(torch.stack([q, k]).unbind(-1))
    for i, rate in enumerate(rates):
        even, odd, phi = columns[2 * i], columns[2 * i + 1], steps * rate
        columns[2 * i] = even * phi.cos() - odd * phi.sin()
        columns[2 * i + 1] = even * phi.sin() + odd * phi.cos()
    q, k = torch.stack(columns, -1)
    return q, k, v
