"""``mamba-ssm``'s chunked scan, in which one step size sets both the decay and the input's weight.

So the step size carries the decay, the input is rescaled to get its own weight, and the diagonal is
corrected afterwards. The rescaling cancels in the gradient of ``a``, which takes float32.
"""

from functools import partial

import torch
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
from torch import Tensor

from td_core.ops.common.mamba_ssm_support import gradients

CHUNK = 64
# Its kernels put all lines' chunks on a grid dimension of this size.
MOST_CHUNKS = 65_535
# The input is divided by the step size. A decay this close to 1 is within one float32 step of it.
LEAST_STEP = 2.0**-24


def forward(*inputs: Tensor) -> Tensor:
    x, a, weight, own, B, C, D = (t.float() for t in inputs)
    L, H = a.shape[1:]
    dt = (-a).clamp(min=LEAST_STEP)
    lines = max(1, MOST_CHUNKS // -(-L // CHUNK))
    parts = (t.contiguous().split(lines) for t in (x * (weight / dt)[..., None], dt, B, C))
    rate = D.new_full((H,), -1.0)
    ys = [
        mamba_chunk_scan_combined(scaled, step, rate, keys, queries, CHUNK)
        for scaled, step, keys, queries in zip(*parts, strict=True)
    ]
    diagonal = (B * C).sum(-1).repeat_interleave(H // B.shape[2], 2)
    return torch.cat(ys) + (D + (own - weight) * diagonal)[..., None] * x


backward = partial(gradients, forward)
