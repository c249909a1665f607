"""The Triton kernels of the mixers' ops, against their references."""

import random

import pytest
import torch

from td_core.ops.dispatch import OPS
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
    *[pytest.param("ssd", (2, L, 4, 37, 2, 33), marks=slow) for L in (17, 33, 96, 97, 128, 131)],
    pytest.param("selective_scan", (2, 197, 37, 16), marks=slow),
    pytest.param("ssd", (2, 257, 4, 64, 2, 128), marks=slow),
]
each_op = pytest.mark.parametrize("name", SMALL)


def backend_of(name):
    return OPS[name].module("triton")


@each_op
def test_the_dispatcher_takes_it(name):
    inputs = inputs_of(name, SMALL[name], torch.bfloat16)
    dtypes, shapes = zip(*[(x.dtype, x.shape) for x in inputs], strict=True)
    assert OPS[name].declines("triton", DEVICE, dtypes, shapes) is None


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SMALL])
def test_the_fixed_input_and_long_lines_pass_the_first_use_comparison(name):
    shapes = tuple(x.shape for x in inputs_of(name, (1, 99, *SMALL[name][2:])))
    assert OPS[name].declines("triton", DEVICE, torch.float32) is None
    assert OPS[name].declines("triton", DEVICE, torch.float16, shapes) is None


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
        order = list(range(x.ndim))[::-1]
        return torch.stack([x.permute(order)] * 2, -1)[..., 1].permute(order)

    inputs = inputs_of(name, SMALL[name])
    grad = torch.ones((), device=DEVICE).expand(OPS[name].shape(*inputs))
    got = cases.results(name, "triton", [scattered(x) for x in inputs], grad)
    want = cases.results(name, "reference", [x.double() for x in inputs], grad.double())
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
    for x in [*inputs, grad]:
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
    }
    check(name, inputs_of(name, sizes[name]))


@pytest.mark.parametrize(
    ("name", "sizes", "reason"),
    [
        ("causal_conv", (1, 1, 1, 9), "up to 8 taps, not 9"),
        ("gated_norm", (1, 1, 1, 8193), "up to 8192 channels a group, not 8193"),
        ("norm_rotate", (1, 1, 1, 1025, 1, 1), "up to 1024 states, not 1025"),
        ("selective_scan", (1, 1, 1, 257), "up to 256 states, not 257"),
    ],
)
def test_sizes_past_a_limit_are_declined_by_name(name, sizes, reason):
    shapes = tuple(x.shape for x in inputs_of(name, sizes))
    with pytest.raises(RuntimeError, match=reason):
        OPS[name].choose("triton", DEVICE, torch.float32, shapes)


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SMALL])
def test_opcheck(name, monkeypatch):
    monkeypatch.undo()  # Tracing would record the filling of buffers.
    inputs = [x.requires_grad_() for x in inputs_of(name, SMALL[name])]
    outcome = torch.library.opcheck(getattr(torch.ops.td, name).default, (inputs, "triton"))
    assert set(outcome.values()) == {"SUCCESS"}
