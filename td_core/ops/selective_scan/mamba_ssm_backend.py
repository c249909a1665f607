"""``mamba-ssm``'s CUDA scan, which wants the steps innermost."""

from functools import partial, reduce

import torch
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

from td_core.ops.common.mamba_ssm_support import gradients
from td_core.ops.dispatch.trial import Shapes

MOST_STATES = 256


def declines(shapes: Shapes) -> str | None:
    states = shapes[2][1]
    return f"it takes up to {MOST_STATES} states, not {states}" if states > MOST_STATES else None


def forward(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor
) -> Tensor:
    lines = (x, delta, B, C, z)
    dtype = reduce(torch.promote_types, (t.dtype for t in lines))
    x, delta, B, C, z = (t.to(dtype).mT.contiguous() for t in lines)
    A, D = A.float().contiguous(), D.float()
    return selective_scan_fn(x, delta, A, B, C, D, z=z, delta_softplus=True).mT


backward = partial(gradients, forward)
