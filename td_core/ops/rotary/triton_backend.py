"""Tiles of rows, whose angles serve every head. Backward is the same kernel, turning back."""

import triton
import triton.language as tl
from torch import Tensor

from td_core.ops.common.triton_support import block, cdiv, launch, load, program, turned
from td_core.ops.dispatch.trial import Shapes

# A head's channels stay in one program's registers.
WIDEST_HEAD = 2048
TILE = 1024


def declines(shapes: Shapes) -> str | None:
    width = 2 * shapes[1][0]
    return f"it turns up to {WIDEST_HEAD} channels, not {width}" if width > WIDEST_HEAD else None


def forward(projected: Tensor, rates: Tensor, H: int) -> tuple[Tensor, ...]:
    M, L, width = projected.shape
    qkv = tuple(projected.new_empty(M, L, H, width // (3 * H)) for _ in range(3))
    _launch(projected, qkv, rates, back=False)
    return qkv


def backward(
    dq: Tensor, dk: Tensor, dv: Tensor, projected: Tensor, rates: Tensor, H: int
) -> tuple[Tensor]:
    grad = projected.new_empty(projected.shape)
    _launch(grad, (dq, dk, dv), rates, back=True)
    return (grad,)


def _launch(joint: Tensor, qkv: tuple[Tensor, ...], rates: Tensor, back: bool) -> None:
    M, L, H, P = qkv[0].shape
    BP = block(P, 2)
    sizes = {"H": H, "P": P, "BP": BP, "ROWS": cdiv(TILE, BP), "BACK": back}
    launch(_move, cdiv(M * L, sizes["ROWS"]), joint, joint, qkv, rates, M * L, L, **sizes)


@triton.jit(do_not_specialize=["n_rows", "L"])
def _move(
    joint: tl.tensor,
    qkv: tl.tuple,
    rates: tl.tensor,
    n_rows: tl.tensor,
    L: tl.tensor,
    H: tl.constexpr,
    P: tl.constexpr,
    BP: tl.constexpr,
    ROWS: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    p, pair = tl.arange(0, BP)[None, :], tl.arange(0, BP // 2)[None, :]
    rows = program() * ROWS + tl.arange(0, ROWS)[:, None]
    steps = ((program() * ROWS % L).to(tl.int32) + tl.arange(0, ROWS)[:, None]) % L
    angle = steps * load(rates + pair, pair < P // 2)
    cos, sin, live = tl.cos(angle), tl.sin(angle), (rows < n_rows) & (p < P)
    for head in range(H):
        for part in tl.static_range(3):
            apart = qkv[part] + (rows * H + head) * P + p
            together = joint + ((rows * 3 + part) * H + head) * P + p
            values = load(apart if BACK else together, live)
            if part < 2:
                values = turned(values, cos, -sin if BACK else sin)
            tl.store(together if BACK else apart, values, live)
