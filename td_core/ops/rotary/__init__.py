"""Attention's queries, keys and values from their joint projection, with rotary positions."""

from td_core.ops.dispatch.op import Op
from td_core.ops.rotary import reference, torch_backend

rotary = Op(
    "rotary",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 3 * 14), draw(3), 2),
    fused=("triton",),
    shape=lambda projected, rates, H: (*projected.shape[:2], H, projected.shape[2] // (3 * H)),
    n_outputs=3,
    n_constants=1,
    is_linear=True,
)
