from torch import Tensor

from td_core.ops.attention import attention
from td_core.ops.rotary import rotary


def run(projected: Tensor, rates: Tensor, mask: Tensor, H: int, causal: int) -> Tensor:
    """``attention`` on the queries, keys and values that ``rotary`` gives, as (M, L, H P).

    Shapes: ``projected`` (M, L, 3 H P); ``rates`` (P // 2,); ``mask`` (M or 1, L).
    """
    q, k, v = (t.transpose(1, 2) for t in rotary(projected, rates, H))
    return attention(q, k, v, mask.expand(len(q), -1), bool(causal)).transpose(1, 2).flatten(2)
