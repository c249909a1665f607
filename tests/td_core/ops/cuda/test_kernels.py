"""The Triton kernels of the mixers' ops, against their references."""

import random

import pytest
import torch

from td_core.ops.dispatch.backends import OPS
from tests.td_core.ops.add_norm_cases import check_add_norm
from tests.td_core.ops.cuda import cases
from tests.td_core.ops.cuda.cases import DEVICE, INTERPRETED, check, inputs_of, slow

pytest.importorskip("triton")
pytestmark = [*cases.on_device, pytest.mark.usefixtures("guarded")]

# Sizes that fill no tile, in the order of the arguments in cases.py.
SMALL = {
    "causal_conv": (3, 7, 19, 4),
    "gated_norm": (3, 7, 2, 19),
    "norm_rotate": (3, 7, 2, 11, 4, 3),
    "selective_scan": (2, 5, 19, 5),
    "ssd": (2, 7, 2, 19, 1, 5),
    "long_conv": (3, 11, 19, 1),
    "rotary": (3, 7, 2, 7),
    "mamba1_inner": (2, 4, 19, 4, 2, 5, 3),
    "mamba2_inner": (2, 7, 4, 3, 2, 5, 4, 1),
    "mamba3_inner": (2, 5, 2, 3, 1, 7, 3, 2),
}
EDGES = [
    ("causal_conv", (1, 1, 1, 1)),
    ("causal_conv", (13, 2, 67, 4)),  # lines shorter than the taps
    ("causal_conv", (2, 37, 5, 8)),
    ("gated_norm", (1, 3, 1, 8191)),
    ("norm_rotate", (1, 3, 1, 1022, 3, 511)),
    ("selective_scan", (1, 1, 1, 1)),
    ("selective_scan", (1, 4, 19, 251)),  # two blocks of channels
    ("ssd", (1, 1, 1, 1, 1, 1)),
    ("ssd", (1, 29, 4, 19, 2, 19)),  # two blocks each way, and two groups
    ("ssd", (1, 64, 1, 3, 1, 3)),  # the longest line without states
    ("ssd", (1, 163, 1, 3, 1, 5)),  # a chunk with states on both sides
    ("ssd", (1, 65, 1, 17, 1, 17)),
    ("long_conv", (1, 1, 1, 0)),
    ("long_conv", (17, 17, 3, 0)),  # a causal kernel, over three spans and two tiles of lines
    ("rotary", (1, 1, 1, 1)),
    ("diagonal_response", (1, 1, 1, 1)),
    ("diagonal_response", (3, 37, 2, 5)),
    ("mamba2_inner", (1, 3, 5, 3, 1, 2, 2, 0)),  # heads in two shares, summed into their slices
    ("mamba3_inner", (1, 35, 1, 2, 1, 4, 2, 0)),  # two tiles of steps
    ("mamba3_inner", (1, 2, 2, 2, 2, 3, 0, 0)),  # nothing turns
    pytest.param("mamba1_inner", (1, 131, 5, 3, 1, 3, 1), marks=slow),  # segments
    pytest.param("mamba2_inner", (1, 131, 2, 3, 1, 5, 4, 3), marks=slow),  # states
    pytest.param("mamba3_inner", (1, 131, 2, 3, 1, 5, 2, 3), marks=slow),
    pytest.param("long_conv", (2, 128, 67, 1), marks=slow),
    *[pytest.param("ssd", (2, L, 4, 37, 2, 33), marks=slow) for L in (17, 33, 96, 97, 128, 131)],
    pytest.param("selective_scan", (2, 197, 37, 16), marks=slow),
    pytest.param("ssd", (2, 257, 4, 64, 2, 128), marks=slow),
]
each_op = pytest.mark.parametrize("name", SMALL)


def backend_of(name):
    return OPS[name].module("triton")


def declined(name, sizes, dtype):
    arguments = inputs_of(name, sizes, dtype)
    dtypes, shapes = zip(*[(x.dtype, x.shape) for x in cases.tensors(arguments)], strict=True)
    return OPS[name].declines("triton", DEVICE, dtypes, shapes, tuple(arguments[len(shapes) :]))


@each_op
def test_the_dispatcher_takes_it(name):
    assert declined(name, SMALL[name], torch.bfloat16) is None


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        pytest.param("mamba2_inner", (1, 7, 1, 32, 1, 8, 4, 0), marks=slow),
        pytest.param("mamba3_inner", (1, 28, 1, 32, 1, 8, 2, 0), marks=slow),
    ],
    ids=str,
)
def test_a_single_head_whose_gradient_cancels_is_no_false_alarm(name, sizes, monkeypatch):
    monkeypatch.setattr("td_core.ops.dispatch.trial.LEAST_STEPS", 96)
    assert declined(name, sizes, torch.bfloat16) is None


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SMALL])
def test_the_fixed_input_and_long_lines_pass_the_first_use_comparison(name):
    assert OPS[name].declines("triton", DEVICE, torch.float32) is None
    assert declined(name, (1, 99, *SMALL[name][2:]), torch.float16) is None


