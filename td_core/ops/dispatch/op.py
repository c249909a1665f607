"""An op on tensors, registered with ``torch.library`` for its fused backends."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from td_core.ops.common.precision import no_autocast, widen
from td_core.ops.dispatch.backends import PORTABLE, Dispatcher, Suits
from td_core.ops.dispatch.tracing import is_watched
from td_core.ops.dispatch.trial import Options, Shapes, Trial, few_lines, takes_tf32

Draw = Callable[..., Tensor]


class Op(Dispatcher):
    """Calls the chosen backend on tensors, followed by any options, which are whole numbers.

    Each output has the first input's dtype. The portable backends are differentiable functions, and
    get inputs in at least float32. A fused backend gets them contiguous, in any mix of dtypes. Its
    module has ``forward(*inputs, *options)`` and ``backward(*grads, *inputs, *options)``.

    Only the inputs are saved for backward, unless the module has ``kept(*inputs, *options)``, which
    allocates further tensors. Both passes then get those as ``kept=``, for forward to fill.

    Args:
        name: The op's folder.
        reference: The specification.
        portable: The torch backend.
        example: Makes tiny arguments from ``draw(*shape)``, which gives seeded normal values.
        fused: The other backends that the folder has.
        shape: An output's shape from the arguments; by default the first one's.
        valid: Turns normal values, shaped as the inputs, into inputs that the op accepts.
        suits: As for ``Dispatcher``.
        n_outputs: With more than one, they are a tuple.
        n_constants: How many of the last inputs get no gradient, as masks do.
        is_linear: Whether it is linear in its first input, so that backward gets only its shape.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        portable: Callable[..., Any],
        example: Callable[[Draw], Sequence[Any]],
        fused: Sequence[str] = (),
        shape: Callable[..., Sequence[int]] = lambda x, *_: x.shape,
        valid: Callable[..., Sequence[Tensor]] = lambda *inputs: inputs,
        suits: Suits | None = None,
        n_outputs: int = 1,
        n_constants: int = 0,
        is_linear: bool = False,
    ) -> None:
        super().__init__(name, fused, suits)
        self.reference, self.portable, self.example = reference, portable, example
        self.shape, self.valid = shape, valid
        self.n_outputs, self.n_constants, self.is_linear = n_outputs, n_constants, is_linear
        if fused:
            self._register()

    def __call__(self, *arguments: Any) -> Any:
        inputs, options = inputs_and_options(arguments)
        return self.run(self.select(*inputs, options=tuple(options)), *arguments)

    def run(self, backend: str, *arguments: Any) -> Any:
        """Compute the op with ``backend``, asking no questions."""
        inputs, options = inputs_and_options(arguments)
        if backend in PORTABLE:
            function = self.reference if backend == "reference" else self.portable
            with no_autocast(inputs[0]):
                results = _listed(function(*[widen(x) for x in inputs], *options))
            results = [y.to(inputs[0].dtype) for y in results]
        elif is_watched(inputs):
            results = getattr(torch.ops.td, self.name)(inputs, backend, options)
        else:
            results = _Direct.apply(self, backend, options, *inputs)
        return results[0] if self.n_outputs == 1 else tuple(results[: self.n_outputs])

    def differentiable(self, backend: str, *arguments: Any) -> Any:
        """The op as a function of the example's arguments."""
        return self.run(backend, *arguments)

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
            inputs, options = inputs_and_options(self.example(draw))
            dtype = inputs[0].dtype
        else:
            drawn = self.valid(*[draw(*shape) for shape in trial.shapes])
            inputs = [x.to(dtype) for x, dtype in zip(drawn, trial.dtypes, strict=True)]
            options, dtype = list(trial.options[:-1]), trial.dtypes[0]
            if backend in PORTABLE:  # It is the yardstick, and in float32 it might take TF32.
                inputs = [x.double() for x in inputs]
        leaves = [x.requires_grad_() for x in self._variables(inputs)]
        outputs = _listed(self.differentiable(backend, *inputs, *options))
        if not torch.is_grad_enabled():
            return outputs
        grads = [draw(*y.shape).to(dtype).to(y.dtype) for y in outputs]
        found = torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
        return [*(y.detach() for y in outputs), *found]

    def _variables(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[: len(inputs) - self.n_constants]

    def _forward(self, inputs: list[Tensor], backend: str, options: list[int]) -> list[Tensor]:
        """The outputs, and then what backward needs besides the inputs."""
        if not inputs[0].numel():
            return self._allocate(inputs, backend, options)
        kept = self._kept(inputs, backend, options)
        arguments = [*(x.contiguous() for x in inputs), *options]
        with no_autocast(inputs[0]):
            outputs = self.module(backend).forward(*arguments, **_as_keyword(kept))
        return [*(y.to(inputs[0].dtype).contiguous() for y in _listed(outputs)), *kept]

    def _backward(
        self,
        grads: list[Tensor],
        inputs: list[Tensor],
        kept: list[Tensor],
        backend: str,
        options: list[int],
    ) -> list[Tensor]:
        variables = self._variables(inputs)
        if not inputs[0].numel():
            return [x.new_zeros(x.shape) for x in variables]
        first = inputs[0] if self.is_linear else inputs[0].contiguous()
        arguments: list[Any] = [*(g.contiguous() for g in grads), first]
        arguments += [*(x.contiguous() for x in inputs[1:]), *options]
        with no_autocast(inputs[0]):
            found = self.module(backend).backward(*arguments, **_as_keyword(kept))
        return [g.to(x.dtype).contiguous() for g, x in zip(found, variables, strict=True)]

    def _kept(self, inputs: list[Tensor], backend: str, options: list[int]) -> list[Tensor]:
        module = self.module(backend)
        return module.kept(*inputs, *options) if hasattr(module, "kept") else []

    def _allocate(self, inputs: list[Tensor], backend: str, options: list[int]) -> list[Tensor]:
        shape = self.shape(*inputs, *options)
        outputs = [inputs[0].new_empty(shape) for _ in range(self.n_outputs)]
        return [*outputs, *self._kept(inputs, backend, options)]

    def _save(
        self, ctx: Any, arguments: tuple[Sequence[Tensor], str, list[int]], output: Sequence[Tensor]
    ) -> None:
        inputs, ctx.backend, ctx.options = arguments
        kept, ctx.n_inputs = output[self.n_outputs :], len(inputs)
        first = placeholder(inputs[0]) if self.is_linear else inputs[0]
        ctx.save_for_backward(first, *inputs[1:], *kept)
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(not kept)  # Or autograd would fill zeros as large as those.

    def _differentiate(self, ctx: Any, grads: Sequence[Tensor]) -> list[Tensor | None]:
        saved, grads = list(ctx.saved_tensors), list(grads[: self.n_outputs])
        if grads[0] is None:
            return [None] * ctx.n_inputs
        # With gradients on, the registered op is what refuses a second derivative.
        registered = torch.is_grad_enabled() or is_watched(grads)
        backward = getattr(torch.ops.td, f"{self.name}_grad") if registered else self._backward
        inputs, kept = saved[: ctx.n_inputs], saved[ctx.n_inputs :]
        return [
            *backward(grads, inputs, kept, ctx.backend, ctx.options),
            *[None] * self.n_constants,
        ]

    def _register(self) -> None:
        def allocate_grads(grads: list[Tensor], inputs: list[Tensor], *_: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for x in self._variables(inputs)]

        def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
            # torch takes an empty list for one of tensors, and wants a gradient for each.
            return self._differentiate(ctx, grads), None, None if ctx.options else []

        name = f"td::{self.name}"
        forward = torch.library.custom_op(name, self._forward, mutates_args=())
        backward = torch.library.custom_op(f"{name}_grad", self._backward, mutates_args=())
        forward.register_fake(self._allocate)
        backward.register_fake(allocate_grads)
        forward.register_autograd(
            differentiate, setup_context=lambda ctx, inputs, output: self._save(ctx, inputs, output)
        )


class _Direct(torch.autograd.Function):
    """A fused backend without torch's dispatcher, whose cost per call can exceed a kernel's."""

    @staticmethod
    def forward(
        ctx: Any, op: Op, backend: str, options: list[int], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        # A view made here could not be changed in place later, so each result is its own base.
        results = [y.detach() for y in op._forward(list(inputs), backend, options)]
        op._save(ctx, (inputs, backend, options), results)
        ctx.fused = op
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.fused._differentiate(ctx, grads)


def inputs_and_options(arguments: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    """An op's tensors, and the numbers after them."""
    inputs = [x for x in arguments if isinstance(x, Tensor)]
    return inputs, list(arguments[len(inputs) :])


def placeholder(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor with no memory to speak of, by default of ``like``'s shape and dtype."""
    return like.new_empty((), dtype=dtype).expand(shape or like.shape)


def _listed(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _as_keyword(kept: list[Tensor]) -> dict[str, list[Tensor]]:
    return {"kept": kept} if kept else {}
