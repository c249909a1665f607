"""What the three Mambas share. Their parameters are named and shaped as in ``mamba-ssm``."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.checks import positive
from td_core.ops.causal_conv import causal_conv
from td_core.ops.common.precision import widen

DEFAULT_HEADDIM = 64
CPU_BATCH = 2**19  # input values
NO_DECAY = {"weight_decay": 0.0}


def step_size_bias(n: int) -> Tensor:
    """The inverse softplus of ``n`` step sizes, log-uniform in [0.001, 0.1]."""
    dt = torch.empty(n).uniform_(math.log(1e-3), math.log(0.1)).exp()
    return dt.expm1().log()


def stretched(delta: Tensor, gaps: Tensor) -> Tensor:
    """What has ``gaps`` (M, A) times the softplus of ``delta`` (M, A, ·) as its own softplus."""
    dt = (F.softplus(widen(delta)) * gaps[..., None]).clamp(min=1e-20)
    return dt + (-(-dt).expm1()).log()


def head_size(inner: int, headdim: int | None, ngroups: int) -> int:
    """``headdim`` if it fits; by default the largest up to 64 that does."""
    positive(ngroups=ngroups)
    if inner % ngroups:
        raise ValueError(f"ngroups={ngroups} must divide expand * d_model = {inner}.")
    if headdim is None:
        return next(p for p in range(DEFAULT_HEADDIM, 0, -1) if inner // ngroups % p == 0)
    positive(headdim=headdim)
    if inner // ngroups % headdim:
        raise ValueError(
            f"headdim={headdim} must divide expand * d_model / ngroups = {inner // ngroups}."
        )
    return headdim


def in_batches(forward: Callable[[Tensor], Tensor], lines: Tensor) -> Tensor:
    """``forward(lines)``; on a CPU, a few lines at a time, so that temporaries stay in cache."""
    if torch.compiler.is_compiling() or not lines.is_cpu or lines.numel() < 2 * CPU_BATCH:
        return forward(lines)
    return torch.cat([forward(batch) for batch in lines.chunk(lines.numel() // CPU_BATCH)])


def convolve(parts: Sequence[Tensor], conv: nn.Conv1d) -> list[Tensor]:
    """``silu(conv(·))`` of lines ``(M, A, ·)`` whose channels, side by side, are the layer's."""
    assert conv.bias is not None
    sizes = [part.shape[-1] for part in parts]
    pieces = zip(parts, conv.weight[:, 0].split(sizes), conv.bias.split(sizes), strict=True)
    return [causal_conv(*piece) for piece in pieces]


def convolve_after(
    history: Tensor | None, parts: Sequence[Tensor], conv: nn.Conv1d
) -> tuple[list[Tensor], Tensor]:
    """``convolve`` after the earlier inputs in ``history``, and the history for the next call."""
    x = torch.cat(list(parts), -1)
    span = conv.kernel_size[0] - 1
    padded = F.pad(x, (0, 0, span, 0)) if history is None else torch.cat([history, x], 1)
    y = convolve([padded], conv)[0][:, span:]
    return list(y.split([p.shape[-1] for p in parts], -1)), padded[:, x.shape[1] :].clone()
