"""The five kernels of ``torch_backend``, one launch each. A unit is one group of one cell."""

from torch import Tensor

from td_core.ops.common.triton_support import block, cdiv, launch
from td_core.ops.depth_window import triton_gain, triton_state
from td_core.ops.depth_window.deferred import Deferred
from td_core.ops.dispatch.trial import Shapes

# A unit's K x K covariance stays in one program's registers.
LONGEST_KEY = 64
# A kernel is compiled for its number of terms. Those of a longer window are folded in first.
MOST_TERMS = 16


def declines(shapes: Shapes) -> str | None:
    K = shapes[1][3]
    return f"it takes a key_dim of up to {LONGEST_KEY}, not {K}" if K > LONGEST_KEY else None


def gain(
    raw: Tensor, gamma: Tensor, lam: Tensor, P: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    k, kappa, q = (raw.new_empty(*raw.shape[:2], raw.shape[3] - 1) for _ in range(3))
    after = None if P is None else P.new_empty(P.shape)
    _launch_gain(triton_gain.forward, raw, (raw, gamma, lam), P, (k, kappa, q), after)
    return k, kappa, q, after


def gain_backward(
    dk: Tensor,
    dkappa: Tensor,
    dq: Tensor,
    dP: Tensor | None,
    raw: Tensor,
    gamma: Tensor,
    lam: Tensor,
    P: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    draw, dgamma, dlam = (raw.new_empty(s) for s in (raw.shape, raw.shape[:2], raw.shape[:2]))
    before = None if P is None else P.new_empty(P.shape)
    arguments = ((raw, gamma, lam), P, (dk, dkappa, dq), dP, (draw, dgamma, dlam), before)
    _launch_gain(triton_gain.backward, raw, *arguments)
    return draw, dgamma.sum(0), dlam.sum(0), before


def step(
    x: Tensor, delta: Tensor, k: Tensor, kappa: Tensor, q: Tensor, M: Deferred
) -> tuple[Tensor, Tensor]:
    y, u = x.new_empty(x.shape), x.new_empty(x.shape)
    _launch_state(triton_state.step, x, k, (x, delta, k, kappa, q), *_shortened(M), (y, u))
    return y, u


def step_backward(
    dy: Tensor, u: Tensor, kappa: Tensor, q: Tensor, M: Deferred, dM: Deferred
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    du, dk, dkappa, dq = (t.new_empty(t.shape) for t in (u, q, q, q))
    arguments = ((dy, u, kappa, q), *_shortened(M), *_shortened(dM), (du, dk, dkappa, dq))
    _launch_state(triton_state.step_backward, u, q, *arguments)
    return du, dk, dkappa, dq


def fold(M: Deferred, sign: float) -> Tensor:
    column, row = M.columns[0], M.rows[0]
    total = row.new_empty(*row.shape, column.shape[-1])
    _launch_state(triton_state.fold, column, row, *_shortened(M, sign), float(sign), total)
    return total


def _shortened(M: Deferred, sign: float = 1.0) -> tuple[Tensor | None, tuple[Tensor, ...]]:
    """The base and ``(column, row, column, row, ...)``, with at most ``MOST_TERMS`` terms."""
    base, columns, rows = M
    while len(columns) > MOST_TERMS:
        base = fold(Deferred(base, columns[:MOST_TERMS], rows[:MOST_TERMS]), sign)
        columns, rows = columns[MOST_TERMS:], rows[MOST_TERMS:]
    return base, tuple(t for term in zip(columns, rows, strict=True) for t in term)


def _launch_gain(kernel: object, raw: Tensor, *arguments: object) -> None:
    N, G, K = *raw.shape[:2], raw.shape[3] - 1
    BK = block(K)
    BU = block(cdiv(1024, BK * BK), most=32)
    sizes = {"G": G, "K": K, "BK": BK, "BU": BU, "num_warps": cdiv(BK * BK, 1024)}
    launch(kernel, cdiv(N * G, BU), raw, *arguments, N * G, **sizes)


def _launch_state(kernel: object, column: Tensor, row: Tensor, *arguments: object) -> None:
    (N, G, D), K = column.shape, row.shape[2]
    BK = block(K)
    per_key = 4096 // max(BK, 8)
    BD = block(D, most=min(per_key, 128))
    sizes = {"D": D, "K": K, "BD": BD, "BK": BK, "BU": min(per_key // BD, 32), "num_warps": 4}
    launch(kernel, cdiv(N * G, sizes["BU"]), column, *arguments, N * G, **sizes)
