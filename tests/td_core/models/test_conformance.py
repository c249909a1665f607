"""The invariants over the whole family. ``--full`` runs every check on every member and rank."""

import pytest
import torch

import td_core as td
from td_core.testing import CHECKS, check_block
from tests.td_core.models.family import MEMBERS, METHODS, MODELS, factory

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")

# Each model and each method at least once.
SOME = ["{}-{}-{}".format(name, *METHODS[i % len(METHODS)]) for i, name in enumerate(MODELS)] + [
    "s4_nd",
    "axial_kernel",
    "folded",
]
GEOMETRY = CHECKS[: CHECKS.index("gradients")]


def assert_conforms(report, member, checks):
    expected = set(checks) - ({"inserted_cells"} if "skip" not in member else set())
    expected -= {"padding"} if member == "folded" else set()  # It refuses any.
    assert set(report.passed) == expected, report


def test_the_family_is_complete():
    ours = [k for k in td.kinds() + td.kinds("method") if not k.startswith("test_")]
    assert set(ours) == {
        s[key] for s in MEMBERS.values() for key in ("kind", "nd_method") if key in s
    }


@pytest.mark.parametrize("member", sorted(MEMBERS.keys() - SOME))
def test_nothing_leaks(member):
    checks = ("absent_cells", "causal_time", "receptive_field", "stepping")
    assert_conforms(
        check_block(factory(member), ranks=[2], d_model=4, checks=checks), member, checks
    )


@pytest.mark.parametrize("member", SOME)
def test_ranks_0_to_2(member):
    checks = CHECKS[: CHECKS.index("compilation")]
    report = check_block(factory(member), ranks=[2, 0, 1], d_model=4, checks=checks)
    assert_conforms(report, member, checks)


@pytest.mark.parametrize(
    "member", ["gru-axial_scan-skip", pytest.param("axial_kernel", marks=pytest.mark.full)]
)
def test_ranks_3_to_6(member):
    report = check_block(
        factory(member, n_layers=7), ranks=[3, 4, 5, 6], d_model=4, checks=GEOMETRY
    )
    assert_conforms(report, member, GEOMETRY)


@pytest.mark.parametrize("member", ["mamba_nd-axial_scan-skip", "transformer-cafa-zero"])
def test_compiles_in_one_graph(member):
    with td.use_backend("torch"):  # The inductor test has the fused backends.
        report = check_block(factory(member, n_layers=2), ranks=[1], checks=["compilation"])
    assert report.passed == ["compilation"], report


@pytest.mark.full
def test_compiles_with_inductor():
    build = factory("mamba3-axial_scan-zero", n_layers=1)
    report = check_block(build, ranks=[0], checks=["compilation"], compile_backend="inductor")
    assert report.passed == ["compilation"], report


@pytest.mark.parametrize("member", ["gru-flatten-skip", "s4d-cafa-zero", "s4_nd"])
def test_mlp_dropout_and_checkpointing(member):
    lattice = td.Lattice((3, 2), valid=[[1, 0], [1, 1], [0, 1]], time=True)
    x, mask = torch.randn(2, 3, 3, 2, 4), torch.rand(2, 3, 3, 2) < 0.8
    grads = []
    for checkpoint in (False, True):
        torch.manual_seed(0)
        model = factory(member, mlp_ratio=1.5, dropout=0.3, checkpoint=checkpoint)(lattice, 4)
        grads.append(torch.autograd.grad(model(x, mask).square().sum(), [*model.parameters()]))
    torch.testing.assert_close(*grads, atol=0, rtol=0)
    assert not torch.equal(model(x), model(x)) and torch.equal(model.eval()(x), model(x))


@pytest.mark.parametrize("member", SOME)
def test_gradcheck(member):
    model = factory(member)(td.Lattice((2, 2), valid=[[1, 1], [0, 1]], time=True), 4).double()
    x = torch.randn(1, 3, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model, x, fast_mode=True)


def test_s4nd_stays_finite_on_large_inputs_in_bf16():
    model = td.S4ND(8, 2, td.Lattice((20, 20, 10)))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(100 * torch.randn(1, 20, 20, 10, 8)).square().mean()
    assert loss.isfinite()
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, [*model.parameters()]))


@pytest.mark.full
@pytest.mark.parametrize("member", MEMBERS)
def test_everything(member):
    # The family's TCN sees one cell back, too few for the learning task.
    extra = {"levels": 2} if member.startswith("tcn") else {}
    if member == "folded":  # An `across` layer moves along one axis, and the task needs two moves.
        extra = {"order": ["steps", "across"]}
    assert_conforms(check_block(factory(member, **extra)), member, CHECKS)


@pytest.mark.full
@pytest.mark.parametrize("member", SOME)
def test_inductor(member):
    build = factory(member, n_layers=2, mlp_ratio=1, checkpoint=True)
    report = check_block(build, ranks=[2], checks=["compilation"], compile_backend="inductor")
    assert report.passed == ["compilation"], report
