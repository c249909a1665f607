"""A parallel scan between two real matrix products; backward recomputes the states."""

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.common.recurrence import linear_recurrence, recomputed


def run(x: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    return recomputed(advance, x, A, B, C, None)[0]


def advance(x: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output from the state ``h`` (M, N, 2), and the state after the last step."""
    decay = torch.complex(*A.unbind(-1))
    drive = torch.complex(F.linear(x, B[:, 0]), F.linear(x, B[:, 1]))
    if h is not None:
        drive[:, 0] += decay * torch.complex(*h.unbind(-1))
    states = torch.view_as_real(linear_recurrence(decay.expand(1, x.shape[1], -1), drive))
    read = 2 * torch.stack([C[..., 0], -C[..., 1]], -1).flatten(1)
    return F.linear(states.flatten(2), read), states[:, -1].clone()
