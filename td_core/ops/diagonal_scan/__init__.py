"""S5's time-invariant diagonal system, shared by all channels."""

from td_core.ops.diagonal_scan import reference, torch_backend
from td_core.ops.dispatch.op import Op

diagonal_scan = Op(
    "diagonal_scan",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 20), 0.7 * draw(8, 2).tanh(), draw(8, 2, 20), draw(20, 8, 2)),
)
