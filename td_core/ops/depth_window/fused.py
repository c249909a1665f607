"""The pass through a stack in which each write is one op, on ``numba_backend``'s two kernels.

A write keeps ``x``, ``u``, the networks' first layer and ``P k``. Backward works out the rest
again, and unwinds ``M`` and ``P`` from the last write's. They and their gradients reach each write
as the "gradients" of a *relay*, two placeholders that it made for the next write. Nothing that
forward keeps is mutated, so a graph may be run twice, dropped or compiled.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from td_core.ops.depth_window.library import (
    NOT_FROM_THE_END,
    absent,
    first_order_only,
    no_forward_mode,
    placeholders,
)
from td_core.ops.depth_window.reference import Weights
from td_core.ops.dispatch.backends import OPS
from td_core.ops.dispatch.tracing import is_watched

TILE = 16


class Sizes(NamedTuple):
    """A write's sizes, and the shapes that follow. ``triangle`` is 0 under the delta rule."""

    cells: int
    width: int
    groups: int
    key_dim: int
    hidden: int
    triangle: int

    @property
    def tiles(self) -> int:
        return (self.cells + TILE - 1) // TILE

    @property
    def channels(self) -> int:
        """Those of a group, padded to a multiple of 4."""
        return (self.width // self.groups + 3) // 4 * 4

    @property
    def stream(self) -> tuple[int, int]:
        return self.cells, self.width

    @property
    def state(self) -> tuple[int]:
        """``M`` and then ``P``, by tile and group; and at the end the *seal*, a one.

        At a compiled graph's edge, a relay that never arrived is zeros instead of None.
        """
        return (
            self.tiles * self.groups * (self.channels * self.key_dim + self.triangle) * TILE + 1,
        )

    @property
    def kept(self) -> tuple[int, int, int]:
        """By tile: the first layer and its scale, then each group's ``u``, then its ``P k``."""
        per_group = self.channels + (self.key_dim if self.triangle else 0)
        return self.tiles, 2 * self.hidden + 1 + self.groups * per_group, TILE

    @property
    def weights(self) -> int:
        """The length of a row of ``packed``."""
        outputs = self.groups * (self.key_dim + 1)
        return 2 * (self.hidden * (self.width + 1) + outputs * (self.hidden + 1) + self.groups)


def packed(w: Weights) -> Tensor:
    """A row per write: ``w1`` with the norms' gains in it, the second layer, the biases, γ, λ."""
    w2, b2 = torch.cat([w.w2, w.wg[:, :, :, None]], 3), torch.cat([w.b2, w.bg[..., None]], 3)
    parts = (w.w1 * w.norm[:, :, None], w2, w.b1, b2, w.gamma, w.lam)
    return torch.cat([part.flatten(1) for part in parts], 1)


class Pass:
    """As ``reference.Pass``."""

    def __init__(self, x: Tensor, w: Weights, rule: str) -> None:
        no_forward_mode()
        self.shape, self.dtype = x.shape, x.dtype
        G, K, H = w.w2.shape[2:]
        self.numbers = [G, K, H, K * (K + 1) // 2 if rule == "rls" else 0]
        self.weights = packed(w).unbind()
        self.x = self.state = absent(w.w2)
        self.relay = [self.x, self.x]
        self.done = 0

    def write(self, delta: Tensor) -> Tensor:
        delta = delta.to(self.x.dtype).reshape(-1, self.shape[-1])
        weights, last = self.weights[self.done], self.done == len(self.weights) - 1
        inputs = (self.x, delta, weights, *self.relay, self.state, self.numbers, last)
        if is_watched([delta]):
            self.x, y, _, self.state, *self.relay = write(*inputs)
        else:
            if self.done == 0:
                self.state = _new_state(delta, _sizes(delta, self.numbers))
            self.x, y, *self.relay = _InPlace.apply(*inputs[:5], self.state, *inputs[6:])
        self.done += 1
        return y.view(self.shape).to(self.dtype)


def _kernels() -> ModuleType:
    return OPS["depth_window"].module("numba")


def _sizes(stream: Tensor, numbers: list[int]) -> Sizes:
    return Sizes(stream.shape[0], stream.shape[1], *numbers)


def _new_state(like: Tensor, sizes: Sizes) -> Tensor:
    state = like.new_empty(sizes.state)
    state[-1] = 1
    return state


def _forward(
    x: Tensor, delta: Tensor, weights: Tensor, before: Tensor, after: Tensor, sizes: Sizes
) -> tuple[Tensor, Tensor, Tensor]:
    earlier = (None, None) if x.ndim == 1 else (x.contiguous(), before)
    return _kernels().write(
        sizes, earlier[0], delta.contiguous(), weights.contiguous(), earlier[1], after
    )


@torch.library.custom_op("td::depth_write", mutates_args=())
def write(
    x: Tensor, delta: Tensor, weights: Tensor, relay: Tensor, grad_relay: Tensor,
    state: Tensor, numbers: list[int], last: bool,
) -> list[Tensor]:  # fmt: skip
    """``[x, y, kept, state, *relay]``. At the first write, what earlier ones give is ``absent``."""
    sizes = _sizes(delta, numbers)
    after = _new_state(delta, sizes)
    outputs = _forward(x, delta, weights, state, after, sizes)
    return [*outputs, after, *placeholders(delta, [sizes.state] * 2)]


@write.register_fake
def _(
    x: Tensor, delta: Tensor, weights: Tensor, relay: Tensor, grad_relay: Tensor,
    state: Tensor, numbers: list[int], last: bool,
) -> list[Tensor]:  # fmt: skip
    sizes = _sizes(delta, numbers)
    shapes = (sizes.stream, sizes.stream, sizes.kept, sizes.state)
    return [*[delta.new_empty(shape) for shape in shapes], *placeholders(delta, [sizes.state] * 2)]


def _backward(
    saved: list[Tensor], after: list[Tensor], numbers: list[int], in_place: bool
) -> list[Tensor]:
    """The gradients of δ and the weights, then ``after`` as it was before the write.

    ``saved`` is ``[dy, x, weights, kept]``, and ``after`` is ``[dx, state, its gradient]``, or at
    the last write ``[state]``.
    """
    saved, after = ([t.contiguous() for t in tensors] for tensors in (saved, after))
    sizes, x = _sizes(saved[1], numbers), saved[1]
    given = (None, after[0], None) if len(after) == 1 else tuple(after)
    before = after
    if not in_place:
        if after[len(after) // 2][-1] != 1:
            raise RuntimeError(NOT_FROM_THE_END)
        before = [torch.empty_like(x), _new_state(x, sizes), _new_state(x, sizes)]
    return [*_kernels().write_backward(sizes, *saved, given, tuple(before)), *before]


@torch.library.custom_op("td::depth_write_grad", mutates_args=())
def write_grad(saved: list[Tensor], after: list[Tensor], numbers: list[int]) -> list[Tensor]:
    """``_backward``, into new tensors."""
    return _backward(saved, after, numbers, in_place=False)


@write_grad.register_fake
def _(saved: list[Tensor], after: list[Tensor], numbers: list[int]) -> list[Tensor]:
    sizes = _sizes(saved[1], numbers)
    shapes = (sizes.stream, (sizes.weights,), sizes.stream, sizes.state, sizes.state)
    return [saved[1].new_empty(shape) for shape in shapes]


def _save(ctx: Any, inputs: tuple[Any, ...], x: Tensor, kept: Tensor, state: Tensor) -> None:
    ctx.first, (ctx.numbers, ctx.last) = inputs[0].ndim == 1, inputs[-2:]
    ctx.save_for_backward(x, inputs[2], kept, state if ctx.last else None)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None, after: list[Any], owned: bool) -> tuple[Any, ...]:
    """``owned`` says that the next write's backward made ``after`` for this one alone."""
    first_order_only()
    x, weights, kept, state = ctx.saved_tensors
    after = [state] if ctx.last else after
    if any(t is None for t in after):
        raise RuntimeError(NOT_FROM_THE_END)
    # A sublayer may ignore or detach its input.
    saved = [torch.zeros_like(x) if dy is None else dy, x, weights, kept]
    if owned and not is_watched(saved[:1]):
        # The last state is forward's own, and a second backward needs it again.
        in_place = not ctx.last and bool(after[1][-1] == 1)
        d_delta, d_weights, *before = _backward(saved, after, ctx.numbers, in_place)
    else:
        d_delta, d_weights, *before = write_grad(saved, after, ctx.numbers)
    dx, *relay = [None] * 3 if ctx.first else before
    return dx, d_delta, d_weights, *relay, None, None, None


def _save_write(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, kept, state = output[:4]
    ctx.mark_non_differentiable(kept, state)
    _save(ctx, inputs, x, kept, state)


def _write_backward(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
    dx, dy, _, _, *relay = grads
    return _gradients(ctx, dy, [dx, *relay], owned=False)


write.register_autograd(_write_backward, setup_context=_save_write)


class _InPlace(torch.autograd.Function):
    """``write``, overwriting its state. A fresh one would cost more than the whole kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        x, delta, weights, _, _, state, numbers, _ = inputs
        sizes = _sizes(delta, numbers)
        x, y, kept = _forward(x, delta, weights, state, state, sizes)
        _save(ctx, inputs, x, kept, state)
        return x, y, *placeholders(delta, [sizes.state] * 2)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        dx, dy, *relay = grads
        return _gradients(ctx, dy, [dx, *relay], owned=True)
