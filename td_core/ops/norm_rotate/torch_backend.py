import torch.nn.functional as F
from torch import Tensor

from td_core.ops.common.rotation import rotate_pairs


def run(x: Tensor, weight: Tensor, bias: Tensor, angle: Tensor) -> Tensor:
    G, N = x.shape[2:]
    x = F.rms_norm(x, (N,), weight, eps=1e-5)
    return rotate_pairs((x[:, :, :, None] + bias.reshape(G, -1, N)).flatten(2, 3), angle)
