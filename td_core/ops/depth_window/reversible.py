"""The pass through a stack that keeps one state, and writes it once per window."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from td_core.ops.depth_window.address import fuse, gain, networks
from td_core.ops.depth_window.library import REMEDY, absent
from td_core.ops.depth_window.reference import Sublayer, Weights
from td_core.ops.depth_window.window import boundary, open_relay, refold, step
from td_core.ops.precision import widen


def run(
    x: Tensor, sublayers: Sequence[Sublayer], w: Weights, rule: str, window: int, backend: str
) -> Tensor:
    """As ``reference.run``. The input's write joins the first window of ``window`` sublayers."""
    # torch.library ops would drop the tangents without a word.
    if forward_ad._current_level >= 0:
        raise RuntimeError(f"A reversible depth memory has no forward-mode derivative. {REMEDY}")
    shape, dtype, depth = x.shape, x.dtype, len(sublayers)
    G, K = w.b2.shape[2:]
    delta = x = widen(x).reshape(-1, shape[-1]).contiguous()
    grouped = (x.shape[0], G, shape[-1] // G)
    P = _identity(x, G, K) if rule == "rls" else absent(x)
    M = [absent(x)]
    relay: list[Tensor] = []
    per_write = zip(*[t.unbind() for t in (*fuse(w), w.gamma, w.lam)], strict=True)
    for i, (w1, b1, w2, b2, gamma, lam) in enumerate(per_write):
        raw = networks(x, w1, b1, w2, b2)[0].unflatten(1, (G, 2, K + 1))
        k, kappa, q, P = gain(raw, gamma, lam, P, backend)
        inputs = [x.view(grouped), delta.reshape(grouped), k, kappa, q]
        if i == 0 and torch.is_grad_enabled():
            relay = open_relay(inputs[0], kappa, min(window, depth) + 1, True, window >= depth)
        y, u, *relay = step(inputs, M, relay, i == depth, backend)
        y = y.view(shape).to(dtype)
        if i == depth:
            break
        M = [*M, u.detach(), kappa.detach()]
        if i and i % window == 0:
            if relay:
                relay = boundary(M[1:], relay, min(window, depth - i), i + window >= depth, backend)
            M = [refold(M, 1.0, backend)]
        delta = sublayers[i](y).to(x.dtype).reshape(x.shape)
        x = x + delta
    return y


def _identity(x: Tensor, G: int, K: int) -> Tensor:
    row, column = torch.triu_indices(K, K, device=x.device)
    return (row == column).to(x.dtype)[:, None, None].expand(-1, x.shape[0], G)
