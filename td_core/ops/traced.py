"""The backend choice as ``torch.compile`` sees it: made while tracing, then a constant.

It stands apart because its decorator imports the compiler, which ``import td_core`` should not.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from td_core.ops.dispatch import OPS, Shapes


def static_shapes(inputs: Sequence[Tensor]) -> Shapes:
    """The shapes of ``inputs``, with 1 for each size that the graph leaves open."""
    return tuple(
        tuple(operator.index(n) if has_static_value(n) else 1 for n in x.shape) for x in inputs
    )


@torch.compiler.assume_constant_result
def choose(op: str, request: str, device: torch.device, dtype: torch.dtype, shapes: Shapes) -> str:
    """``Dispatcher.choose`` of the named op."""
    return OPS[op].choose(request, device, dtype, shapes)
