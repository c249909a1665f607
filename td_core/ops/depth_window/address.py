"""From the stream to a write's key and gain and the next read's query, as two ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from td_core.ops.common.precision import no_autocast
from td_core.ops.depth_window.library import absent, first_order_only, kernels, present
from td_core.ops.depth_window.reference import NORM_EPS, Weights

Four = tuple[Tensor, Tensor, Tensor, Tensor]


def fuse(w: Weights) -> Four:
    """Each write's network and the next read's as one, for ``networks``; stacked over the writes.

    Both see the same ``x``, so with the norms' gains in ``w1`` one scale and one product serve
    them. The second layer is block-diagonal, and its rows are in the order (G, 2, K + 1).
    """
    w1 = (w.w1 * w.norm[:, :, None]).flatten(1, 2)
    w2 = torch.cat([w.w2, w.wg[:, :, :, None]], 3).transpose(1, 2)
    own = torch.eye(2, dtype=w2.dtype, device=w2.device)[:, None, :, None]
    w2 = (w2[..., None, :] * own).flatten(-2).flatten(1, 3)
    b2 = torch.cat([w.b2, w.bg[..., None]], 3).transpose(1, 2).flatten(1)
    return w1, w.b1.flatten(1), w2, b2


@torch.library.custom_op("td::depth_networks", mutates_args=())
def networks(
    x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """``w2 silu(z + b1) + b2`` for ``x`` (N, d); then ``z = scale w1 x`` and the norm's scale.

    The normalised ``x`` is never formed, and backward recomputes the hidden units from ``z``.
    """
    with no_autocast(x):
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        scale = length.square_().div_(x.shape[1]).add_(NORM_EPS).rsqrt_()
        z = (x @ w1.T).mul_(scale)
        return torch.addmm(b2, F.silu(z + b1, inplace=True), w2.T), z, scale


@networks.register_fake
def _(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], n) for n in (w2.shape[0], w1.shape[0], 1))


def _save_networks(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _networks_backward(ctx: Any, draw: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    first_order_only()
    if draw is None:
        return (None,) * 5
    x, w1, b1, w2, z, scale = ctx.saved_tensors
    with no_autocast(x):
        hidden = z + b1
        dz = torch.ops.aten.silu_backward(draw @ w2, hidden)
        db1 = dz.sum(0)
        dz.mul_(scale)
        through_scale = (dz * z).sum(1, keepdim=True).mul_(scale).div_(-x.shape[1])
        dx = (x * through_scale).addmm_(dz, w1)
        return dx, dz.T @ x, db1, draw.T @ F.silu(hidden), draw.sum(0)


networks.register_autograd(_networks_backward, setup_context=_save_networks)


@torch.library.custom_op("td::depth_gain", mutates_args=())
def gain(raw: Tensor, gamma: Tensor, lam: Tensor, P: Tensor, backend: str) -> Four:
    """The backend's ``gain``. ``P`` is ``absent`` under the delta rule."""
    inputs = [t.contiguous() for t in (raw, gamma, lam)]
    with no_autocast(raw):
        k, kappa, q, after = kernels(backend, raw).gain(*inputs, present(P))
    return k, kappa, q, absent(P) if after is None else after


@gain.register_fake
def _(raw: Tensor, gamma: Tensor, lam: Tensor, P: Tensor, backend: str) -> tuple[Tensor, ...]:
    keys = (*raw.shape[:2], raw.shape[3] - 1)
    return tuple(raw.new_empty(shape) for shape in (keys, keys, keys, P.shape))


@torch.library.custom_op("td::depth_gain_grad", mutates_args=())
def gain_grad(grads: list[Tensor], inputs: list[Tensor], backend: str) -> Four:
    """The backend's ``gain_backward``, given the gradients of ``gain``'s outputs and its inputs."""
    arguments = [
        *[t.contiguous() for t in grads[:3]],
        present(grads[3]),
        *[t.contiguous() for t in inputs[:3]],
        present(inputs[3]),
    ]
    with no_autocast(inputs[0]):
        draw, dgamma, dlam, dP = kernels(backend, inputs[0]).gain_backward(*arguments)
    return draw, dgamma, dlam, absent(draw) if dP is None else dP


@gain_grad.register_fake
def _(grads: list[Tensor], inputs: list[Tensor], backend: str) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs)


def _save_gain(ctx: Any, inputs: tuple[Any, ...], output: Four) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _gain_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    first_order_only()
    return *gain_grad(list(grads), list(ctx.saved_tensors), ctx.backend), None


gain.register_autograd(_gain_backward, setup_context=_save_gain)
