"""Inputs and comparisons for the CUDA backends.

Tests marked ``on_device`` run on a GPU, or on the CPU when Triton's interpreter is switched on.
"""

import os
import sys
from functools import partial

import pytest
import torch

import td_core  # noqa: F401  (registers the ops)
from td_core.ops.add_norm import Inputs
from td_core.ops.depth_window.deferred import Deferred
from td_core.ops.dispatch.backends import OPS

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
on_device = [] if INTERPRETED else [pytest.mark.gpu]
# Too slow for the interpreter's default run, and cheap on a GPU.
slow = [pytest.mark.full] if INTERPRETED else []

# Of the largest value. In ssd, bfloat16 rounds a factor and up to three partial sums, by 2**-8
# each; and float16 takes TF32 products, which truncate each factor to float16's precision.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 5e-3, torch.bfloat16: 1.2e-2}


def causal_conv(draw, M, L, E, K):
    return [draw(M, L, E), draw(E, K), draw(E)]


def gated_norm(draw, M, L, G, W):
    return [draw(M, L, G, W), draw(M, L, G, W), draw(G, W)]


def norm_rotate(draw, M, L, G, N, H, S):
    return [draw(M, L, G, N), draw(N), draw(H, N), 10 * draw(M, L, H, S)]


def selective_scan(draw, M, L, E, N):
    """Small steps, as in a model, so that a line's end still depends on its start."""
    x, delta, z = draw(M, L, E), 2 * draw(M, L, E) - 4, draw(M, L, E)
    return [x, delta, -draw(E, N).exp() / 4, draw(M, L, N), draw(M, L, N), draw(E), z]


def ssd(draw, M, L, H, P, G, N):
    a, weight, own = -0.01 * draw(M, L, H).exp(), draw(M, L, H).sigmoid(), draw(M, L, H).sigmoid()
    return [draw(M, L, H, P), a, weight, own, draw(M, L, G, N), draw(M, L, G, N), draw(H)]


def long_conv(draw, M, L, E, two_sided):
    return [draw(M, L, E), draw(E, L + two_sided * (L - 1))]