@pytest.mark.parametrize(("name", "sizes"), EDGES, ids=str)
def test_edge_sizes(name, sizes):
    check(name, inputs_of(name, sizes))


@pytest.mark.parametrize(
    ("name", "sizes"), [("gated_norm", (1, 1, 1, 1)), ("norm_rotate", (1, 1, 1, 1, 1, 0))], ids=str
)
def test_the_norm_of_one_value(name, sizes):
    inputs = inputs_of(name, sizes)
    inputs[0] *= 3e-3  # Far above the norm's epsilon the result is a sign, with no slope to check.
    check(name, inputs)


@each_op
@pytest.mark.parametrize(
    ("dtype", "mixed"),
    [(torch.bfloat16, True), (torch.float16, False), pytest.param(torch.float16, True, marks=slow)],
    ids=str,
)
def test_16_bit_inputs(name, dtype, mixed):
    check(name, inputs_of(name, SMALL[name], dtype, mixed=mixed))


@pytest.mark.parametrize("length", [pytest.param(n, marks=slow) for n in (16, 29, 64, 150)])
def test_every_chunk_size_in_bfloat16(length):
    check("ssd", inputs_of("ssd", (3, length, 2, 64, 1, 128), torch.bfloat16))


@each_op
def test_any_strides_and_a_broadcast_gradient(name):
    def scattered(x):
        if not torch.is_tensor(x):
            return x
        order = list(range(x.ndim))[::-1]
        return torch.stack([x.permute(order)] * 2, -1)[..., 1].permute(order)

    inputs = inputs_of(name, SMALL[name])
    grad = torch.ones((), device=DEVICE).expand(OPS[name].shape(*inputs))
    got = cases.results(name, "triton", [scattered(x) for x in inputs], grad)
    want = cases.results(
        name, "reference", [cases.cast(x, torch.float64) for x in inputs], grad.double()
    )
    cases.assert_agree(got, want, cases.TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("name", "sizes", "warps"),
    [
        ("causal_conv", (9, 7, 19, 4), 8),
        ("gated_norm", (15, 7, 2, 19), 16),
        ("norm_rotate", (23, 7, 2, 11, 4, 3), 16),
        ("selective_scan", (3, 4, 19, 5), 2),
        ("ssd", (1, 7, 5, 3, 1, 5), 16),  # five heads in two shares
        ("ssd", (2, 70, 2, 3, 1, 5), 1),
        ("long_conv", (35, 3, 2, 0), 4),
        pytest.param("ssd", (2, 140, 10, 3, 2, 5), 4096, marks=slow),
    ],
    ids=str,
)
def test_programs_that_take_several_turns(name, sizes, warps, monkeypatch):
    monkeypatch.setattr(backend_of(name), "BUSY_WARPS", warps)
    check(name, inputs_of(name, sizes))


@pytest.mark.parametrize(
    "limits", [{"SHORTEST_SEGMENT": 3}, {"LONGEST_SAVED": 4, "BUSY_WARPS": 4}], ids=str
)
def test_lines_cut_into_segments(limits, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(backend_of("selective_scan"), name, value)
    check("selective_scan", inputs_of("selective_scan", (2, 11, 19, 5)))


@pytest.mark.parametrize("delta", [-14.0, -2.5, 30.0])
def test_step_sizes_keep_their_precision(delta):
    inputs = inputs_of("selective_scan", (1, 3, 19, 5))
    inputs[1] = inputs[1] / 20 + delta
    inputs[2] /= torch.nn.functional.softplus(inputs[1]).mean().clamp(min=1)
    inputs[5].zero_()  # The skip would hide the scan's part of the output.
    check("selective_scan", inputs)


@pytest.mark.parametrize("a", [-100.37, pytest.param(-900.0, marks=slow), -torch.inf])
def test_a_step_that_forgets_everything_costs_later_ones_no_precision(a):
    inputs = inputs_of("ssd", (1, 70, 1, 3, 1, 5))
    inputs[1][:, 1:21] = a
    check("ssd", inputs)


@pytest.mark.parametrize("scale", [pytest.param(x, marks=slow) for x in (1e-3, 1, 30, 300)])
def test_slow_and_fast_decays_in_both_precisions(scale):
    for dtype in (torch.float32, torch.bfloat16):
        inputs = inputs_of("ssd", (1, 200, 2, 32, 1, 16), dtype)
        inputs[1] *= scale
        check("ssd", inputs)


@pytest.mark.parametrize("wide", [pytest.param(i, marks=slow) for i in (0, 4, 5)])
def test_one_float32_factor_among_bfloat16_ones(wide):
    inputs = inputs_of("ssd", (1, 70, 2, 3, 1, 5), torch.bfloat16)
    inputs[wide] = inputs[wide].float()
    check("ssd", inputs)


@each_op
def test_a_line_of_nan_leaves_the_others_as_they_were(name):
    inputs = inputs_of(name, SMALL[name])
    grad = cases.grad_for(name, inputs)
    clean = cases.results(name, "triton", inputs, grad)
    for x in [*cases.tensors(inputs), grad]:
        if x.ndim > 2:
            x[0] = torch.nan
    for got, want in zip(cases.results(name, "triton", inputs, grad), clean, strict=True):
        assert got.ndim <= 2 or torch.equal(got[1:], want[1:])


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SMALL])
def test_many_lines_and_the_same_bits_twice(name):
    inputs = inputs_of(name, (20 if INTERPRETED else 70_001, *SMALL[name][1:]))
    check(name, inputs, tolerance=2e-4)  # A parameter's gradient sums half a million steps.
    grad = cases.grad_for(name, inputs)
    first, second = (cases.results(name, "triton", inputs, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SMALL])
