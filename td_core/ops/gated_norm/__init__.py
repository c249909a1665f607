"""Mamba-2's gate and grouped RMS norm."""

from td_core.ops.dispatch.op import Op
from td_core.ops.gated_norm import reference, torch_backend

gated_norm = Op(
    "gated_norm",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 2, 20), draw(3, 7, 2, 20), draw(2, 20)),
    fused=("numba", "triton", "mamba_ssm"),
)
