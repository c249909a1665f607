"""A depthwise convolution whose kernel is as long as the line."""

from td_core.ops.long_conv import reference, torch_backend
from td_core.ops.op import Op

long_conv = Op(
    "long_conv",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 20), draw(20, 13)),
    fused=("numba",),
)
