"""Calling an ``nn.Linear`` through our ops, where nothing else needs the layer's call."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from td_core.ops.common.precision import autocast_dtype
from td_core.ops.dispatch.backends import PORTABLE, requested_backend
from td_core.ops.dispatch.inner import Inner
from td_core.ops.dispatch.op import Op, inputs_and_options, placeholder
from td_core.ops.dispatch.stand_in import VECTORS, may_replace
from td_core.ops.dispatch.tracing import are_plain, is_bare, is_watched, may_skip_call
from td_core.ops.linear import CACHED_WEIGHTS, linear

# A GPU's fast products and wide loads need rows that start on 16 bytes.
ALIGNED_COLUMNS = 8


def dense(x: Tensor, layer: nn.Linear, gelu: bool = False, glu: bool = False) -> Tensor:
    """``layer(x)``, with a GELU before it and a GLU after it if they are asked for."""
    if may_replace(layer, nn.Linear):
        weights = (layer.weight,) if layer.bias is None else (layer.weight, layer.bias)
        if (backend := linear.select(x, *weights)) != "torch":
            return linear.run(backend, x, *weights, gelu=gelu, glu=glu)
    y = layer(F.gelu(x) if gelu else x)
    return F.glu(y) if glu else y


def backend_after(op: Op, x: Tensor, width: int, *arguments: Any) -> str:
    """The backend that ``op`` would have on a projection of lines ``x`` to ``width`` columns."""
    inputs, options = inputs_and_options(arguments)
    projected = placeholder(x, *x.shape[:2], width, dtype=autocast_dtype(x))
    return op.select(projected, *inputs, options=tuple(options))


def through(op: Inner, x: Tensor, first: nn.Linear, last: nn.Linear, *arguments: Any) -> Any:
    """``last(op(first(x), *arguments))``, or None if no kernel serves ``op`` here."""
    on_triton = not x.is_cpu or requested_backend() == "triton"
    padding = -first.out_features % ALIGNED_COLUMNS if on_triton and is_plain(first) else 0
    backend = backend_after(op, x, first.out_features + padding, *arguments)
    if backend in PORTABLE:
        return None
    if backend == "numba" and _may_join(first, last):
        layers = [first.weight, last.weight, *([] if last.bias is None else [last.bias])]
        if are_plain([x, *layers]) and not is_watched(inputs_and_options(arguments)[0]):
            return op.run_between(layers, x, *arguments)
    projected = F.linear(x, F.pad(first.weight, (0, 0, 0, padding))) if padding else dense(x, first)
    return dense(op.run(backend, projected, *arguments), last)


def _may_join(first: nn.Linear, last: nn.Linear) -> bool:
    """Whether the two layers may be stages of a CPU kernel, where that is as fast as torch."""
    if not (may_skip_call(first, nn.Linear) and may_skip_call(last, nn.Linear)):
        return False
    pays = VECTORS in linear.vectors or requested_backend() == "numba"
    return pays and first.bias is None and first.weight.numel() <= CACHED_WEIGHTS


def project(u: Tensor, layer: nn.Linear, sizes: Sequence[int]) -> list[Tensor]:
    """``layer(u).split(sizes)``, with each part contiguous and nothing to join in backward."""
    if not is_plain(layer):
        return [part.contiguous() for part in layer(u).split(list(sizes), -1)]
    product = linear if may_replace(layer, nn.Linear) else F.linear
    return [product(u, weight) for weight in layer.weight.split(list(sizes))]


def is_plain(layer: nn.Linear) -> bool:
    """Whether its weight is all there is to it."""
    return is_bare(layer, nn.Linear) and layer.bias is None


class MLP(nn.Sequential):
    """A linear layer, a GELU and another linear layer."""

    takes_autocast_dtype = True

    def forward(self, x: Tensor) -> Tensor:
        if len(self) == 3:
            layers: Any = self
            first, activation, second = layers
            if may_replace(activation, nn.GELU) and activation.approximate == "none":
                return dense(dense(x, first), second, gelu=True)
        return super().forward(x)
