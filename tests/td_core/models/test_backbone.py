import dataclasses
import pickle

import pytest
import torch
from torch import nn

import td_core as td
from tests.td_core.models.family import MODELS, factory

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")
GRID = td.Lattice((3, 4), ("row", "column"))


@pytest.mark.parametrize("name", MODELS)
def test_one_layer_is_its_mixer_in_a_norm_and_a_residual(name):
    model = factory(f"{name}-axial_scan-zero", n_layers=1, mlp_ratio=0)(td.Lattice((7,)), 4)
    (layer,), x = model.stack.layers, torch.randn(2, 7, 4)
    assert torch.equal(model(x), x + layer.branch.mixer(layer.norm(x)))


@pytest.mark.parametrize(
    ("model", "mixer"),
    [
        (td.LSTM, "LSTMMixer"),
        (td.GRU, "GRUMixer"),
        (td.Transformer, "AttentionMixer"),
        (td.TCN, "TCNMixer"),
        (td.S4, "S4Mixer"),
        (td.S4D, "S4DMixer"),
        (td.S5, "S5Mixer"),
        (td.Mamba, "MambaMixer"),
        (td.MambaND, "Mamba2Mixer"),
    ],
)
def test_a_class_is_what_its_name_says(model, mixer):
    built = model(8, 2)
    assert {type(branch.mixer).__name__ for branch in built.stack.branches} == {mixer}
    assert built.mlp_ratio == (4 if model is td.Transformer else 0)
    assert built(torch.randn(2, 5, 8)).shape == (2, 5, 8)


@pytest.mark.parametrize(
    "member", ["s4-flatten-zero", "gru-cafa-zero", "tcn-axial_scan-skip", "s4_nd"]
)
def test_rank_only_models_take_their_sizes_from_the_input(member):
    model = factory(member, dim=2, time=True)(None, 4)
    for shape in ((3, 2), (1, 5)):
        sized = factory(member)(td.Lattice(shape, time=True), 4)
        sized.load_state_dict(model.state_dict())
        x, mask = torch.randn(2, 3, *shape, 4), torch.rand(2, 3, *shape) < 0.8
        assert torch.equal(model(x, mask), sized(x, mask))
        assert torch.equal(model.step(x[:, 0])[0], sized.step(x[:, 0])[0])
        cell = (1, 0, 1)
        assert torch.equal(model.receptive_field(cell, shape=shape), sized.receptive_field(cell))


@pytest.mark.parametrize(
    "member", ["gru-axial_scan-zero", "s5-flatten-skip", "gru-cafa-zero", "s4_nd"]
)
def test_a_mask_equals_a_sparse_lattice(member):
    valid = torch.rand(3, 4) < 0.6
    dense = factory(member)(td.Lattice((3, 4), time=True), 4)
    sparse = dataclasses.replace(dense, lattice=td.Lattice((3, 4), valid=valid))
    sparse.load_state_dict(dense.state_dict())
    x = torch.randn(2, 3, 3, 4, 4)
    torch.testing.assert_close(dense(x, valid.expand(2, 3, 3, 4)), sparse(x))


