"""The scan of Mamba-2 and Mamba-3: one scalar decay per head, computed in chunks."""

from torch import Tensor

from td_core.ops.op import Draw, Op
from td_core.ops.ssd import reference, torch_backend


def _example(draw: Draw) -> tuple[Tensor, ...]:
    a, weight, own = -0.1 * draw(2, 70, 2).exp(), draw(2, 70, 2).sigmoid(), draw(2, 70, 2).sigmoid()
    return draw(2, 70, 2, 16), a, weight, own, draw(2, 70, 1, 16), draw(2, 70, 1, 16), draw(2)


ssd = Op("ssd", reference.run, torch_backend.run, _example, fused=("numba", "triton", "mamba_ssm"))
