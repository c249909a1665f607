"""A parallel scan over tiles of lines and steps, whose states backward recomputes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.common.recurrence import linear_recurrence, recomputed

TILE_STEPS = 256
# States alive at once. A CPU wants them in cache; a GPU wants few, large launches.
TILE_STATES = {"cpu": 2**20}
TILE_STATES_ELSEWHERE = 2**26


def run(x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    return advance(x, delta, A, B, C, D, z, None)[0]


def advance(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    h: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output from the state ``h`` (M, E, N), and the state after the last step."""
    if torch.compiler.is_exporting():  # The number of lines is left open, so there is one tile.
        return _tile(x, delta, B, C, z, A, D, h)
    budget = TILE_STATES.get(x.device.type, TILE_STATES_ELSEWHERE)
    n_lines = max(1, budget // (min(x.shape[1], TILE_STEPS) * A.numel()))
    if torch.compiler.is_compiling():  # Every tile would be unrolled into the graph.
        n_lines = max(n_lines, x.shape[0])
    outputs, states = [], []
    for i, lines in enumerate(zip(*(t.split(n_lines) for t in (x, delta, B, C, z)), strict=True)):
        state = None if h is None else h[i * n_lines : (i + 1) * n_lines]
        ys = []
        for tile in zip(*(t.split(TILE_STEPS, 1) for t in lines), strict=True):
            y, state = recomputed(_tile, *tile, A, D, state)
            ys.append(y)
        assert state is not None
        outputs.append(torch.cat(ys, 1))
        states.append(state)
    return torch.cat(outputs), torch.cat(states)


def _tile(
    x: Tensor,
    delta: Tensor,
    B: Tensor,
    C: Tensor,
    z: Tensor,
    A: Tensor,
    D: Tensor,
    h: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dt = F.softplus(delta)
    decay = torch.exp(dt[..., None] * A)
    drive = (dt * x)[..., None] * B[:, :, None]
    if h is not None:
        drive[:, 0] += decay[:, 0] * h
    states = linear_recurrence(decay, drive)
    y = (states @ C[..., None])[..., 0]
    return (y + D * x) * F.silu(z), states[:, -1].clone()
