"""The ops that touch the state: a step inside a window, and the fold that closes one.

In backward, each op needs things that only the op after it has: the rebuilt state, and the state's
gradient. They travel through autograd itself, as the "gradients" of a *relay*: a list of
placeholders, one number of storage each, that every op takes from the one before and makes anew for
the one after. Nothing that forward keeps is mutated, so a graph may be run twice, dropped or
compiled.

In backward a relay carries ``[seal, M, dM, column, row, column, row, ...]``: a one that proves that
the pass began at the last step; the state at the window's start; the stored part of the state's
gradient; and that gradient's two rank-one terms for each later step of the window.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from td_core import internals
from td_core.ops.common.precision import no_autocast
from td_core.ops.depth_window.deferred import Deferred
from td_core.ops.depth_window.library import (
    NOT_FROM_THE_END,
    absent,
    first_order_only,
    kernels,
    placeholders,
    present,
)

PER_STEP = 4


def open_relay(u: Tensor, kappa: Tensor, steps: int, first: bool, last: bool) -> list[Tensor]:
    """The relay into a window of ``steps`` steps, whose terms are shaped as ``u`` and ``kappa``."""
    state = (*kappa.shape, u.shape[-1])
    shapes = [(), (0,) if first else state, (0,) if last else state]
    return placeholders(u, shapes + [u.shape, kappa.shape] * 2 * steps)


def _deferred(matrix: Sequence[Tensor]) -> Deferred:
    """Ops take a deferred matrix as one list: ``[base, column, row, column, row, ...]``."""
    terms = [t.contiguous() for t in matrix[1:]]
    return Deferred(present(matrix[0]), terms[0::2], terms[1::2])


@torch.library.custom_op("td::depth_step", mutates_args=())
def step(
    inputs: list[Tensor], M: list[Tensor], relay: list[Tensor], last: bool, backend: str
) -> list[Tensor]:
    """``[y, u, *relay]`` from ``inputs``, ``[x, δ, k, κ, q]``. The relay is empty under no_grad.

    ``M`` is plain data here: what it owes to earlier steps, they work out from the relay.
    """
    x = inputs[0]
    with no_autocast(x):
        y, u = kernels(backend, x).step(*[t.contiguous() for t in inputs], _deferred(M))
    return [y, u, *placeholders(x, [t.shape for t in relay[:-PER_STEP]])]


@step.register_fake
def _(
    inputs: list[Tensor], M: list[Tensor], relay: list[Tensor], last: bool, backend: str
) -> list[Tensor]:
    x = inputs[0]
    onward = placeholders(x, [t.shape for t in relay[:-PER_STEP]])
    return [x.new_empty(x.shape), x.new_empty(x.shape), *onward]


@torch.library.custom_op("td::depth_step_grad", mutates_args=())
def step_grad(
    inputs: list[Tensor], M: list[Tensor], dM: list[Tensor], seal: Tensor, backend: str
) -> list[Tensor]:
    """The backend's ``step_backward``, where ``inputs`` is ``[dy, u, κ, q]``."""
    # At a compiled graph's edge, a relay that never arrived is zeros instead of None.
    internals.assert_on_device(seal, NOT_FROM_THE_END)
    tensors = [t.contiguous() for t in inputs]
    with no_autocast(seal):
        run = kernels(backend, inputs[0]).step_backward
        return list(run(*tensors, _deferred(M), _deferred(dM)))


@step_grad.register_fake
def _(
    inputs: list[Tensor], M: list[Tensor], dM: list[Tensor], seal: Tensor, backend: str
) -> list[Tensor]:
    _, u, kappa, _ = inputs
    return [t.new_empty(t.shape) for t in (u, kappa, kappa, kappa)]


def _save_step(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (_, _, k, kappa, q), M, _, ctx.last, ctx.backend = inputs
    ctx.save_for_backward(output[1], k, kappa, q, M[0] if ctx.last else None, *M[1:])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _step_backward(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
    first_order_only()
    u, k, kappa, q, kept, *terms = ctx.saved_tensors
    dy, _, *relay = grads
    if ctx.last:
        relay = [u.new_ones(()), kept, absent(u)]
    seal, base, *dM = relay
    if seal is None:
        raise RuntimeError(NOT_FROM_THE_END)
    # A sublayer may ignore or detach its input.
    dy = torch.zeros_like(u) if dy is None else dy.contiguous()
    du, *dkeys = step_grad([dy, u, kappa, q], [base, *terms], dM, seal, ctx.backend)
    return [dy, du, *dkeys], [None] * (1 + len(terms)), [*relay, dy, q, du, -k], None, None


step.register_autograd(_step_backward, setup_context=_save_step)


@torch.library.custom_op("td::depth_fold", mutates_args=())
def fold(M: list[Tensor], sign: float, backend: str) -> Tensor:
    """The backend's ``fold``. It has no gradient of its own."""
    with no_autocast(M[1]):
        return kernels(backend, M[1]).fold(_deferred(M), sign)


@fold.register_fake
def _(M: list[Tensor], sign: float, backend: str) -> Tensor:
    return M[1].new_empty(*M[2].shape, M[1].shape[-1])


@torch.library.custom_op("td::depth_boundary", mutates_args=())
def boundary(
    terms: list[Tensor], relay: list[Tensor], steps: int, last: bool, backend: str
) -> list[Tensor]:
    """The relay into the next window, of ``steps`` steps, after the one that wrote ``terms``.

    Its backward undoes those writes at once, and stores the next window's terms of the gradient.
    """
    return open_relay(terms[0], terms[1], steps, False, last)


@boundary.register_fake
def _(
    terms: list[Tensor], relay: list[Tensor], steps: int, last: bool, backend: str
) -> list[Tensor]:
    return open_relay(terms[0], terms[1], steps, False, last)


def _save_boundary(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    terms, relay, _, _, ctx.backend = inputs
    ctx.first = relay[1].ndim == 1
    ctx.save_for_backward(*terms)
    ctx.set_materialize_grads(False)


def _boundary_backward(ctx: Any, relay: list[Tensor]) -> tuple[Any, ...]:
    seal, base, *dM = relay
    terms = ctx.saved_tensors
    # The first window starts from an exact zero, which needs no unwinding.
    base = absent(base) if ctx.first else fold([base, *terms], -1.0, ctx.backend)
    return [None] * len(terms), [seal, base, fold(dM, 1.0, ctx.backend)], None, None, None


boundary.register_autograd(_boundary_backward, setup_context=_save_boundary)
