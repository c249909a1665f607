"""The gate that ends every S4-family block."""

from td_core.ops.dispatch.op import Op
from td_core.ops.glu import reference, torch_backend

glu = Op(
    "glu",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 40),),
    fused=("numba",),
    shape=lambda x: (*x.shape[:-1], x.shape[-1] // 2),
)
