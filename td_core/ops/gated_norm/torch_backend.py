import torch.nn.functional as F
from torch import Tensor


def run(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x * F.silu(z), x.shape[-1:], eps=1e-5) * weight
