import torch
from torch import Tensor


def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """``softmax(q kᵀ / √P) v`` over the keys that a query may see; zero if there are none.

    Shapes: ``q`` and the output (M, H, L, P); ``k`` and ``v`` (M, H, S, P); ``mask`` (M, S), true
    for keys that are present. ``causal`` needs L = S, and hides later keys.
    """
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril()
    if mask is not None:
        seen = seen & mask[:, None, None]
    scores = q @ k.mT / q.shape[-1] ** 0.5
    weights = torch.where(seen, scores, torch.finfo(scores.dtype).min).softmax(-1)
    return torch.where(seen, weights, 0) @ v
