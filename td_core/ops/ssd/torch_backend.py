"""One masked matrix product per chunk; states exist only between chunks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.common.recurrence import linear_recurrence

LONGEST_CHUNK = 96


def run(
    x: Tensor, a: Tensor, weight: Tensor, own: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> Tensor:
    if x.shape[1] <= LONGEST_CHUNK:
        return within_chunks(x, a, weight, own, B, C, D)
    return advance(x, a, weight, own, B, C, D, None)[0]


def within_chunks(
    x: Tensor, a: Tensor, weight: Tensor, own: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> Tensor:
    """``((C Bᵀ) ∘ decay) x`` for lines that are each one chunk, from a zero state."""
    M, L, H, _ = x.shape
    G = B.shape[2]
    steps = torch.arange(L, device=x.device)
    earlier, same = steps[:, None] > steps, steps[:, None] == steps  # [t, s]
    a, weight, own = (t.transpose(1, 2) for t in (a, weight, own))

    # Σ_{s<r≤t} a_r is summed afresh for each s: a difference of running sums would cancel.
    # It is 0 above the diagonal, so nothing overflows there.
    decay = torch.where(earlier, a[..., None], 0).cumsum(-2).exp()
    weights = torch.where(earlier, decay * weight[:, :, None], torch.where(same, own[..., None], 0))
    scores = C.transpose(1, 2) @ B.permute(0, 2, 3, 1)  # (M, G, L, L)
    mix = (scores[:, :, None] * weights.view(M, G, H // G, L, L)).view(M, H, L, L)
    mix = mix + torch.where(same, D[:, None, None], 0)
    return (mix @ x.transpose(1, 2)).transpose(1, 2)


def advance(
    x: Tensor,
    a: Tensor,
    weight: Tensor,
    own: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    h: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output from the state ``h`` (M, H, P, N), and the state after the last step."""
    M, L, H, P = x.shape
    G, N = B.shape[2:]
    if L == 1 and h is not None:
        return _step(x, a, weight, own, B, C, D, h)
    n = -(-L // LONGEST_CHUNK)
    size = -(-L // n)

    def chunked(t: Tensor) -> Tensor:
        if n * size > L:  # A zero step neither decays nor writes.
            t = F.pad(t, (0, 0) * (t.ndim - 2) + (0, n * size - L))
        return t.reshape(M * n, size, *t.shape[2:])

    x, a, weight, own, B, C = (chunked(t) for t in (x, a, weight, own, B, C))
    y = within_chunks(x, a, weight, own, B, C, D)

    # What each chunk leaves in the state, then the state before and after each chunk.
    from_start = a.cumsum(1).exp()
    to_end = F.pad(a[:, 1:], (0, 0, 0, 1)).flip(1).cumsum(1).flip(1).exp()
    written = (x * (weight * to_end)[..., None]).reshape(M * n, size, G, H // G * P)
    left = (written.permute(0, 2, 3, 1) @ B.transpose(1, 2)).view(M, n, H, P, N)
    first = left.new_zeros(M, H, P, N) if h is None else h
    kept = F.pad(from_start[:, -1].reshape(M, n, H), (0, 0, 1, 0))[..., None, None]
    states = linear_recurrence(kept, torch.cat([first[:, None], left], 1))

    before = states[:, :-1].reshape(M * n, G, H // G * P, N)
    read = (C.transpose(1, 2) @ before.mT).transpose(1, 2).reshape(M * n, size, H, P)
    y = y + read * from_start[..., None]
    return y.reshape(M, n * size, H, P)[:, :L], states[:, -1].clone()


def _step(
    x: Tensor, a: Tensor, weight: Tensor, own: Tensor, B: Tensor, C: Tensor, D: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    """``advance`` by one step, which needs no chunk."""
    B, C = (t[:, 0].repeat_interleave(len(D) // t.shape[2], 1) for t in (B, C))
    x, decay = x[:, 0], a[:, 0, :, None].exp()
    direct = own[:, 0] * (B * C).sum(-1) + D
    y = decay * (C[:, :, None] @ h.mT)[:, :, 0] + direct[..., None] * x
    written = (weight[:, 0, :, None] * x)[..., None]
    return y[:, None], (decay[..., None] * h).addcmul_(written, B[:, :, None])
