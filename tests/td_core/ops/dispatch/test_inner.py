"""The CPU kernels that take a mixer's lines through several stages at once."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import td_core as td
from td_core.ops.dispatch.backends import OPS
from td_core.ops.s4_block import s4_block
from tests.td_core.ops.cpu.test_kernels import poisoned_and_threaded  # noqa: F401
from tests.td_core.ops.cuda import cases
from tests.td_core.ops.dispatch.test_stand_ins import assert_matches_reference

# In the order of the arguments in cuda/cases.py.
SIZES = {
    "mamba1_inner": [(7, 5, 19, 4, 2, 5, 3), (1, 1, 1, 1, 1, 1, 0), (4, 67, 33, 6, 3, 16, 0)],
    "mamba2_inner": [
        (7, 5, 4, 9, 2, 5, 4, 1),
        (1, 1, 2, 1, 1, 1, 1, 0),
        (4, 99, 18, 2, 1, 17, 5, 0),
    ],
    "mamba3_inner": [
        (7, 5, 4, 9, 2, 7, 3, 2),
        (1, 1, 1, 1, 1, 2, 0, 0),
        (4, 99, 6, 2, 1, 40, 19, 0),
    ],
    "attention_inner": [(7, 5, 2, 7, 1, 1), (1, 2, 1, 1, 0, 0), (4, 37, 3, 36, 1, 0)],
    "ssm_taps": [(2, 19, 5, 3, 1), (1, 2, 1, 1, 0), (1, 256, 2, 19, 1), (2, 256, 2, 19, 0)],
}
INNER = [name for name in SIZES if name.endswith("inner")]
MIXERS = {
    "mamba1": lambda: td.mixers.MambaMixer(6, 3),
    "mamba2": lambda: td.mixers.Mamba2Mixer(6, 3, headdim=3, ngroups=2),
    "mamba3": lambda: td.mixers.Mamba3Mixer(6, 8, headdim=3, ngroups=2),
    "attention": lambda: td.mixers.AttentionMixer(6, 2),
    "s4": lambda: td.mixers.S4Mixer(6, 4),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Each thread has several blocks, of which the last is not full."""
    monkeypatch.setattr("td_core.ops.cpu.line_kernels.BLOCK", 1)
    monkeypatch.setattr("td_core.ops.cpu.line_kernels.LEAST_ROWS", 10)


def inputs_of(name, sizes, dtype=torch.float32):
    return cases.inputs_of(name, sizes, dtype, "cpu")


@pytest.mark.parametrize(("name", "sizes"), [(n, s) for n in SIZES for s in SIZES[n]], ids=str)
def test_outputs_and_gradients_equal_the_reference(name, sizes):
    cases.check(name, inputs_of(name, sizes), "numba")


@pytest.mark.parametrize("seed", range(8))
def test_random_sizes(seed):
    pick = random.Random(seed).randint
    M, L, G, N, K = pick(1, 9), pick(2, 40), pick(1, 3), pick(2, 20), pick(1, 6)
    for name, sizes in {
        "mamba1_inner": (M, L, pick(1, 40), K, G, N, pick(0, 3)),
        "mamba2_inner": (M, L, G * pick(2, 3), pick(1, 20), G, N, K, pick(0, 3)),
        "mamba3_inner": (M, L, G * pick(1, 3), pick(1, 20), G, N, pick(0, N // 2), pick(0, 3)),
        "attention_inner": (M, L, G, N, pick(0, 1), pick(0, 1)),
    }.items():
        cases.check(name, inputs_of(name, sizes), "numba")


@pytest.mark.parametrize("name", SIZES)
def test_bf16_and_registration(name):
    cases.check(name, inputs_of(name, SIZES[name][0], torch.bfloat16), "numba")
    cases.check_registration(name, "numba", inputs_of(name, SIZES[name][0]))


@pytest.mark.parametrize("name", INNER)
def test_a_line_of_nan_leaves_the_others_as_they_were(name):
    inputs = inputs_of(name, SIZES[name][0])
    grad = cases.grad_for(name, inputs)
    clean = cases.results(name, "numba", inputs, grad)
    inputs[0][0] = grad[0] = torch.nan
    for got, want in zip(cases.results(name, "numba", inputs, grad)[:2], clean, strict=False):
        assert got[0].isnan().any() and torch.equal(got[1:], want[1:])


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("name", INNER)
def test_with_both_projections_in_the_kernel(name, graph):
    op, sizes = OPS[name], SIZES[name][0]
    projected, *rest = inputs_of(name, sizes if name == "attention_inner" else (*sizes[:-1], 0))
    x, width = torch.randn(*projected.shape[:2], 11), op.shape(projected, *rest)[2]
    layers = [torch.randn(projected.shape[2], 11) / 3, torch.randn(13, width), torch.randn(13)]
    own = cases.tensors(rest)[: len(cases.tensors(rest)) - op.n_constants]
    leaves = [t.requires_grad_() for t in (x, *layers, *own)]
    fused = op.run_between(layers, x, *rest)
    plain = F.linear(op.run("reference", F.linear(x, layers[0]), *rest), *layers[1:])
    grad = torch.randn_like(plain)
    got, want = (
        [y, *torch.autograd.grad(y, leaves, grad, create_graph=graph)] for y in (fused, plain)
    )
    cases.assert_agree(got, want, cases.TOLERANCE[torch.float32])


@pytest.mark.parametrize(("M", "L", "E"), [(1, 1, 1), (11, 23, 19), (4, 70, 33)])
def test_the_s4_block_equals_the_reference(M, L, E):
    shapes = [(M, L, E), (E, L), (2 * E, E), (2 * E,)]
    assert_matches_reference(s4_block, [torch.randn(s) / s[-1] ** 0.25 for s in shapes])


@pytest.mark.parametrize("name", MIXERS)
def test_a_hook_on_any_layer_still_acts(name):
    mixer, x = MIXERS[name](), torch.randn(3, 5, 6)
    for layer in (part for part in mixer.modules() if isinstance(part, nn.Linear)):
        with layer.register_forward_hook(lambda layer, inputs, y: 2 * y), td.use_backend("numba"):
            hooked = mixer(x)
            with td.use_backend("reference"):
                torch.testing.assert_close(hooked, mixer(x))
        assert not torch.allclose(hooked, mixer(x), atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", ["mamba1", "mamba2", "mamba3", "attention"])
def test_a_narrow_mixer_keeps_only_its_input(name):
    mixer, x, kept = MIXERS[name](), torch.randn(101, 5, 6, requires_grad=True), []
    with td.use_backend("numba"):
        mixer(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            mixer(x)
    assert [t is x for t in kept if t.shape[:1] == (101,)] == [True]


def test_long_or_few_lines_go_to_the_separate_kernels():
    def chosen(M, L):
        return OPS["mamba2_inner"].select(*inputs_of("mamba2_inner", (M, L, 2, 1, 1, 1, 1, 0)))

    lines = [(3, 256), (1, 128), (3, 257), (2, 100)]  # There are three threads.
    assert [chosen(*size) for size in lines] == ["numba", "numba", "torch", "torch"]