def rotary(draw, M, L, H, P):
    return [draw(M, L, 3 * H * P), draw(P // 2).sigmoid(), H]


def diagonal_response(draw, K, length, E, N):
    return [*OPS["diagonal_response"].valid(draw(K, E, N, 2), draw(E, N, 2)), length]


def mamba1_inner(draw, M, L, E, K, R, N, unused):
    shapes = [(M, L, 2 * E + unused), (E, K), (E,), (R + 2 * N, E), (E, R), (E,), (E, N), (E,)]
    return OPS["mamba1_inner"].valid(*[draw(*shape) for shape in shapes])


def mamba2_inner(draw, M, L, H, P, G, N, K, unused):
    E, channels = H * P, H * P + 2 * G * N
    shapes = [
        (M, L, E + channels + H + unused),
        (channels, K),
        (channels,),
        *[(H,)] * 3,
        (G, E // G),
    ]
    return OPS["mamba2_inner"].valid(*[draw(*shape) for shape in shapes])


def mamba3_inner(draw, M, L, H, P, G, N, S, unused):
    width = 2 * H * P + 2 * G * N + 3 * H + S + unused
    shapes = [(M, L, width), (H,), (N,), (N,), (H, N), (H, N), (H,)]
    return [*OPS["mamba3_inner"].valid(*[draw(*shape) for shape in shapes]), H * P, G, S]


def attention_inner(draw, M, L, H, P, masked, causal):
    keys = draw(M, L) > 0 if masked else draw(1, L) < 99
    return [*rotary(draw, M, L, H, P)[:2], keys, H, causal]


def ssm_taps(draw, K, length, E, N, low_rank):
    system = [
        draw(E) - 3,
        draw(E, N),
        9 * draw(E, N),
        *[draw(E, N, 2) for _ in range(2 * low_rank)],
    ]
    return [draw(K, E, N, 2), *system, length]


SINGLE = (causal_conv, gated_norm, norm_rotate, selective_scan, ssd)
INNER = (mamba1_inner, mamba2_inner, mamba3_inner, attention_inner)
MAKERS = {f.__name__: f for f in (*SINGLE, *INNER, long_conv, rotary, diagonal_response, ssm_taps)}
# The inputs that stay float32 under autocast. Of any other op, all but the first do.
WIDE = {
    "gated_norm": (2,),
    "selective_scan": (2, 5),
    "ssd": (1, 2, 3, 6),
}


def inputs_of(name, sizes, dtype=torch.float32, device=DEVICE, mixed=True):
    """An op's tensors, and then its options."""
    inputs = MAKERS[name](lambda *shape: torch.randn(shape, device=device), *sizes)
    wide = WIDE.get(name, range(1, 99)) if mixed else ()
    return [x if i in wide else cast(x, dtype) for i, x in enumerate(inputs)]


def tensors(arguments):
    return [x for x in arguments if torch.is_tensor(x)]


def cast(x, dtype):
    return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x


def both_passes(name, arguments):
    """The Triton backend's own functions, with no autograd."""
    op, inputs = OPS[name], tensors(arguments)
    options = list(arguments[len(inputs) :])
    found = op._forward(inputs, "triton", options)
    op._backward(found[: op.n_outputs], inputs, found[op.n_outputs :], "triton", options)


def add_norm_passes(cells, width, dtype=torch.float32, device=DEVICE):
    """Both kernels, with every tensor that they take."""
    x, y, weight = (torch.empty(s, device=device) for s in ((cells, width),) * 2 + ((width,),))
    mask, slots = (torch.empty(cells, dtype=t, device=device) for t in (torch.bool, torch.int64))
    y, backend = y.to(dtype), OPS["add_norm"].module("triton")
    inputs = Inputs(x, y, weight, weight, mask, slots, slots)
    backend.forward(inputs, x, y, 1e-5)
    backend.backward(inputs, x, y, x, y, 1e-5)


def depth_calls(N, G, D, K, terms, stored=True, device=DEVICE):
    """Each of the depth memory's kernels, with arguments. ``stored`` gives them a base and a P."""

    def draw(*shape):
        return torch.randn(shape, device=device)

    def columns(count):
        return [draw(N, G, D) for _ in range(count)]

    def rows(count):
        return [draw(N, G, K) for _ in range(count)]

    def matrix(count):
        return Deferred(draw(N, G, K, D) if stored else None, columns(count), rows(count))

    i, j = torch.triu_indices(K, K)
    identity = (i == j).to(device)[:, None, None]
    P, dP = (identity + draw(len(i), N, G) / (8 * K), draw(len(i), N, G)) if stored else [None] * 2
    gain = (draw(N, G, 2, K + 1), draw(G), 0.5 + draw(G).sigmoid() / 2, P)
    return [
        ("gain", gain),
        ("gain_backward", (*rows(3), dP, *gain)),
        ("step", (*columns(2), *rows(3), matrix(terms))),
        ("step_backward", (*columns(2), *rows(2), matrix(terms), matrix(terms))),
        ("fold", (matrix(max(terms, 1)), -1.0)),
    ]


def passes_of(name, sizes, dtype=torch.float32, device=DEVICE):
    """A function that starts all of an op's kernels, on inputs that are made now."""
    if name == "add_norm":
        return partial(add_norm_passes, *sizes, dtype, device)
    if name != "depth_window":
        return partial(both_passes, name, inputs_of(name, sizes, dtype, device))
    calls, backend = depth_calls(*sizes, device=device), OPS[name].module("triton")
    return lambda: [getattr(backend, kernel)(*arguments) for kernel, arguments in calls]


def replace_launch(monkeypatch, launch):
    """In every Triton backend, as one may call another."""
    for op in OPS.values():
        if "triton" in op.backends:
            op.module("triton")
    for name, module in list(sys.modules.items()):
        if name.startswith("td_core.ops") and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", launch)


def grad_for(name, inputs):
    return inputs[0].new_empty(OPS[name].shape(*inputs)).normal_()


def results(name, backend, inputs, grad):
    """The outputs, then every gradient. Further outputs get multiples of ``grad``."""
    op, inputs = OPS[name], [x.detach() if torch.is_tensor(x) else x for x in inputs]
    leaves = [x.requires_grad_() for x in tensors(inputs)[: len(tensors(inputs)) - op.n_constants]]
    ys = op.run(backend, *inputs)
    ys = ys if op.n_outputs > 1 else [ys]
    grads = [grad, *(grad * (-2) ** i for i in range(1, len(ys)))]
    return [
        *(y.detach() for y in ys),
        *torch.autograd.grad(ys, leaves, grads, materialize_grads=True),
    ]


def assert_agree(got, want, tolerance):
    for i, (ours, exact) in enumerate(zip(got, want, strict=True)):
        assert ours.shape == exact.shape
        if not exact.numel():
            continue
        error, largest = (ours.double() - exact).abs().max().item(), exact.abs().max().item()
        assert error <= tolerance * largest, f"result {i} is off by {error:.1e} in {largest:.1e}"


def check(name, inputs, backend="triton", tolerance=None):
    """Compares the output and every gradient with the reference's, in float64."""
    grad = grad_for(name, inputs)
    got = results(name, backend, inputs, grad)
    want = results(name, "reference", [cast(x, torch.float64) for x in inputs], grad.double())
    like = [inputs[0]] * OPS[name].n_outputs + list(inputs)
    assert all(t.dtype == x.dtype for t, x in zip(got, like, strict=False))
    rounding = max(TOLERANCE.get(x.dtype, 0) for x in tensors(inputs))
    stages = 3 if "inner" in name and rounding > 1e-3 else 1  # Each stage stores 16 bits.
    assert_agree(got, want, tolerance or rounding * stages)


def check_registration(name, backend, arguments):
    inputs = tensors(arguments)
    for x in inputs[: len(inputs) - OPS[name].n_constants]:
        x.requires_grad_()
    given = inputs, backend, list(arguments[len(inputs) :])
    assert set(torch.library.opcheck(getattr(torch.ops.td, name), given).values()) == {"SUCCESS"}
