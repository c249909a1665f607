"""Each program walks a line step by step, with a block of channels' states in its registers.

Many lines fill a GPU with no parallel scan, and so with none of its extra work. Where they are too
few, each line is cut into segments: a first launch finds what each segment adds to the state, and
each program of the second joins the summaries that precede its own segment.
"""

import torch
from torch import Tensor

from td_core.ops.common.triton_support import BUSY_WARPS, block, cdiv, launch, partials
from td_core.ops.dispatch.trial import Shapes
from td_core.ops.selective_scan import triton_kernels as kernels

# A channel's states stay in one program's registers.
MOST_STATES = 256
SHORTEST_SEGMENT = 64
MOST_SEGMENTS = 64
# Backward's scratch memory grows with a segment's length, so it cuts long lines even if many.
LONGEST_SAVED = 256


def declines(shapes: Shapes) -> str | None:
    states = shapes[2][1]
    return f"it takes up to {MOST_STATES} states, not {states}" if states > MOST_STATES else None


def forward(*tensors: Tensor, strides: tuple[int, int] = (0, 0)) -> Tensor:
    """``strides`` are that of ``z``, and that of ``B`` and ``C``."""
    x = tensors[0]
    scan = _Scan(tensors, x.shape[1], strides)
    y = x.new_empty(x.shape)
    arguments = (scan.inputs, scan.A, scan.summaries(None), y, scan.L, scan.span)
    launch(kernels.forward, scan.segments * scan.blocks, x, *arguments, **scan.sizes)
    return y


def backward(grad: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    dx, ddelta, dA, dBC, dD, dz = gradients(grad, *tensors)
    return dx, ddelta, dA, *(t.clone() for t in dBC.chunk(2, -1)), dD, dz


def gradients(
    grad: Tensor, *tensors: Tensor, strides: tuple[int, int] = (0, 0), dz: Tensor | None = None
) -> tuple[Tensor, ...]:
    """``backward``, with the gradients of B and C side by side in one float32 tensor."""
    scan = _Scan(tensors, LONGEST_SAVED, strides)
    x, delta, B, _, _, z = scan.inputs
    workers = min(scan.segments, cdiv(BUSY_WARPS, scan.blocks * scan.sizes["num_warps"]))
    dx, ddelta = torch.empty_like(x), torch.empty_like(delta)
    dz = torch.empty_like(z) if dz is None else dz
    dA, dD = partials(x, workers, *scan.A.shape), partials(x, workers, x.shape[2])
    dBC = partials(x, *B.shape[:2], scan.blocks, 2 * B.shape[2])
    runs = cdiv(scan.span, kernels.RUN.value)
    saved = partials(x, workers * scan.blocks, runs, scan.sizes["BN"], scan.sizes["BE"])
    launch(
        kernels.backward,
        workers * scan.blocks,
        x,
        *(scan.inputs, scan.A, scan.summaries(None), scan.summaries(grad), grad),
        *((dx, ddelta, dA, dBC, dD, dz), saved, scan.L, scan.span, scan.segments, workers),
        **scan.sizes,
    )
    return dx, ddelta, dA.sum(0).T, dBC.sum(2), dD.sum(0), dz


class _Scan:
    """The inputs as the kernels read them, and how the work is cut."""

    def __init__(self, tensors: tuple[Tensor, ...], longest: int, strides: tuple[int, int]) -> None:
        x, delta, A, B, C, D, z = tensors
        self.inputs, self.A = (x, delta, B, C, D, z), A.T.contiguous()
        (M, self.L, E), N = x.shape, A.shape[1]
        BN = block(N)
        BE = min(32, 4096 // BN)
        warps = cdiv(BN * BE, 512)  # 16 states a thread
        self.sizes = {"E": E, "N": N, "BE": BE, "BN": BN, "num_warps": warps}
        self.sizes |= {"Z_STRIDE": strides[0] or E, "BC_STRIDE": strides[1] or N}
        self.blocks = cdiv(E, BE)
        to_fill = min(BUSY_WARPS // (M * self.blocks * warps), self.L // SHORTEST_SEGMENT)
        cuts = min(max(to_fill, cdiv(self.L, longest)), MOST_SEGMENTS)
        self.span = cdiv(self.L, cuts)
        self.segments = M * cdiv(self.L, self.span)

    def summaries(self, grad: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """What each segment adds to the state, or to its gradient, and its summed step sizes."""
        if self.span == self.L:
            return None
        x = self.inputs[0]
        out = partials(x, self.segments, *self.A.shape), partials(x, self.segments, x.shape[2])
        arguments = (self.inputs, self.A, grad, out, self.L, self.span)
        launch(kernels.summarise, self.segments * self.blocks, x, *arguments, **self.sizes)
        return out
