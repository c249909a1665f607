from torch import Tensor

from td_core.ops.linear import reference as linear
from td_core.ops.long_conv import reference as long_conv


def run(x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``x`` and the output are (M, L, E); ``taps`` (E, L); ``weight`` (2E, E); ``bias`` (2E,)."""
    return linear.run(long_conv.run(x, taps), weight, bias, gelu=True, glu=True)
