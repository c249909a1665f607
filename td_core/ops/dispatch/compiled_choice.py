"""The backend choice as ``torch.compile`` sees it: made while tracing, then a constant.

It stands apart because its decorator imports the compiler, which ``import td_core`` should not.
"""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from td_core.ops.dispatch.trial import Shapes


def static_shapes(inputs: Sequence[Tensor]) -> Shapes:
    """The shapes of ``inputs``, with -1 for each size that the graph leaves open."""
    return tuple(
        tuple(operator.index(n) if has_static_value(n) else -1 for n in x.shape) for x in inputs
    )


@torch.compiler.assume_constant_result
def chosen_once(choose: Callable[..., str], *arguments: object) -> str:
    """``choose(*arguments)``, which the compiler runs instead of tracing it.

    It must be a plain function, and the arguments plain values.
    """
    return choose(*arguments)
