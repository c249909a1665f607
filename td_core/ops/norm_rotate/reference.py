import torch
from torch import Tensor


def run(x: Tensor, weight: Tensor, bias: Tensor, angle: Tensor) -> Tensor:
    """``rmsnorm(x) weight + bias`` for each head, with pair ``(2i, 2i + 1)`` turned by ``angle_i``.

    Shapes: ``x`` (M, L, G, N), each group serving H / G neighbouring heads; ``weight`` (N,);
    ``bias`` (H, N); ``angle`` (M, L, H, S) with 2S ≤ N; the output (M, L, H, N).
    """
    x = x / torch.sqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight
    columns = list((x.repeat_interleave(bias.shape[0] // x.shape[2], 2) + bias).unbind(-1))
    for i, phi in enumerate(angle.unbind(-1)):
        even, odd = columns[2 * i], columns[2 * i + 1]
        columns[2 * i] = even * phi.cos() - odd * phi.sin()
        columns[2 * i + 1] = even * phi.sin() + odd * phi.cos()
    return torch.stack(columns, -1)
