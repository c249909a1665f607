"""``mamba-ssm``'s gated RMS norm."""

from functools import partial

from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
from torch import Tensor

from td_core.ops.common.mamba_ssm_support import gradients
from td_core.ops.dispatch.trial import Shapes

# It holds a group in 64 KiB, which is this many float32 values.
WIDEST_GROUP = 16_384


def declines(shapes: Shapes) -> str | None:
    width = shapes[2][1]
    if width > WIDEST_GROUP:
        return f"it takes up to {WIDEST_GROUP} channels a group, not {width}"
    return None


def forward(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    rows, gates, gains = x.flatten(2), z.flatten(2), weight.flatten()
    y = rmsnorm_fn(rows, gains, None, gates, 1e-5, weight.shape[1], norm_before_gate=False)
    return y.reshape(x.shape)


backward = partial(gradients, forward)
