"""Torch functions that ONNX lacks, or gets wrong or slowly, in forms that it can take."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from td_core.mixers.s4_kernel import SSMKernel
from td_core.mixers.smooth_kernel import SmoothKernel
from td_core.ops.common.recurrence import exported_recurrence


class Maxima(NamedTuple):
    """What ``cummax`` gives, without the indices."""

    values: Tensor


class Inverse(NamedTuple):
    """What ``inv_ex`` gives, without the error codes."""

    inverse: Tensor


def cummax(x: Tensor, dim: int) -> Maxima:
    """Each round doubles the number of earlier entries that have been looked at."""
    length, reach = x.shape[dim], 1
    while reach < length:
        earlier = torch.cat([x.narrow(dim, 0, reach), x.narrow(dim, 0, length - reach)], dim)
        x, reach = torch.maximum(x, earlier), 2 * reach
    return Maxima(x)


def inverse(matrices: Tensor) -> Inverse:
    """Gauss-Jordan elimination. It swaps no rows, so the matrices must be positive definite."""
    size = matrices.shape[-1]
    identity = torch.eye(size, dtype=matrices.dtype, device=matrices.device)
    both = torch.cat([matrices, identity.expand_as(matrices)], -1)
    for k in range(size):
        column = both[..., k : k + 1]
        row = both[..., k : k + 1, :] / column[..., k : k + 1, :]
        both = torch.where(identity[:, k : k + 1] > 0, row, both - column * row)
    return Inverse(both[..., size:])


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """As ``ScatterElements``. The usual ``ScatterND`` may add a repeated index on two threads."""
    index = index.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return x.scatter_add(dim, index.expand_as(source), source)


def recurrence(a: Tensor, b: Tensor) -> Tensor:
    """One ``Scan``, in place of dozens of nodes. ``finish`` gives it its body."""
    if b.dtype != torch.float32 or a.dtype != torch.float32:
        return exported_recurrence(a, b)
    start = torch.zeros_like(b[:, 0])
    return torch.onnx.ops.symbolic_multi_out(
        "Scan",
        [start, a, b],
        {"num_scan_inputs": 2, "scan_input_axes": [1, 1], "scan_output_axes": [1]},
        dtypes=[b.dtype] * 2,
        shapes=[start.shape, b.shape],
    )[1]


_STEP = """
step (float[] scan_h, float[] scan_a, float[] scan_b) => (float[] scan_next, float[] scan_out) {
    scan_kept = Mul(scan_a, scan_h)
    scan_next = Add(scan_kept, scan_b)
    scan_out = Identity(scan_next)
}
"""


def finish(graph: Any) -> None:
    """Complete the ``GraphProto`` of a model that was traced with these forms."""
    import onnx.parser

    body = onnx.helper.make_attribute("body", onnx.parser.parse_graph(_STEP))
    for node in graph.node:
        if node.op_type == "Scan" and all(each.name != "body" for each in node.attribute):
            node.attribute.append(body)


def _recurrent(kind: str, gates: Sequence[int], **options: int) -> Callable[..., Any]:
    """ONNX's own layer, whose ``gates`` come in another order. torch would trace each step."""

    def layer(x: Tensor, state: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
        has_biases, n_layers, _, _, both_ways, batch_first = settings
        if len(weights) != 4 or not has_biases or n_layers != 1 or both_ways:
            return getattr(torch, kind.lower())(x, state, weights, *settings)
        states = [state] if isinstance(state, Tensor) else list(state)
        x, width = x.transpose(0, 1) if batch_first else x, states[0].shape[-1]
        W, R, *biases = (torch.cat([w.split(width)[i] for i in gates])[None] for w in weights)
        y, *states = torch.onnx.ops.symbolic_multi_out(
            kind,
            [x, W, R, torch.cat(biases, 1), None, *states],
            {"hidden_size": width, **options},
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[(x.shape[0], 1, x.shape[1], width), *(part.shape for part in states)],
        )
        return y[:, 0].transpose(0, 1) if batch_first else y[:, 0], *states

    return layer


def with_fixed_taps(model: nn.Module, inputs: dict[str, Tensor]) -> nn.Module:
    """A copy in which S4's kernels are constants: making them takes complex numbers and a solve."""
    model = copy.deepcopy(model)
    for part in model.modules():
        if isinstance(part, SSMKernel | SmoothKernel):
            vars(part)["taps"] = functools.cache(part.taps)
    model(**inputs)
    return model


_FORMS: dict[Any, Callable[..., Any]] = {
    exported_recurrence: recurrence,
    Tensor.cummax: cummax,
    Tensor.index_add: index_add,
    torch.linalg.inv_ex: inverse,
    torch.lstm: _recurrent("LSTM", (0, 3, 1, 2)),
    torch.gru: _recurrent("GRU", (1, 0, 2), linear_before_reset=1),
}


class OnnxForms(TorchFunctionMode):
    """Within this context, those functions take these forms."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _FORMS.get(function, function)(*args, **kwargs or {})
