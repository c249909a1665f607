"""The depth memory's Triton kernels: each against torch's, and a stack against the reference."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from td_core.ops.depth_window import depth_window, torch_backend
from tests.td_core.ops.cuda import cases
from tests.td_core.ops.cuda.cases import DEVICE, INTERPRETED, depth_calls, slow

pytest.importorskip("triton")
pytestmark = [*cases.on_device, pytest.mark.usefixtures("guarded")]


def check(calls):
    for name, arguments in calls:
        got = getattr(depth_window.module("triton"), name)(*arguments)
        exact = tree_map_only(torch.Tensor, torch.Tensor.double, arguments)
        got, want = tree_leaves(got), tree_leaves(getattr(torch_backend, name)(*exact))
        assert [t is None for t in got] == [t is None for t in want]
        got, want = ([t for t in results if t is not None] for results in (got, want))
        assert all(t.is_contiguous() for t in got)
        cases.assert_agree(got, want, cases.TOLERANCE[torch.float32])


def test_a_stack_agrees_with_the_reference():
    assert depth_window.error("triton", DEVICE) < cases.TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (11, 3, 19, 5), (5, 2, 131, 8), (2, 1, 67, 61)], ids=str
)
def test_edge_sizes(sizes):
    check(depth_calls(*sizes, terms=2))


def test_the_first_write_and_the_delta_rule():
    check(depth_calls(11, 3, 19, 5, terms=0, stored=False))


def test_a_window_too_long_for_one_launch(monkeypatch):
    monkeypatch.setattr(depth_window.module("triton"), "MOST_TERMS", 2)
    check(depth_calls(11, 3, 19, 5, terms=5))


@pytest.mark.parametrize("cells", [pytest.param(100 if INTERPRETED else 2_200_003, marks=slow)])
def test_more_programs_than_a_second_grid_dimension_takes(cells):
    check(depth_calls(cells, 1, 19, 5, terms=2))


@pytest.mark.parametrize(
    ("writes", "d", "G", "K", "rule"),
    [
        pytest.param(*case, marks=slow)
        for case in [(3, 6, 1, 1, "rls"), (6, 512, 8, 16, "rls"), (2, 16, 1, 8, "delta")]
    ],
)
def test_real_stacks_pass_the_first_use_comparison(writes, d, G, K, rule):
    shapes = ((writes, 2, d), (writes, 2, G, K, 32))
    assert depth_window.declines("triton", DEVICE, torch.float32, shapes, (rule, 4)) is None


def test_a_longer_key_is_declined_by_name():
    with pytest.raises(RuntimeError, match="key_dim of up to 64, not 65"):
        depth_window.choose("triton", DEVICE, torch.float32, ((3, 8), (2, 2, 1, 65, 32)))
