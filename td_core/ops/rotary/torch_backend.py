import torch
from torch import Tensor

from td_core.ops.common.rotation import rotate_pairs


def run(projected: Tensor, rates: Tensor, H: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = projected.unflatten(-1, (3, H, -1)).unbind(2)
    angle = torch.arange(q.shape[1], device=q.device)[:, None, None] * rates
    return rotate_pairs(q, angle), rotate_pairs(k, angle), v
