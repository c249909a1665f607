import torch.nn.functional as F
from torch import Tensor


def run(x: Tensor) -> Tensor:
    return F.glu(x)
