"""``x + branch(norm(x))``, on the ``add_norm`` op where that pays, or else on torch's layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.compose.contract import takes_autocast_dtype
from td_core.compose.scan import LineScan, TimeScan
from td_core.ops.add_norm import Inputs, add_norm
from td_core.ops.common.precision import autocast_dtype
from td_core.ops.dispatch.tracing import is_bare

Sublayer = Callable[[Tensor], Tensor]


class Rates(NamedTuple):
    """The chances that a value of a sublayer's output is dropped, and that a whole sample's is.

    Ranks that share their samples draw for those alike, by way of ``agreed``.
    """

    dropout: float
    drop_path: float
    agreed: Sublayer | None = None

    def applied(self, y: Tensor, samples: int) -> Tensor:
        """``y``, whose rows lie sample by sample, with what is kept scaled up to the same mean."""
        if self.dropout:  # It draws in the order of memory, which must not depend on the path.
            y = F.dropout(y.contiguous(), self.dropout)
        if self.drop_path:
            kept = F.dropout(y.new_ones(samples, 1), self.drop_path)
            kept = self.agreed(kept) if self.agreed else kept
            y = (y.reshape(samples, -1) * kept).view(y.shape)
        return y


KEEP = Rates(0.0, 0.0)


class _Unadded(NamedTuple):
    """A sublayer's output, still in the order of its lines."""

    y: Tensor | None = None
    slots: Tensor | None = None


def chain(x: Tensor, parts: Sequence[tuple[nn.Module, Sublayer]], mask: Tensor | None) -> Tensor:
    """The stream after each of ``parts``, a norm and a branch, has added to it in turn."""
    if not all(add_norm.pays(x, norm) for norm, _ in parts):
        for norm, branch in parts:
            x = x + delta(norm, branch, mask, KEEP, x)
        return x
    present, last = _flat(mask), _Unadded()
    for norm, branch in parts:
        x, last = _step(x, last, norm, branch, present)
    inputs = Inputs(_rows(x), last.y, mask=present, y_slots=last.slots)
    return add_norm(inputs, x.dtype)[0].view(x.shape)


def delta(
    norm: nn.Module, branch: Sublayer, mask: Tensor | None, rates: Rates, x: Tensor
) -> Tensor:
    """What one sublayer adds to the stream ``x``."""
    if not add_norm.pays(x, norm):
        return only(mask, rates.applied(_checked(branch, only(mask, norm(x))), x.shape[0]))
    present = _flat(mask)
    _, last = _step(x, _Unadded(), norm, branch, present)
    assert last.y is not None
    y = last.y
    if last.slots is not None or present is not None:
        y = add_norm(Inputs(y=y, mask=present, y_slots=last.slots), y.dtype)[0]
    return rates.applied(y, x.shape[0]).reshape(x.shape)


def only(mask: Tensor | None, x: Tensor) -> Tensor:
    """``x``, with zeros where ``mask`` is false."""
    return x if mask is None else torch.where(mask[..., None], x, 0)


def _step(
    x: Tensor, last: _Unadded, norm: Any, branch: Sublayer, present: Tensor | None
) -> tuple[Tensor, _Unadded]:
    """The stream with ``last`` added, and the next sublayer's output."""
    module: Any = branch.func if isinstance(branch, partial) else branch
    if (
        isinstance(branch, partial)
        and "gaps" not in branch.keywords
        and (is_bare(module, LineScan) or is_bare(module, TimeScan))
    ):
        lines, mix = module.in_slots(x, **branch.keywords)
        slots, n_slots, module = lines.of_cells, sum(lines.sizes), module.mixer
    else:
        slots, n_slots = None, x.shape[:-1].numel()

        def mix(rows: Tensor) -> Tensor:
            return _rows(_checked(branch, rows.view(x.shape)))

    dtype = autocast_dtype(x) if takes_autocast_dtype(module) else x.dtype
    inputs = Inputs(_rows(x), last.y, norm.weight, norm.bias, present, last.slots, slots)
    total, normed = add_norm(inputs, dtype, n_slots, norm.eps)
    return total.view(x.shape), _Unadded(mix(normed), slots)


def _checked(branch: Sublayer, x: Tensor) -> Tensor:
    y = branch(x)
    if y.shape != x.shape:
        raise ValueError(f"A branch turned {tuple(x.shape)} into {tuple(y.shape)}.")
    return y


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _flat(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.flatten()
