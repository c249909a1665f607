"""An op from tensors to one tensor, registered with ``torch.library`` for its fused backends."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from td_core.ops.dispatch import PORTABLE, Dispatcher
from td_core.ops.precision import no_autocast, widen
from td_core.ops.trial import Options, Shapes, Trial, few_lines, takes_tf32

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
        valid: Turns normal values, shaped as the inputs, into inputs that the op accepts.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensor],
        portable: Callable[..., Tensor],
        example: Callable[[Draw], Sequence[Tensor]],
        fused: Sequence[str] = (),
        shape: Callable[..., Sequence[int]] = lambda x, *_: x.shape,
        valid: Callable[..., Sequence[Tensor]] = lambda *inputs: inputs,
    ) -> None:
        super().__init__(name, fused)
        self.reference, self.portable, self.example = reference, portable, example
        self.shape, self.valid = shape, valid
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

    def trials(
        self, shapes: Shapes, dtypes: tuple[torch.dtype, ...], options: Options
    ) -> list[Trial]:
        return few_lines(shapes, dtypes, (*options, takes_tf32()))

    def probe(self, backend: str, device: torch.device, trial: Trial | None = None) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(device)

        if trial is None:
            inputs = given = self.example(draw)
        else:
            drawn = self.valid(*[draw(*shape) for shape in trial.shapes])
            inputs = given = [x.to(dtype) for x, dtype in zip(drawn, trial.dtypes, strict=True)]
            if backend in PORTABLE:  # It is the yardstick, and in float32 it might take TF32.
                inputs = [x.double() for x in given]
        output = self.differentiable(backend, *[x.requires_grad_() for x in inputs])
        if not torch.is_grad_enabled():
            return [output]
        grad = draw(*output.shape).to(given[0].dtype).to(output.dtype)
        return [output.detach(), *torch.autograd.grad(output, inputs, grad, materialize_grads=True)]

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
