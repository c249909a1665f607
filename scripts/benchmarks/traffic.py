"""The bytes that one layer's forward and backward pass move under bf16 autocast, and its ops.

The unit is one bf16 copy of the stream. Glue is all but matrix products, attention and our kernels.
No GPU is needed: the Triton backends run on CPU tensors, and each launch is counted but not made.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import td_core as td
from scripts.benchmarks.measuring import table
from td_core.ops.dispatch.backends import OPS, Dispatcher

BATCH, SHAPE, WIDTH, LAYERS = 16, (16, 16), 256, 4
MODELS: dict[str, Any] = {
    **{f"Mamba-{version}": partial(td.MambaND, version=version) for version in (1, 2, 3)},
    "S4D": td.S4D,
    "Transformer": td.Transformer,
}


class Counts(NamedTuple):
    """For one layer."""

    ops: float
    streams: float
    glue: float


class Traffic(TorchDispatchMode):
    """With ``inside``, one of our ops counts as all that its backend does."""

    def __init__(self, inside: bool) -> None:
        super().__init__()
        self.inside, self.calls, self.bytes = inside, 0, Counter[str]()

    def note(self, name: str, *tensors: Any, **constants: Any) -> None:
        self.calls += 1
        self.bytes[name] += sum(t.nbytes for t in tree_leaves(tensors) if torch.is_tensor(t))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.inside and op.namespace == "td":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        # bf16 products are slow on many CPUs, and their values do not matter here.
        result = (
            _unwritten(op, args, kwargs or {}) if "mm" in op.name() else op(*args, **(kwargs or {}))
        )
        if not op.is_view and not any(word in op.name() for word in ("empty", "_unsafe_view")):
            self.note(op.name(), args, kwargs, result)
        return result


def _unwritten(op: Any, args: Any, kwargs: Any) -> torch.Tensor:
    if "out" in kwargs or op.name().endswith("_"):
        return kwargs.get("out", args[0])
    like = op(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args), **kwargs)
    return torch.zeros_like(like, device="cpu")


@contextmanager
def counted_launches(traffic: Traffic) -> Iterator[None]:
    """The results are meaningless, so the first-use comparison is off too."""
    for op in OPS.values():
        if "triton" in op.backends:
            op.module("triton")
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, TRITON_INTERPRET="1"))
        patches.enter_context(mock.patch.object(Dispatcher, "_once", lambda *_: None))
        for name, module in list(sys.modules.items()):
            if name.startswith("td_core.ops") and hasattr(module, "launch"):
                launch = lambda _, __, ___, *tensors, **constants: traffic.note("launch", tensors)  # noqa: E731
                patches.enter_context(mock.patch.object(module, "launch", launch))
        yield


def measure(model: nn.Module, x: torch.Tensor, layers: int, backend: str) -> Counts:
    """Count one pass of ``model``, on ``numba`` or ``triton``."""
    grad, traffic = torch.randn_like(x.requires_grad_()), Traffic(inside=backend == "triton")

    def step() -> None:
        with td.use_backend(backend), torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        torch.autograd.grad(y, [x, *model.parameters()], grad)

    with counted_launches(traffic), traffic:
        step()
    streams = {name: n / (2 * x.numel() * layers) for name, n in traffic.bytes.items()}
    glue = [n for name, n in streams.items() if _is_glue(name)]
    return Counts(traffic.calls / layers, sum(streams.values()), sum(glue))


def _is_glue(name: str) -> bool:
    return name.startswith("aten::") and "mm" not in name and "attention" not in name


def rows() -> Iterator[list[str]]:
    for name, kind in MODELS.items():
        model, x = kind(WIDTH, LAYERS, td.Lattice(SHAPE)), torch.randn(BATCH, *SHAPE, WIDTH)
        both = [measure(model, x, LAYERS, backend) for backend in ("numba", "triton")]
        yield [
            name,
            *(text for c in both for text in (f"{c.glue:.0f} / {c.streams:.0f}", f"{c.ops:.0f}")),
        ]


if __name__ == "__main__":
    header = ["Model", "Glue / all", "Ops", "Inside the Triton backends: glue / all", "Ops"]
    table(f"One of {LAYERS} layers on {(BATCH, *SHAPE, WIDTH)}", header, rows())