@pytest.mark.parametrize(
    ("model", "n_layers", "method"),
    [
        (td.GRU, 6, None),
        (td.MambaND, 5, None),
        (td.Transformer, 3, None),
        (td.GRU, 2, td.cafa),
        (td.GRU, 3, td.axial_attention),
        (td.S4ND, 1, None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_default_plan_joins_all_cells(model, n_layers, method):
    built = model(4, n_layers, GRID, time=True, nd_method=method)
    assert all(built.receptive_field((2, *cell)).all() for cell in GRID.coords.tolist())


def test_receptive_field_by_label_and_layer():
    lattice = td.Lattice((2, 3), ("s", "p"), [[1, 0, 1], [1, 1, 1]], True, {"p": list("xyz")})
    model = td.GRU(4, lattice=lattice, plan=["p+", "s+"])
    assert model.receptive_field({"p": "z", "s": 1}, n_layers=1).int().tolist() == [
        [0] * 3,
        [1] * 3,
    ]
    assert model.receptive_field((1, "y"), packed=True).int().tolist() == [0, 0, 1, 1, 0]
    with pytest.raises(ValueError, match="absent"):
        model.receptive_field((0, "y"))


class MeanOfCells(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.linear = nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.linear(x + x.mean(-2, keepdim=True))


def pooling(mixer, plan, lattice, d_model):
    along_time = td.ScanPlan.from_list(["time"])
    return [
        td.axial_scan(mixer, along_time, lattice, d_model)[0]
        if axis == "time"
        else MeanOfCells(d_model)
        for axis, _ in plan
    ]


def test_a_users_method_stands_level_with_ours():
    def build(lattice, d_model):
        return td.GRU(d_model, 2, lattice, nd_method=pooling, mlp_ratio=1, checkpoint=True)

    checks = set(td.testing.CHECKS) - {"compilation"}
    report = td.testing.check_block(build, ranks=[2], checks=checks)
    assert set(report.passed) == checks - {"files", "inserted_cells", "padding"}, report
    with pytest.raises(ValueError, match="MeanOfCells does not declare `takes_padded"):
        build(td.Lattice((3,), time=True), 4)(torch.ones(1, 2, 3, 4), padded=True)


def test_a_lambda_factory_does_not_stop_pickle():
    model, x = td.AxialScan(4, 2, mixer=lambda: td.mixers.GRUMixer(4)), torch.randn(1, 3, 4)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize(
    "member", [f"{name}-axial_scan-zero" for name in MODELS] + ["s4_nd", "gru-cafa-zero"]
)
def test_an_empty_batch(member):
    x = torch.randn(0, 2, 3, 4, 4)
    assert factory(member)(GRID.with_time(), 4)(x).shape == x.shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: td.GRU(4, 2, layers=2), "not both"),
        (lambda: td.GRU(4, 0), "n_layers"),
        (lambda: td.GRU(4, 3, GRID, plan=["row"]), "the plan has 1 steps"),
        (lambda: td.GRU(4, lattice=GRID, plan=["time"]), "'time'"),
        (lambda: td.GRU(4, lattice=GRID, dim=3), "dim=3"),
        (lambda: td.GRU(4, lattice=GRID.with_time(), time=False), "time=False"),
        (lambda: td.GRU(4, time=False), "no axis"),
        (lambda: td.GRU(4, dropout=1), "dropout"),
        (lambda: td.GRU(4, mlp_ratio=-1), "mlp_ratio"),
        (lambda: td.GRU(4, absent="drop"), "absent"),
        (lambda: td.GRU(4, dim=2, time=True, nd_method=pooling), "takes_shape"),
        (lambda: td.GRU(4, lattice=GRID, time=True, nd_method=td.cafa, absent="skip"), "skip"),
        (lambda: td.LSTM(4, lattice=GRID, nd_method=td.cafa), "would never run"),
        (lambda: td.LSTM(4, lattice=GRID, nd_method=td.axial_attention), "would never run"),
        (lambda: td.AxialKernel(4, lattice=GRID, time=True), "needs mixer="),
        (lambda: td.AxialScan(4, mixer=td.mixers.GRUMixer(8)), "d_model=8"),
        (lambda: td.S4ND(4, lattice=GRID, plan="paired"), "no plan"),
        (lambda: td.S4ND(4, lattice=GRID, absent="skip"), "skip"),
        (lambda: td.S4ND(4, lattice=GRID, step_scale={"rwo": 2}), "Did you mean 'row'"),
        (lambda: td.Mamba(4, headdim=2), "version 1 has no option headdim"),
        (lambda: td.Mamba(4, version=3, d_conv=2), "version 3 has no option d_conv"),
        (lambda: td.Transformer(6, n_heads=4), "must divide"),
    ],
)
def test_every_argument_takes_effect_or_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("shape", "mask", "message"),
    [
        ((2, 4, 3, 8), None, "Axis 'row' has size 4"),
        ((2, 3, 1, 8), None, "Axis 'column' has size 1"),
        ((2, 3, 4, 7), None, "d_model is 8"),
        ((2, 11, 8), None, "11 cells"),
        ((2, 5, 3, 4, 8), None, "5 dimensions"),
        ((2, 3, 4, 8), torch.ones(3, 4, dtype=torch.bool), "mask must be"),
        ((2, 3, 4, 8), torch.ones(2, 3, 4), "mask must be booleans"),
    ],
)
def test_a_wrong_input_is_refused_first(shape, mask, message):
    with pytest.raises(ValueError, match=message):
        td.GRU(8, 4, GRID)(torch.zeros(shape), mask)


@pytest.mark.parametrize(
    ("model", "options", "plan"),
    [
        (td.MambaND, {}, "time+ row+ row- column+ column-"),
        (td.GRU, {}, "time+ row+ column+ time+ row- column-"),
        (td.Transformer, {}, "time+ row+ column+ time+"),
        (td.GRU, {"nd_method": "cafa"}, "time+ row+ time+ row+"),
        (td.GRU, {"plan": ["row+"]}, "row+"),
    ],
)
def test_auto_depth_makes_every_sweep_in_at_least_four_layers(model, options, plan):
    built = model(8, "auto", GRID, time=True, **options)
    assert str(built.plan) == plan and built.n_layers == len(plan.split())
