"""Each check must fail a block that breaks its invariant."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import td_core as td
from td_core import registry
from td_core.testing import CHECKS, check_block


class Sound(nn.Module):
    """A running sum over time of a linear map of each cell."""

    def __init__(self, lattice, d_model):
        super().__init__()
        self.lattice, self.linear = lattice, nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.mix(self.lattice.scatter(self.linear(self.lattice.gather(x))))

    def mix(self, y):
        return y.cumsum(1) if self.lattice.time else y


class Broadcasts(Sound):
    def forward(self, x):
        return self.linear(x)


class MixesSamples(Sound):
    def mix(self, y):
        return y + y.mean(0)


class MultipliesByTheMask(Sound):
    def forward(self, x):
        return self.linear(x) * self.lattice.mask()


class SelectsTooLate(Sound):
    def forward(self, x):
        return torch.where(self.lattice.mask(), self.linear(x), 0)


class IgnoresTheMask(Sound):
    def forward(self, x, mask=None):
        return super().forward(x)


class CountsPadding(Sound):
    def forward(self, x, mask=None, padded=False):
        return super().forward(x) / x.shape[1]


class CountsHoles(Sound):
    absent = "skip"

    def mix(self, y):
        return y * self.lattice.n_cells


class SweepsTheLastAxis(Sound):
    plan = td.ScanPlan.from_list(["axis_a"])

    def mix(self, y):
        return y.cumsum(-2)


class SeesTheFuture(Sound):
    def mix(self, y):
        return y - y.mean(1, keepdim=True)


class NormalisesByTheBatch(Sound):
    def mix(self, y):
        return y - y.mean() if self.training else y


class StepsWrongly(td.mixers.GRUMixer):
    def prefill(self, x):
        return self(x), "not a tensor"


def breaks_in_step(lattice, d_model):
    return td.AxialScan(d_model, 1, lattice, mixer=StepsWrongly)


class UnderstatesItsField(Sound):
    def receptive_field(self, cell):
        field = torch.zeros(cell[0] + 1, *self.lattice.shape, dtype=torch.bool)
        field[cell] = True
        return field


class OverstatesItsField(td.GRU):
    def __init__(self, lattice, d_model):
        super().__init__(d_model, 1, lattice)

    def receptive_field(self, cell, **options):
        return torch.ones_like(super().receptive_field(cell, **options))


class ForgetsItsState(Sound):
    def step(self, x_t, state):
        return self(x_t[:, None])[:, 0], state


class LearnsPositions(Sound):
    def __init__(self, lattice, d_model):
        super().__init__(lattice, d_model)
        self.positions = nn.Parameter(torch.zeros(lattice.shape))


class Detaches(Sound):
    def mix(self, y):
        return y * y.detach()


class Overflows(Sound):
    def mix(self, y):
        return y.exp()


class HoldsComplex(Sound):
    def __init__(self, lattice, d_model):
        super().__init__(lattice, d_model)
        self.register_buffer("poles", torch.ones(2, dtype=torch.complex64))


class ClosesOverWeights(Sound):
    def __init__(self, lattice, d_model):
        super().__init__(lattice, d_model)
        self.mix = lambda y: y + self.linear.bias


@dataclass(eq=False, repr=False)
class UnsavedBuffer(nn.Module):
    lattice: td.Lattice
    d_model: int

    def __post_init__(self):
        nn.Module.__init__(self)
        self.register_buffer("gain", torch.randn(self.d_model), persistent=False)

    def forward(self, x):
        return x * self.gain


class BranchesOnData(Sound):
    def mix(self, y):
        return y if y.sum() > 0 else -y


class DiffersWhenCompiled(Sound):
    def mix(self, y):
        return 2 * y if torch.compiler.is_compiling() else y


def omits_an_axis(lattice, d_model):
    return td.GRU(d_model, lattice=lattice, plan=["a+", "a-"])


BROKEN = [
    ("shapes", Broadcasts, "is accepted"),
    ("shapes", MixesSamples, "rest of the batch"),
    ("absent_cells", MultipliesByTheMask, "NaN in absent cells changes the output"),
    ("absent_cells", SelectsTooLate, "changes the gradient of linear.weight"),
    ("masked_cells", IgnoresTheMask, "not zero"),
    ("padding", CountsPadding, "padding changes"),
    ("inserted_cells", CountsHoles, "inserting"),
    ("permuted_axes", SweepsTheLastAxis, "order matters"),
    ("causal_time", SeesTheFuture, "later steps"),
    ("causal_time", NormalisesByTheBatch, "training mode"),
    ("stepping", breaks_in_step, "must be a tensor"),
    ("receptive_field", UnderstatesItsField, "outside the field"),
    ("receptive_field", OverstatesItsField, "too wide"),
    ("stepping", ForgetsItsState, "step 1"),
    ("any_size", LearnsPositions, "positions is"),
    ("gradients", LearnsPositions, "positions gets no gradient"),
    ("gradients", Detaches, "slope"),
    ("low_precision", Overflows, "not finite"),
    ("low_precision", HoldsComplex, "poles is complex"),
    ("copies", ClosesOverWeights, "pickle"),
    ("files", UnsavedBuffer, "another output"),
    ("compilation", BranchesOnData, "Data-dependent"),
    ("compilation", DiffersWhenCompiled, "the output differs"),
    ("learning", omits_an_axis, "guessing"),
]


def test_every_check_has_a_broken_block():
    assert {check for check, _, _ in BROKEN} == set(CHECKS)


@pytest.mark.parametrize(("check", "block", "finding"), BROKEN)
def test_a_broken_block_fails_its_check(check, block, finding, monkeypatch):
    # For this test alone: others expect every registered model to be sound.
    monkeypatch.setitem(registry._PARTS["model"], "test_unsaved_buffer", UnsavedBuffer)
    report = check_block(block, ranks=[2], checks=[check])
    assert not report and report.failed == [check]
    assert finding in report.results[check].detail


@pytest.mark.parametrize(
    ("model", "options", "learns"),
    [
        (td.GRU, {}, True),
        (td.S4D, {"d_state": 4}, True),
        (td.S5, {"d_state": 4}, True),
        (td.TCN, {"kernel_size": 3, "levels": 1}, True),
        (td.TCN, {"kernel_size": 2, "levels": 1}, False),
    ],
)
def test_a_plan_over_both_axes_learns_if_its_mixer_reaches_across(model, options, learns):
    def build(lattice, d_model):
        return model(d_model, lattice=lattice, plan=["a+", "b+"], **options)

    report = check_block(build, checks=["learning"])
    assert (report.passed if learns else report.failed) == ["learning"], report


def test_what_cannot_be_asked_shows_as_skipped():
    state = torch.get_rng_state()
    report = check_block(Sound, checks=set(CHECKS) - {"learning"})
    assert report, report
    assert {"stepping", "receptive_field", "files", "learning"} <= set(report.skipped)
    assert ["stepping", "skipped"] in [line.split()[:2] for line in str(report).splitlines()]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_factory_that_builds_nothing_does_not_pass():
    report = check_block(lambda lattice, d_model: td.GRU(-1))
    assert not report and "d_model" in str(report)


def test_the_callers_module_and_settings_are_left_alone():
    mixer = td.mixers.GRUMixer(8)
    before = copy.deepcopy(mixer.state_dict())
    checks = ["causal_time", "low_precision", "copies", "learning"]

    def build(lattice, d_model):
        return td.AxialScan(d_model, 3, lattice, mixer=mixer, dropout=0.1)

    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            report = check_block(build, ranks=[0], checks=checks)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert report.passed == checks, report
    torch.testing.assert_close(mixer.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("model", [td.Transformer, td.TCN, td.GRU])
@pytest.mark.parametrize("how", ["no parameter", "no gradient", "zero gradient"])
def test_a_frozen_block_does_not_learn(model, how, monkeypatch):
    # A head that trained would have read the value by now.
    monkeypatch.setattr("td_core.testing.numerics.LEARNING_STEPS", 40)

    def build(lattice, d_model):
        block = model(d_model, lattice=lattice, plan=["a+", "b+"])
        if how == "no gradient":
            block.register_forward_hook(lambda _, __, y: y.detach())
        for parameter in block.parameters():
            parameter.register_hook(torch.zeros_like)
        return block.requires_grad_(how != "no parameter")

    assert check_block(build, checks=["learning"]).failed == ["learning"]


class RunningMean(nn.Module):
    causal = True

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return self.linear(x).cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


class LooksAhead(RunningMean):
    def forward(self, x):
        return super().forward(x.flip(1))


@pytest.mark.parametrize("part", [RunningMean, td.mixers.GRUMixer, td.GRU])
def test_a_bare_mixer_or_backbone_class_is_checked(part):
    checks = ["shapes", "absent_cells", "causal_time"]
    assert check_block(part, ranks=[2], checks=checks).passed == checks


def test_a_bare_mixer_that_reads_the_future_fails():
    assert check_block(LooksAhead, ranks=[2], checks=["causal_time"]).failed == ["causal_time"]
