"""Stages, local convolutions and drop path, on any backbone."""

import dataclasses
import itertools

import pytest
import torch

import td_core as td
from td_core.compose.convolution import GridConv
from td_core.models.stack import layers_in
from td_core.testing import CHECKS, check_block
from tests.td_core.models.family import factory

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")
GEOMETRY = set(CHECKS[: CHECKS.index("gradients")]) - {"inserted_cells"}
PYRAMID = {"kind": "pyramid", "coarser": [{"d_model": 4, "mlp_ratio": 1}]}


@pytest.mark.parametrize(
    "member, options, ranks",
    [
        ("gru-axial_scan-zero", {"stages": 3}, [2, 1, 4]),
        pytest.param(
            "mamba_nd-flatten-skip",
            {"stages": PYRAMID, "local_conv": 3},
            [2],
            marks=pytest.mark.full,
        ),
        ("s4_nd", {"stages": 2, "drop_path": 0.3, "n_layers": 1}, [2]),
        pytest.param("s4_nd", {"stages": 2, "drop_path": 0.3}, [3], marks=pytest.mark.full),
        ("axial_kernel", {"stages": PYRAMID}, [2]),
        ("tcn-axial_scan-zero", {"local_conv": 3, "n_layers": 2}, [2, 1, 5]),
    ],
)
def test_the_invariants_hold(member, options, ranks):
    checks = GEOMETRY | {"gradients", "low_precision", "copies", "files"}
    report = check_block(factory(member, **options), ranks=ranks, d_model=4, checks=checks)
    assert set(report.passed) == checks, report


def test_pooled_time_stays_causal():
    build = factory("gru-axial_scan-zero", stages={"count": 3, "pool": ["time"]})
    report = check_block(build, ranks=[0, 2], d_model=4, checks=GEOMETRY)
    assert set(report.passed) == GEOMETRY - {"stepping"}, report


@pytest.mark.full
def test_stages_compile_and_learn():
    build = factory("s4_nd", stages=2, local_conv=3)
    report = check_block(build, ranks=[2], checks=["compilation", "learning"])
    assert report.passed == ["compilation", "learning"], report


@pytest.mark.parametrize("pool", [["a"], ["a", "b"], ["time", "b"]])
def test_the_receptive_field_follows_the_pooling_exactly(pool):
    lattice = td.Lattice((7, 5), ("a", "b"), torch.arange(35).view(7, 5) % 6 != 3, time=True)
    options = {
        "plan": ["a+", "time+"],
        "kernel_size": 2,
        "levels": 1,
        "stages": {"pool": pool, "count": 2},
    }
    model = td.TCN(8, lattice=lattice, **options).double()
    x = torch.randn(16, 6, 7, 5, 8, dtype=torch.float64, requires_grad=True)
    (grad,) = torch.autograd.grad(model(x)[:, 4, 6, 2].square().sum(), x)
    field = model.receptive_field((4, 6, 2), n_steps=6)
    assert torch.equal(field, grad.abs().sum((0, -1)) > 0) and not field.all()


def test_a_periodic_axis_stays_periodic():
    lattice = td.Lattice((8, 3), ("lon", "lat"), periodic=["lon"])
    model = td.S4ND(4, 2, lattice, d_state=4, stages=3, local_conv=3).double()
    x = torch.randn(2, 8, 3, 4, dtype=torch.float64)
    torch.testing.assert_close(model(x.roll(4, 1)), model(x).roll(4, 1))


def test_sizes_from_the_input_give_what_a_lattice_does():
    sized, free = td.GRU(4, 4, td.Lattice((5, 6)), stages=3), td.GRU(4, 4, dim=2, stages=3)
    free.load_state_dict(sized.state_dict())
    x = torch.randn(2, 5, 6, 4)
    torch.testing.assert_close(free(x), sized(x))
    assert torch.equal(free.receptive_field((0, 0), shape=(5, 6)), sized.receptive_field((0, 0)))


def test_each_stage_has_its_own_options_and_keeps_them_in_a_file(tmp_path):
    stages = {"coarser": [{"n_layers": 6}, {"d_model": 12, "d_state": 2}]}
    model = td.MambaND(4, 4, td.Lattice((6, 5)), d_state=4, stages=stages)
    td.save(model, tmp_path / "u.safetensors")
    for twin in (model, td.load(tmp_path / "u.safetensors"), dataclasses.replace(model)):
        found = [
            (b.d_model, b.n_layers, b.d_state, b.lattice.shape)
            for b in twin.modules()
            if isinstance(b, td.MambaND)
        ]
        assert found == [(4, 4, 4, (6, 5)), (8, 6, 4, (3, 3)), (12, 6, 2, (2, 2))]


def test_the_depth_memory_and_checkpointing_work_through_stages():
    grads, x = [], torch.randn(2, 5, 4, 8, dtype=torch.float64)
    for reversible, checkpoint in ((False, False), (True, True)):
        torch.manual_seed(0)
        options = {"memory": {"reversible": reversible}, "checkpoint": checkpoint, "drop_path": 0.3}
        model = td.GRU(8, 4, td.Lattice((5, 4)), stages=2, **options).double()
        grads.append(torch.autograd.grad(model(x).square().sum(), [*model.parameters()]))
    torch.testing.assert_close(*grads)


def test_drop_path_rises_with_depth_and_drops_whole_samples():
    model = td.GRU(4, 2, td.Lattice((3,)), stages=2, drop_path=0.6)
    assert [layer.drop_path for layer in layers_in(model)] == pytest.approx([0, 0, 0.2, 0.4, 0.6])
    stack, x = td.Stack([torch.nn.Linear(4, 4)], 4, drop_path=0.25), torch.randn(400, 3, 4)
    added, usual = stack(x) - x, stack.eval()(x) - x
    kept = added.flatten(1).any(1)
    torch.testing.assert_close(added[kept], usual[kept] / 0.75)
    assert 0.68 < kept.float().mean() < 0.82


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_a_convolution_equals_the_sum_over_its_taps(rank):
    names, shape = "dbca"[:rank], (5, 4, 3, 2)[:rank]
    lattice = td.Lattice(shape, list(names), periodic=["b"] * (rank > 1))
    conv = GridConv(lattice, 2, 3, dict.fromkeys(names, 3), {"d": 2}).double()
    x = torch.randn(2, *shape, 2, dtype=torch.float64, requires_grad=True)
    want = conv.bias
    for taps in itertools.product(range(3), repeat=rank):
        moved = x.roll([1 - tap for tap in taps], list(range(1, rank + 1)))
        for axis, (name, tap) in enumerate(zip(names, taps, strict=True), 1):
            if name != "b" and tap != 1:
                moved = moved.index_fill(axis, torch.tensor(0 if tap == 0 else -1), 0)
        want = want + moved @ conv.weight[(..., *(taps[names.index(n)] for n in sorted(names)))].T
    both = [
        (y, *torch.autograd.grad(y.square().sum(), [x, conv.weight]))
        for y in (conv(x), want[:, ::2])
    ]
    torch.testing.assert_close(*both)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"stages": 1}, "count from 2"),
        ({"stages": {"count": 2, "pool": ["dim7"]}}, "axis in stages.pool"),
        ({"stages": {"coarser": [{"d_modle": 8}]}}, "stages.coarser.d_modle"),
        ({"local_conv": 2}, "odd"),
        ({"drop_path": 1.0}, "drop_path"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        td.GRU(4, 4, td.Lattice((4, 4)), **options)
