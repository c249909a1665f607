"""The long convolution around a ring."""

import torch
from torch import Tensor
from torch.nn import functional as F

from td_core.ops.long_conv import long_conv


def ring_conv(x: Tensor, kernel: Tensor) -> Tensor:
    """``long_conv`` for lines whose first position follows their last. The shapes are the same."""
    length = x.shape[1]
    if kernel.shape[1] > length:  # The lag -l is also the lag L - l.
        kernel = kernel[:, length - 1 :] + F.pad(kernel[:, : length - 1], (1, 0))
    return long_conv(x, torch.cat([kernel[:, 1:], kernel], 1))
