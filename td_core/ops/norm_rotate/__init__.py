"""How Mamba-3 prepares B and C: a norm, a bias per head, and a rotation."""

from td_core.ops.dispatch.op import Op
from td_core.ops.norm_rotate import reference, torch_backend

norm_rotate = Op(
    "norm_rotate",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 2, 20), draw(20), draw(4, 20), 3 * draw(3, 7, 4, 5)),
    shape=lambda x, weight, bias, angle: (*x.shape[:2], *bias.shape),
    fused=("numba", "triton"),
)
