"""One program per chunk, which forms ``C Bᵀ`` once for all the heads that it serves.

A line of up to 64 steps is one chunk, in the smallest tile that holds it: forward and backward are
then one launch each, and no state is ever formed. Longer lines first get the states between chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from td_core.ops.dispatch import Shapes
from td_core.ops.ssd import triton_kernels as kernels
from td_core.ops.triton_common import BUSY_WARPS, block, cdiv, launch, partials

LONGEST_CHUNK = 64
# flash-linear-attention reports that earlier releases miscompile a kernel of this kind on Hopper.
OLDEST_TRITON = "3.7.1"


def declines(shapes: Shapes) -> str | None:
    if TorchVersion(triton.__version__) < OLDEST_TRITON:
        return f"it needs Triton {OLDEST_TRITON} or later, not {triton.__version__}"
    return None


def forward(*tensors: Tensor) -> Tensor:
    x = tensors[0]
    scan = _Scan(tensors)
    y = x.new_empty(x.shape)
    arguments = (scan.inputs, scan.states(None), y, scan.L, scan.shares)
    launch(kernels.forward, scan.programs, x, *arguments, **scan.sizes)
    return y


def backward(grad: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    grad, scan = grad.contiguous(), _Scan(tensors)
    x, a, weight, own, B, C, _ = scan.inputs
    per_step = [torch.empty_like(t) for t in (x, a, weight, own)]
    if scan.shares == 1:
        dB, dC = torch.empty_like(B), torch.empty_like(C)
    else:
        dB, dC = (partials(x, *B.shape[:3], scan.shares, B.shape[3]) for _ in range(2))
    dD = partials(x, len(x) * scan.chunks, x.shape[2])
    arguments = (scan.inputs, scan.states(None), scan.states(grad), grad, (*per_step, dB, dC, dD))
    launch(kernels.backward, scan.programs, x, *arguments, scan.L, scan.shares, **scan.sizes)
    if scan.shares > 1:
        dB, dC = dB.sum(3), dC.sum(3)
    return *per_step, dB, dC, dD.sum(0)


def _precision(x: Tensor) -> str:
    """TF32 holds 16-bit inputs exactly. Float32 ones take three products, unless torch may too."""
    exact = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if exact else "tf32"


class _Scan:
    """The inputs as the kernels read them, and how the work is cut."""

    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        self.inputs = tuple(t.contiguous() for t in tensors)
        (M, self.L, H, P), (G, N) = tensors[0].shape, tensors[4].shape[2:]
        T, self.BP, self.BN = block(self.L, 16, LONGEST_CHUNK), block(P, 16, 32), block(N, 16, 32)
        warps = min(T // 8, 4)  # With 8, half of them would repeat the others' products.
        self.chunks = cdiv(self.L, T)
        # Where chunks are few, several programs share the heads of a group.
        self.shares = max(1, min(H // G, BUSY_WARPS // (M * self.chunks * G * warps)))
        self.programs = M * self.chunks * G * self.shares
        values = (H, P, G, N, T, self.BP, self.BN, _precision(tensors[0]))
        dims = kernels.Dims(*map(tl.constexpr, values))
        self.sizes = {"DIMS": dims, "num_warps": warps, "num_stages": 1}

    def states(self, grad: Tensor | None) -> Tensor | None:
        """The states between chunks, (M, chunks - 1, H, P, N), or their gradients."""
        if self.chunks == 1:
            return None
        x = self.inputs[0]
        (M, _, H, P), N = x.shape, self.inputs[4].shape[3]
        out = partials(x, M, self.chunks - 1, H, P, N)
        programs = M * H * cdiv(P, self.BP) * cdiv(N, self.BN)
        launch(kernels.carry, programs, x, self.inputs, grad, out, self.L, **self.sizes)
        return out
