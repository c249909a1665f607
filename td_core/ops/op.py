"""An op from tensors to one tensor, registered with ``torch.library`` for its fused backends."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from td_core.ops.dispatch import Dispatcher
from td_core.ops.precision import no_autocast, widen

Draw = Callable[..., Tensor]


class Op(Dispatcher):
    """Calls the chosen backend. The output has the first input's dtype.

    The portable backends are differentiable functions, and get inputs in at least float32. A fused
    backend's module has ``forward(*inputs) -> output`` and ``backward(grad, *inputs) -> grads``.
    It gets the inputs as they come, in any strides and mix of dtypes, and nothing else is saved.
    Masks come last, and get no gradient.

    Args:
        name: The op's folder.
        reference: The specification.
        portable: The torch backend.
        example: Makes tiny inputs from ``draw(*shape)``, which gives seeded normal values.
        fused: The other backends that the folder has.
        shape: The output's shape from the inputs; by default the first one's.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensor],
        portable: Callable[..., Tensor],
        example: Callable[[Draw], Sequence[Tensor]],
        fused: Sequence[str] = (),
        shape: Callable[..., Sequence[int]] = lambda x, *_: x.shape,
    ) -> None:
        super().__init__(name, fused)
        self.reference, self.portable, self.example = reference, portable, example
        self.shape = shape
        if fused:
            self._register()

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.run(self.select(*inputs), *inputs)

    def run(self, backend: str, *inputs: Tensor) -> Tensor:
        """Compute the op with ``backend``, asking no questions."""
        if backend not in ("reference", "torch"):
            return getattr(torch.ops.td, self.name)(list(inputs), backend)
        function = self.reference if backend == "reference" else self.portable
        with no_autocast(inputs[0]):
            return function(*[widen(x) for x in inputs]).to(inputs[0].dtype)

    def differentiable(self, backend: str, *inputs: Tensor) -> Tensor:
        """The op as a function of the example's tensors."""
        return self.run(backend, *inputs)

    def probe(self, backend: str, device: torch.device) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(device)

        inputs = [x.requires_grad_() for x in self.example(draw)]
        output = self.differentiable(backend, *inputs)
        return [output.detach(), *torch.autograd.grad(output, inputs, draw(*output.shape))]

    def _register(self) -> None:
        def forward(inputs: list[Tensor], backend: str) -> Tensor:
            if not inputs[0].numel():
                return empty_output(inputs, backend)
            with no_autocast(inputs[0]):
                return self.module(backend).forward(*inputs).to(inputs[0].dtype).contiguous()

        def backward(grad: Tensor, inputs: list[Tensor], backend: str) -> list[Tensor]:
            if not grad.numel():
                return [x.new_zeros(x.shape) for x in _floating(inputs)]
            with no_autocast(grad):
                grads = self.module(backend).backward(grad, *inputs)
            pairs = zip(grads, _floating(inputs), strict=True)
            return [g.to(x.dtype).contiguous() for g, x in pairs]

        def empty_output(inputs: list[Tensor], backend: str) -> Tensor:
            return inputs[0].new_empty(self.shape(*inputs))

        def save(ctx: Any, inputs: tuple[list[Tensor], str], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[0])
            ctx.backend = inputs[1]

        def differentiate(ctx: Any, grad: Tensor) -> tuple[list[Tensor | None], None]:
            inputs = list(ctx.saved_tensors)
            grads = backward_op(grad, inputs, ctx.backend)
            return [*grads, *[None] * (len(inputs) - len(grads))], None

        def empty_grads(grad: Tensor, inputs: list[Tensor], backend: str) -> list[Tensor]:
            return [x.new_empty(x.shape) for x in _floating(inputs)]

        forward_op = torch.library.custom_op(f"td::{self.name}", forward, mutates_args=())
        backward_op = torch.library.custom_op(f"td::{self.name}_grad", backward, mutates_args=())
        forward_op.register_fake(empty_output)
        backward_op.register_fake(empty_grads)
        forward_op.register_autograd(differentiate, setup_context=save)


def _floating(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in inputs if x.is_floating_point()]
