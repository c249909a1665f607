from torch import Tensor

from td_core.ops.linear import torch_backend as linear
from td_core.ops.long_conv import torch_backend as long_conv


def run(x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear.run(long_conv.run(x, taps), weight, bias, gelu=True, glu=True)
