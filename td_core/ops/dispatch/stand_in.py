"""CPU kernels that stand in for torch's own layers, but only where that is safe and pays.

- Linear layers: with AVX-512, up to 131,072 weights (524,288 on AMD's CPUs), at least 512 rows, and
  2²⁵ products or 2²⁰ values in and out.
- GRU: up to width 256, and at least 2¹⁵ values.
- LSTM: widths 32 to 64, and at least 2¹⁷ values.

Torch's layer runs on anything else. It also runs in evaluation, without gradients, and in the
built-in forecaster, so that these wait for no compiler. ``use_backend("numba")`` lifts those
limits. Torch's layer always runs under autocast, tracing and transforms, in any dtype but float32,
and where a layer has hooks or an adapter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from td_core.ops.dispatch.backends import requested_backend
from td_core.ops.dispatch.op import Draw, Op
from td_core.ops.dispatch.tracing import are_plain, may_skip_call

VECTORS = torch.backends.cpu.get_cpu_capability()
_ON_TORCH = "_keeps_to_torch"


class StandIn(Op):
    """Runs its numba backend on plain float32 tensors, and torch on anything else.

    So compilers, exporters, autocast and ``torch.func`` see torch's own op, which also gives any
    second derivative. The backend's module has ``forward(keep, *inputs, **options)``, which gives
    the output and, if ``keep``, the tensors that it wants back; and ``backward(grad, kept, *inputs,
    **options)``.

    Args:
        name: The op's folder.
        reference: The specification.
        portable: The torch backend.
        example: Makes tiny inputs, as for ``Op``.
        pays: Whether the kernel is worth using on some inputs, where no backend was named.
        vectors: The instruction sets with which it has been shown to beat torch.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensor],
        portable: Callable[..., Tensor],
        example: Callable[[Draw], Sequence[Tensor]],
        pays: Callable[..., bool],
        vectors: Sequence[str],
    ) -> None:
        super().__init__(name, reference, portable, example)
        self.backends, self.pays, self.vectors = (*self.backends, "numba"), pays, vectors

    def __call__(self, *inputs: Tensor, **options: bool) -> Tensor:
        return self.run(self.select(*inputs), *inputs, **options)

    def select(self, *inputs: Tensor, options: Any = ()) -> str:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return "torch"
        request = requested_backend()
        if request == "torch" or not are_plain(inputs):
            return "torch"
        if request == "auto" and not (VECTORS in self.vectors and self.pays(*inputs)):
            return "torch"
        return super().select(*inputs)

    def run(self, backend: str, *inputs: Tensor, **options: bool) -> Tensor:
        if backend != "numba":
            function = self.reference if backend == "reference" else self.portable
            return function(*inputs, **options)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return _Kernel.apply(self, options, *inputs)
        return self.module(backend).forward(False, *[x.detach() for x in inputs], **options)[0]


def keep_on_torch(model: nn.Module) -> None:
    """Let no kernel stand in for ``model``'s layers, unless its backend is asked for by name."""
    for layer in model.modules():
        setattr(layer, _ON_TORCH, True)


def is_kept_on_torch(layer: nn.Module) -> bool:
    """Whether ``keep_on_torch`` holds for ``layer``."""
    return _ON_TORCH in vars(layer) and requested_backend() == "auto"


def may_replace(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether to try a CPU kernel instead of calling ``layer``.

    Unless a backend is named, that is in training only: a prediction would seldom win back the
    seconds that it takes to load a kernel.
    """
    if not may_skip_call(layer, kind) or is_kept_on_torch(layer):
        return False
    return (layer.training and torch.is_grad_enabled()) or requested_backend() != "auto"


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: StandIn, options: dict[str, bool], *inputs: Tensor) -> Tensor:
        y, kept = op.module("numba").forward(True, *[x.detach() for x in inputs], **options)
        ctx.op, ctx.options, ctx.n_inputs = op, options, len(inputs)
        ctx.save_for_backward(*inputs, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, kept = saved[: ctx.n_inputs], [x.detach() for x in saved[ctx.n_inputs :]]
        with torch.autocast("cpu", enabled=False):
            if not torch.is_grad_enabled() and are_plain([grad]):
                inputs = [x.detach() for x in inputs]
                backward = ctx.op.module("numba").backward
                return None, None, *backward(grad.detach(), kept, *inputs, **ctx.options)
            with torch.enable_grad():
                # Fresh views, or a weight that also made an input would get that share twice.
                inputs = [x.view_as(x) for x in inputs]
                y = ctx.op.portable(*inputs, **ctx.options)
            leaves = [x for x, wanted in zip(inputs, needed, strict=True) if wanted]
            grads = iter(torch.autograd.grad(y, leaves, grad, create_graph=torch.is_grad_enabled()))
        return None, None, *[next(grads) if wanted else None for wanted in needed]
