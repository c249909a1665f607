import torch.nn.functional as F
from torch import Tensor


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gelu: bool = False, glu: bool = False
) -> Tensor:
    y = F.linear(F.gelu(x) if gelu else x, weight, bias)
    return F.glu(y) if glu else y
