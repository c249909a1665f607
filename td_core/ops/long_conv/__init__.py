"""A depthwise convolution whose kernel is as long as the line."""

import torch

from td_core.ops.dispatch.op import Op
from td_core.ops.dispatch.trial import Options, Shapes, Trial, takes_tf32
from td_core.ops.long_conv import reference, torch_backend

# Past this length, a GPU's direct sums cost more than an FFT.
LONGEST_ON_GPU = 128


class LongConv(Op):
    """The kernel's length follows the lines', so trials have a kernel of their own."""

    def trials(
        self, shapes: Shapes, dtypes: tuple[torch.dtype, ...], options: Options
    ) -> list[Trial]:
        E = shapes[0][2]
        return [] if E == -1 else [Trial(((9, 19, E), (E, 37)), dtypes, (takes_tf32(),))]


long_conv = LongConv(
    "long_conv",
    reference.run,
    torch_backend.run,
    example=lambda draw: (draw(3, 7, 20), draw(20, 13)),
    fused=("numba", "triton"),
    suits=lambda backend, shapes: backend != "triton" or 0 <= shapes[0][1] <= LONGEST_ON_GPU,
)
