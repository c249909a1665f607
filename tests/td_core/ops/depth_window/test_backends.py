import random

import pytest
import torch

import td_core as td
from scripts.benchmarks.depth_memory import gradient_error, least_eigenvalue
from td_core.ops.depth_window import address, fused, numba_backend, window
from tests.td_core.memory.stacks import assert_agree, results, stack

BACKENDS = ["torch", "numba"]
RULES = ["rls", "delta"]


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("length", [1, 2, 4, 7, 9, 50])
def test_every_window_equals_the_reference_in_float64(length, rule):
    x = torch.randn(2, 3, 6).double()
    want = results(stack(9, rule=rule, reversible=False).double(), x)
    assert_agree(results(stack(9, rule=rule, window=length).double(), x), want, 1e-11)


@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_gradcheck(rule, reversible):
    memory = stack(5, rule=rule, reversible=reversible).memory.double()
    names, values = zip(*memory.named_parameters(), strict=True)

    def run(x, *values):
        parameters = dict(zip(names, values, strict=True))
        return torch.func.functional_call(memory, parameters, (x, [torch.sin] * 5))

    x = torch.randn(2, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(run, (x, *values), fast_mode=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_equal_the_reference_in_float32(backend, seed):
    pick = random.Random(seed).choice
    groups, channels = pick([1, 2, 3]), [3, 16, 17, 64, 65, 130][seed % 6]
    options = {"key_dim": [2, 8, 16, 19][seed % 4], "window": pick([1, 2, 4, 7, 50])}
    model = stack(pick([1, 5, 9]), groups * channels, groups=groups, rule=pick(RULES), **options)
    x = torch.randn(pick([1, 16, 37]), groups * channels).double()
    with td.use_backend("reference"):
        want = [t.float() for t in results(model.double(), x)]
    with td.use_backend(backend):
        assert_agree(results(model.float(), x.float()), want, 1e-3)


def test_numba_on_several_threads_equals_one():
    model, x = stack(5, 64, key_dim=8), torch.randn(701, 64)
    threads, got = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with td.use_backend("numba"):
                got.append(results(model, x))
    finally:
        torch.set_num_threads(threads)
    assert_agree(*got)


def test_numba_takes_no_address_of_a_tensor_that_does_not_fit():
    sizes, x = fused.Sizes(4, 8, 2, 3, 32, 6), torch.zeros(4, 8)
    weights, state = torch.zeros(sizes.weights), torch.zeros(sizes.state)
    for bad in (x[:3], x.double(), torch.zeros(4, 16)[..., ::2]):
        with pytest.raises(ValueError, match="contiguous float32"):
            numba_backend.write(sizes, bad, x, weights, state, state)
    with pytest.raises(ValueError, match="contiguous float32"):
        numba_backend.write(sizes, x, x, weights, state, state[1:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("spike", "tolerance"), [(1, 1e-4), (1000, 1e-3)])
def test_float32_gradients_at_96_writes(backend, spike, tolerance):
    assert gradient_error(backend, 4, 64, 16, spike) < tolerance


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("writes", [2, 17, 96])
@pytest.mark.parametrize("wobble", [0, 1e-3])
def test_p_stays_positive_definite_with_parallel_keys_at_the_floor(backend, writes, wobble):
    assert least_eigenvalue(backend, writes, wobble) > 0


def samples(backend):
    """Arguments for each op, from the middle of a middle window."""

    def free(*shape):
        return torch.rand(shape).requires_grad_()

    def fixed(*shape):
        return torch.rand(shape)

    column, row, state = (4, 2, 5), (4, 2, 3), (4, 2, 3, 5)
    M, dM = ([fixed(*shape) for shape in (state, column, row)] for _ in range(2))
    gain_shapes = [(4, 2, 2, 4), (2,), (2,), (6, 4, 2)]
    gain_inputs = [fixed(*shape) + 1 for shape in gain_shapes]
    gain_grads = [fixed(*shape) for shape in (row, row, row, (6, 4, 2))]
    step_inputs = [free(*shape) for shape in (column, column, row, row, row)]
    relay = [t.requires_grad_() for t in window.open_relay(M[1], M[2], 2, False, False)]
    saved = [fixed(*shape) for shape in (column, column, row, row)]
    return {
        address.networks: (free(4, 10), free(6, 10), free(6), free(7, 6), free(7)),
        address.gain: (*[t.clone().requires_grad_() for t in gain_inputs], backend),
        address.gain_grad: (gain_grads, gain_inputs, backend),
        window.step: (step_inputs, M, relay, False, backend),
        window.step_grad: (saved, M, dM, torch.ones(()), backend),
        window.fold: (M, -1.0, backend),
        window.boundary: (M[1:], relay[:3], 2, False, backend),
    }


@pytest.mark.parametrize("op", samples("torch"), ids=lambda op: op._name)
def test_opcheck(op):
    assert set(torch.library.opcheck(op, samples("torch")[op]).values()) == {"SUCCESS"}


def fused_samples():
    """Arguments for the CPU's two ops, from a middle write."""
    numbers = [2, 3, 32, 6]
    sizes = fused.Sizes(16, 8, *numbers)
    x, delta = torch.rand(2, *sizes.stream)
    weights, state = torch.rand(sizes.weights), torch.rand(sizes.state)
    state[-1] = 1
    free = [t.clone().requires_grad_() for t in (x, delta, weights, state, state)]
    saved = [delta, x, weights, torch.rand(sizes.kept)]
    return {
        fused.write: (*free, state, numbers, True),
        fused.write_grad: (saved, [x.clone(), state, state.clone()], numbers),
    }


@pytest.mark.parametrize("op", [fused.write, fused.write_grad], ids=lambda op: op._name)
def test_opcheck_of_the_cpus_ops(op):
    assert set(torch.library.opcheck(op, fused_samples()[op]).values()) == {"SUCCESS"}


def test_a_relay_of_zeros_is_refused():
    saved, after, numbers = fused_samples()[fused.write_grad]
    with pytest.raises(RuntimeError, match="inner layer"):
        fused.write_grad(saved, [torch.zeros_like(t) for t in after], numbers)
    inputs, M, dM, _, backend = samples("torch")[window.step_grad]
    with pytest.raises(RuntimeError, match="inner layer"):
        window.step_grad(inputs, M, dM, torch.zeros(()), backend)
