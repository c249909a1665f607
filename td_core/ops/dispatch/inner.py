"""Ops for all of a mixer's work between its input and its output projection."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from td_core.ops.dispatch.backends import PORTABLE, Suits, use_backend
from td_core.ops.dispatch.op import Draw, Op, inputs_and_options
from td_core.ops.dispatch.tracing import is_watched
from td_core.ops.dispatch.trial import Shapes, Trial

# A CPU kernel takes whole lines through all its stages, so a line must fit in the cache.
LONGEST_CPU_LINE = 256
# With fewer steps in all, it does not matter that threads are left without a line.
FEW_STEPS = 128


def _suits(backend: str, shapes: Shapes) -> bool:
    M, L, _ = shapes[0]
    idle_threads = 0 < M < torch.get_num_threads() and M * L > FEW_STEPS
    return backend != "numba" or not (L > LONGEST_CPU_LINE or idle_threads)


class Inner(Op):
    """The first input is the whole input projection, ``(M, L, ·)``, perhaps with unused columns.

    A fused backend reads its slices in place, and writes their gradients into one tensor. The
    reference is written on smaller ops, which a mixer calls itself where no kernel serves. The
    arguments are ``Op``'s.
    """

    roundings = 4

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensor],
        example: Callable[[Draw], Sequence[Any]],
        suits: Suits = _suits,
        **options: Any,
    ) -> None:
        super().__init__(name, reference, reference, example, suits=suits, **options)

    def run(self, backend: str, *arguments: Any) -> Tensor:
        if backend not in PORTABLE:
            return super().run(backend, *arguments)
        with use_backend(backend):
            return super().run(backend, *arguments)

    def probe(self, backend: str, device: torch.device, trial: Trial | None = None) -> list[Tensor]:
        found = super().probe(backend, device, trial)
        if trial is None or trial.dtypes[0].itemsize > 2 or len(found) == 1:
            return found
        # A head's parameters have a gradient of one value each, in which the steps' terms may
        # cancel down to their 16-bit rounding. So the parameters' gradients share one scale.
        return [*found[:2], torch.cat([grad.flatten() for grad in found[2:]])]

    def run_between(self, layers: Sequence[Tensor], x: Tensor, *arguments: Any) -> Tensor:
        """The numba backend with both projections, which then never leave the cache.

        ``layers`` is the input projection's weight, the output projection's, and any bias of that.
        Only ``x`` is kept for backward. All tensors must be plain float32.
        """
        inputs, options = inputs_and_options(arguments)
        return _Between.apply(self, len(layers), options, *layers, x, *inputs)


class _Between(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Inner, n_layers: int, options: list[int], *tensors: Tensor) -> Tensor:
        ctx.inner, ctx.n_layers, ctx.options = op, n_layers, options
        ctx.save_for_backward(*tensors)
        inputs = [x.contiguous() for x in tensors[n_layers:]]
        return op.module("numba").forward(*inputs, *options, layers=tensors[:n_layers])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op, n, saved = ctx.inner, ctx.n_layers, ctx.saved_tensors
        if torch.is_grad_enabled() or is_watched([grad]):
            return None, None, None, *_by_registered_ops(ctx, saved, grad)
        inputs = [x.contiguous() for x in (grad, *saved[n:])]
        grads = op.module("numba").backward(*inputs, *ctx.options, layers=saved[:n])
        return None, None, None, *grads[-n:], *grads[:-n], *[None] * op.n_constants


def _by_registered_ops(ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
    """The same gradients, for a backward pass that is being recorded or batched."""
    needed, n, graph = ctx.needs_input_grad[3:], ctx.n_layers, torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        tensors = [x.view_as(x) for x in saved]
        projected = torch.nn.functional.linear(tensors[n], tensors[0])
        y = ctx.inner.run("numba", projected, *tensors[n + 1 :], *ctx.options)
        y = torch.nn.functional.linear(y, *tensors[1:n])
    leaves = [x for x, wanted in zip(tensors, needed, strict=True) if wanted]
    grads = iter(torch.autograd.grad(y, leaves, grad, create_graph=graph))
    return [next(grads) if wanted else None for wanted in needed]
