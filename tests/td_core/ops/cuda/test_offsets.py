"""Arrays of more than 2**31 values, whose offsets need 64 bits."""

import pytest
import torch

from td_core.ops.dispatch.backends import OPS
from tests.td_core.ops.cuda import cases
from tests.td_core.ops.cuda.cases import DEVICE, INTERPRETED, depth_calls, inputs_of

pytest.importorskip("triton")
pytestmark = cases.on_device
interpreter_only = pytest.mark.skipif(not INTERPRETED, reason="it traces Triton's interpreter")

# More rows than 32 bits count, so that every product overflows if it is narrow.
ROWS = 2**31 + 2**20


def one_turn_each(monkeypatch):
    """Or the last program would have millions."""
    for op in OPS.values():
        if "triton" in op.backends:
            monkeypatch.setattr(op.module("triton"), "BUSY_WARPS", 2**40, raising=False)


@pytest.fixture
def reached(monkeypatch):
    from tests.td_core.ops.cuda.interpreter import trace_addresses

    return trace_addresses(monkeypatch)


@interpreter_only
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("causal_conv", (ROWS // 4, 4, 19, 4)),
        ("gated_norm", (ROWS // 4, 4, 2, 19)),
        ("norm_rotate", (ROWS // 4, 4, 2, 11, 4, 3)),
        ("selective_scan", (ROWS // 8, 8, 19, 5)),
        ("ssd", (ROWS // 128, 128, 2, 19, 1, 19)),
        ("long_conv", (ROWS // 8, 8, 19, 1)),
        ("rotary", (ROWS // 4, 4, 2, 6)),
        ("mamba1_inner", (ROWS // 8, 8, 19, 4, 2, 5, 1)),
        ("mamba2_inner", (ROWS // 4, 4, 2, 3, 1, 5, 4, 1)),
        ("mamba3_inner", (ROWS // 4, 4, 2, 3, 1, 5, 2, 1)),
    ],
    ids=str,
)
def test_the_last_program_reaches_the_end(name, sizes, reached, monkeypatch):
    inputs = inputs_of(name, sizes, device="meta")
    one_turn_each(monkeypatch)
    monkeypatch.setattr(OPS["selective_scan"].module("triton"), "SHORTEST_SEGMENT", 4)
    cases.both_passes(name, inputs)
    if "inner" in name:  # Some of its kernels see only narrow arrays.
        assert min(reached) > 0.99 * ROWS * 4 and max(reached) > 0.99 * inputs[0].nbytes
    else:
        assert len(reached) >= 2 and min(reached) > 0.99 * inputs[0].nbytes


@interpreter_only
def test_the_last_cell_reaches_the_end(reached, monkeypatch):
    one_turn_each(monkeypatch)
    cases.add_norm_passes(ROWS, 19, device="meta")
    assert len(reached) == 2 and min(reached) > 0.99 * ROWS * 19 * 4


@interpreter_only
def test_the_last_unit_reaches_the_end(reached):
    for name, arguments in depth_calls(ROWS, 2, 19, 5, terms=1, device="meta"):
        getattr(OPS["depth_window"].module("triton"), name)(*arguments)
    assert len(reached) == 5 and min(reached) > 0.99 * ROWS * 2 * 5 * 4


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("causal_conv", (128, 4)),
        ("gated_norm", (1, 128)),
        pytest.param("selective_scan", (128, 4), marks=cases.slow),
        ("ssd", (2, 64, 1, 16)),
    ],
    ids=str,
)
def test_the_last_lines_of_a_huge_batch_equal_the_first(name, sizes):
    if not INTERPRETED and torch.cuda.mem_get_info(DEVICE)[0] < 48 * 2**30:
        pytest.skip("it needs 48 GiB of GPU memory")
    copies = 2 if INTERPRETED else 2**31 // (16 * 128) + 1
    line = inputs_of(name, (1, 16, *sizes), torch.bfloat16)
    inputs = [x.expand(copies, *x.shape[1:]).contiguous() if x.ndim > 2 else x for x in line]
    for result in cases.results(name, "triton", inputs, inputs[0]):
        assert result.ndim <= 2 or (result[0].any() and torch.equal(result[0], result[-1]))


@interpreter_only
def test_one_row_too_many_is_caught(guarded):
    backend, inputs = OPS["gated_norm"].module("triton"), inputs_of("gated_norm", (1, 3, 1, 5))
    with pytest.raises(Exception, match="out of bounds"):
        backend.forward(inputs[0], inputs[1][:, :2], inputs[2])
