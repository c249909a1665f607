"""Inputs and comparisons for the CUDA backends.

Tests marked ``on_device`` run on a GPU, or on the CPU when Triton's interpreter is switched on.
"""

import os

import pytest
import torch

import td_core  # noqa: F401  (registers the ops)
from td_core.ops.depth_window.deferred import Deferred
from td_core.ops.dispatch import OPS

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


MAKERS = {f.__name__: f for f in (causal_conv, gated_norm, norm_rotate, selective_scan, ssd)}
# The inputs that stay float32 under autocast.
WIDE = {
    "causal_conv": (1, 2),
    "gated_norm": (2,),
    "norm_rotate": (1, 2, 3),
    "selective_scan": (2, 5),
    "ssd": (1, 2, 3, 6),
}


def inputs_of(name, sizes, dtype=torch.float32, device=DEVICE, mixed=True):
    inputs = MAKERS[name](lambda *shape: torch.randn(shape, device=device), *sizes)
    return [x if mixed and i in WIDE[name] else x.to(dtype) for i, x in enumerate(inputs)]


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


def grad_for(name, inputs):
    return inputs[0].new_empty(OPS[name].shape(*inputs)).normal_()


def results(name, backend, inputs, grad):
    """The output, then every gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = OPS[name].run(backend, *leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad, materialize_grads=True)]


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
    want = results(name, "reference", [x.double() for x in inputs], grad.double())
    assert [t.dtype for t in got] == [x.dtype for x in (inputs[0], *inputs)]
    assert_agree(got, want, tolerance or max(TOLERANCE[x.dtype] for x in inputs))
