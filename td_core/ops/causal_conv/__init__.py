"""Mamba's short depthwise convolution, with its activation."""

from td_core.ops.causal_conv import reference, torch_backend
from td_core.ops.dispatch.op import Op

causal_conv = Op(
    "causal_conv",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 20), draw(20, 4), draw(20)),
    fused=("numba", "triton"),
)
