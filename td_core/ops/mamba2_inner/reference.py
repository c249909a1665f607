import torch
from torch import Tensor

from td_core.ops.causal_conv import causal_conv
from td_core.ops.common.precision import widen
from td_core.ops.gated_norm import gated_norm
from td_core.ops.ssd import ssd


def run(
    projected: Tensor,
    taps: Tensor,
    bias: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    D: Tensor,
    gain: Tensor,
) -> Tensor:
    """``projected`` holds z (E), x (E), B (G N), C (G N) and δ (H). The output is (M, L, E).

    Shapes: ``taps`` (E + 2 G N, K); ``dt_bias``, ``A_log`` and ``D`` (H,); ``gain`` (G, E / G).
    """
    E, G, H = gain.numel(), len(gain), len(D)
    z, xBC, delta = projected[..., : E + len(taps) + H].split([E, len(taps), H], -1)
    x, B, C = causal_conv(xBC, taps, bias).tensor_split([E, (E + len(taps)) // 2], -1)
    dt = step_sizes(delta, dt_bias)
    B, C = (t.unflatten(-1, (G, -1)) for t in (B, C))
    y = ssd(x.unflatten(-1, (H, -1)), -A_log.exp() * dt, dt, dt, B, C, D)
    z = z.unflatten(-1, (G, -1))
    return gated_norm(y.reshape(z.shape), z, gain).flatten(2)


def step_sizes(delta: Tensor, bias: Tensor) -> Tensor:
    """``softplus(delta + bias)``, in at least float32."""
    # torch.compile mispredicts the strides of F.softplus's gradient when a transpose follows.
    x = widen(delta) + bias
    return torch.logaddexp(x, x.new_zeros(()))
