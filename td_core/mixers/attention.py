"""Self-attention with rotary positions, and cross-attention."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.checks import head_count
from td_core.mixers.projection import backend_after, dense, is_plain, project, through
from td_core.mixers.streaming import State
from td_core.ops.attention import attention
from td_core.ops.attention_inner import attention_inner
from td_core.ops.common.rotation import rotate_pairs
from td_core.ops.dispatch.backends import PORTABLE
from td_core.ops.dispatch.stand_in import is_kept_on_torch
from td_core.ops.rotary import rotary
from td_core.registry import register

ROTARY_BASE = 10_000.0


@dataclass(eq=False, repr=False)
class _MultiHead(nn.Module):
    d_model: int
    n_heads: int | None = None

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.n_heads = self.heads = head_count(self.d_model, self.n_heads)
        self.qkv = nn.Linear(self.d_model, 3 * self.d_model, bias=False)
        self.out_proj = nn.Linear(self.d_model, self.d_model)

    def _project(self, x: Tensor, context: Tensor) -> list[Tensor]:
        """Queries from ``x``, keys and values from ``context``, each (M, length, heads, P)."""
        if context is x:
            qkv = project(x, self.qkv, [self.d_model] * 3)
        elif is_plain(self.qkv):
            qkv = list(map(F.linear, (x, context, context), self.qkv.weight.chunk(3)))
        else:
            qkv = [self.qkv(x).chunk(3, -1)[0], *self.qkv(context).chunk(3, -1)[1:]]
        return [t.unflatten(-1, (self.heads, -1)) for t in qkv]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        attend = partial(attention.attend, "torch") if is_kept_on_torch(self) else attention
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, causal)
        return dense(y.transpose(1, 2).flatten(2), self.out_proj)


@register("mixer", "attention")
class AttentionMixer(_MultiHead):
    """Multi-head self-attention with rotary positions.

    ``n_heads`` must divide ``d_model``; by default it is the most, up to 4, that leaves each head
    an even width.
    """

    takes_mask = True
    mask_optional = True
    takes_ring = True
    takes_autocast_dtype = True

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, causal: bool = False, ring: bool = False
    ) -> Tensor:
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)
        rates, H = self._rates(x, ring), self.heads
        kernels = not is_kept_on_torch(self)
        if kernels and x.is_cpu:
            keys = x.new_ones(1, x.shape[1], dtype=torch.bool) if mask is None else mask
            y = through(attention_inner, x, self.qkv, self.out_proj, rates, keys, H, int(causal))
            if y is not None:
                return y
        if (
            kernels
            and (backend := backend_after(rotary, x, 3 * self.d_model, rates, H)) not in PORTABLE
        ):
            q, k, v = rotary.run(backend, self.qkv(x), rates, H)
            return self._attend(q, k, v, mask, causal)
        positions = torch.arange(x.shape[1], device=x.device)
        return self._attend(*self._positioned(x, positions, rates), mask, causal)

    def prefill(
        self, x: Tensor, *, mask: Tensor | None = None, skip: bool = False
    ) -> tuple[Tensor, State]:
        """Causal ``forward``, and the keys and values from which ``step`` continues.

        With a ``mask``, the state also has which keys are present, and each line's next position.
        With ``skip``, a masked step takes up no position.
        """
        if mask is None:
            q, k, v = self._positioned(x, torch.arange(x.shape[1], device=x.device))
            return self._attend(q, k, v, None, True), (k, v)
        counted = (mask if skip else torch.ones_like(mask)).cumsum(1)
        q, k, v = self._positioned(torch.where(mask[..., None], x, 0), counted - 1)
        return self._attend(q, k, v, mask, True), (k, v, mask.clone(), counted[:, -1].clone())

    def step(
        self,
        x_t: Tensor,
        state: State | None = None,
        *,
        mask: Tensor | None = None,
        skip: bool = False,
    ) -> tuple[Tensor, State]:
        """One more position, ``(M, H)``, which attends to itself and the cache."""
        if state is None:
            y, state = self.prefill(
                x_t[:, None], mask=None if mask is None else mask[:, None], skip=skip
            )
            return y[:, 0], state
        keys, values, *gaps = state
        seen, position = gaps or (None, torch.full((1,), keys.shape[1], device=x_t.device))
        if mask is not None or seen is not None:
            every = x_t.new_ones(len(x_t), dtype=torch.bool)
            mask = every if mask is None else mask
            seen = every[:, None].expand(keys.shape[:2]) if seen is None else seen
            x_t, seen = torch.where(mask[:, None], x_t, 0), torch.cat([seen, mask[:, None]], 1)
            gaps = [seen, position + (mask if skip else every)]
        q, k, v = self._positioned(x_t[:, None], position[:, None])
        k, v = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        return self._attend(q, k, v, seen, False)[:, 0], (k, v, *gaps)

    def _positioned(
        self, x: Tensor, positions: Tensor, rates: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, at ``positions`` (A,) or (M, A)."""
        q, k, v = self._project(x, x)
        rates = self._rates(x, False) if rates is None else rates
        # Repeated per head, so that the product runs over whole contiguous rows.
        angle = (positions[..., None, None] * rates).expand(*positions.shape, self.heads, -1)
        return rotate_pairs(q, angle), rotate_pairs(k, angle), v

    def _rates(self, x: Tensor, ring: bool) -> Tensor:
        """How far each pair of a head's channels turns in one step."""
        dtype, pairs = torch.promote_types(x.dtype, torch.float32), self.d_model // self.heads // 2
        rates = ROTARY_BASE ** -(torch.arange(pairs, device=x.device, dtype=dtype) / max(pairs, 1))
        if not ring:
            return rates
        slowest = 2 * math.pi / x.shape[1]  # Each pair makes a whole number of turns in a lap.
        return (rates / slowest).round() * slowest


class CrossAttentionMixer(_MultiHead):
    """Multi-head attention from ``x`` to a ``context`` of the same width, with no positions."""

    causal = True  # No position of x sees another.
    reach = 0

    def forward(self, x: Tensor, *, context: Tensor, context_mask: Tensor | None = None) -> Tensor:
        """Shapes: ``x`` (M, A, H); ``context`` (M, S, H); ``context_mask`` (M, S)."""
        if context.ndim != 3 or context.shape[::2] != x.shape[::2]:
            raise ValueError(
                f"context must be ({x.shape[0]}, S, {x.shape[2]}), not {tuple(context.shape)}."
            )
        if context_mask is not None:
            if context_mask.shape != context.shape[:2]:
                raise ValueError(
                    f"context_mask must be {tuple(context.shape[:2])}, "
                    f"not {tuple(context_mask.shape)}."
                )
            context = torch.where(context_mask[..., None], context, 0)
        q, k, v = self._project(x, context)
        return self._attend(q, k, v, context_mask, False)
