import torch.nn.functional as F
from torch import Tensor


def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Lines as one-row images with channels innermost, which is how they already lie."""
    channels, taps = weight.shape
    images = F.pad(x, (0, 0, taps - 1, 0)).transpose(1, 2)[:, :, None]
    y = F.conv2d(images, weight[:, None, None], bias, groups=channels)
    return F.silu(y[:, :, 0].transpose(1, 2))
