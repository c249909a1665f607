import torch
import torch.nn.functional as F
from torch import Tensor

# Torch's CUDA attention kernels put the lines on a grid dimension of this size.
MOST_LINES = 65_535


def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if q.shape[0] > MOST_LINES:
        parts = [slice(i, i + MOST_LINES) for i in range(0, q.shape[0], MOST_LINES)]
        return torch.cat(
            [run(q[p], k[p], v[p], None if mask is None else mask[p], causal) for p in parts]
        )
    if mask is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    seen = mask[:, None, None]
    if causal:
        seen = seen.expand(-1, -1, q.shape[2], -1).tril()
    # Kernels differ on a query with no key, so it sees them all and is then set to zero.
    some = seen.any(-1, keepdim=True)
    return torch.where(some, F.scaled_dot_product_attention(q, k, v, seen | ~some), 0)
