"""How a trainer shards or compiles part of a model, and leaves its modules and names alone.

A wrapper is called as ``wrapper(call, *inputs)``, and returns what ``call(*inputs)`` would. Models
that share their weights also share their lists of wrappers, which a forward hook would not give.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

Call = Callable[..., Tensor]


def wrapped(call: Call, wrappers: Sequence[Call]) -> Call:
    """``call`` inside ``wrappers``, of which the last is the outermost."""
    for wrapper in wrappers:
        call = partial(wrapper, call)
    return call