def test_a_long_line(name):
    inputs = inputs_of(name, (1, 300 if INTERPRETED else 2048, *SMALL[name][2:]))
    check(name, inputs, tolerance=None if INTERPRETED else 2048 * 2**-23)  # a rounding per step


@pytest.mark.full
@each_op
@pytest.mark.parametrize("seed", range(6))
def test_random_sizes(name, seed):
    pick = random.Random(seed).randint
    M, L, G, N = pick(1, 3), pick(1, 140), pick(1, 3), pick(1, 40)
    sizes = {
        "causal_conv": (M, L, pick(1, 140), pick(1, 8)),
        "gated_norm": (M, L, G, pick(2, 140)),
        "norm_rotate": (M, L, G, N + 1, G * pick(1, 3), pick(0, N // 2)),
        "selective_scan": (M, L, pick(1, 40), N),
        "ssd": (M, L, G * pick(1, 3), pick(1, 40), G, N),
        "long_conv": (M, min(L, 128), pick(1, 80), pick(0, 1)),
        "rotary": (M, L, G, N),
        "mamba1_inner": (M, L, pick(1, 40), pick(1, 8), G, N, pick(0, 7)),
        "mamba2_inner": (M, L, G * pick(2, 3), pick(1, 40), G, N, pick(1, 8), pick(0, 7)),
        "mamba3_inner": (M, L, G * pick(1, 3), pick(1, 40), G, N + 1, pick(0, N // 2), pick(0, 7)),
    }
    check(name, inputs_of(name, sizes[name]))


@pytest.mark.parametrize(
    ("name", "sizes", "reason"),
    [
        ("causal_conv", (1, 1, 1, 9), "up to 8 taps, not 9"),
        ("gated_norm", (1, 1, 1, 8193), "up to 8192 channels a group, not 8193"),
        ("norm_rotate", (1, 1, 1, 1025, 1, 1), "up to 1024 states, not 1025"),
        ("selective_scan", (1, 1, 1, 257), "up to 256 states, not 257"),
        ("mamba1_inner", (1, 1, 1, 4, 1, 257, 0), "up to 256 states, not 257"),
        ("mamba2_inner", (1, 1, 1, 1, 1, 1, 9, 0), "up to 8 taps, not 9"),
        ("mamba2_inner", (1, 1, 1, 8193, 1, 1, 4, 0), "8192 channels a group, not 8193"),
        ("mamba3_inner", (1, 1, 1, 1, 1, 1025, 1, 0), "up to 1024 states, not 1025"),
    ],
)
def test_sizes_past_a_limit_are_declined_by_name(name, sizes, reason):
    shapes = tuple(x.shape for x in cases.tensors(inputs_of(name, sizes)))
    with pytest.raises(RuntimeError, match=reason):
        OPS[name].choose("triton", DEVICE, torch.float32, shapes)


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SMALL])
def test_opcheck(name, monkeypatch):
    monkeypatch.undo()  # Tracing would record the filling of buffers.
    cases.check_registration(name, "triton", inputs_of(name, SMALL[name]))


@pytest.mark.parametrize("used", ["everything", "norm", "add", "move"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_add_norm(used, dtype, monkeypatch):
    monkeypatch.setattr(backend_of("add_norm"), "BUSY_WARPS", 8)  # Each worker takes two turns.
    check_add_norm("triton", used, 101, 19, dtype, DEVICE)
