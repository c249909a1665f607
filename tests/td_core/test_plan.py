import warnings

import pytest

import td_core as td
from td_core import ScanPlan


@pytest.mark.parametrize(
    ("constructor", "axes", "expected"),
    [
        (ScanPlan.cyclic, "a b c", "a+ b+ c+ a- b- c-"),
        (ScanPlan.paired, "a b c", "a+ a- b+ b- c+ c-"),
        (ScanPlan.cyclic, "time a b", "time+ a+ b+ time+ a- b-"),
        (ScanPlan.paired, "time a b", "time+ a+ a- b+ b-"),
    ],
)
def test_the_two_rules(constructor, axes, expected):
    n = len(expected.split())
    with warnings.catch_warnings(action="error"):
        plan = constructor(axes.split(), n)
    assert str(plan) == expected
    assert constructor(axes.split(), 2 * n) == plan * 2 == plan + plan
    with pytest.warns(UserWarning, match=f"It takes {n} layers"):
        constructor(axes.split(), n - 1)


def test_time_is_reversed_only_by_name():
    axes = ("time", "a")
    assert str(ScanPlan.cyclic(axes, 4, bidirectional=False)) == "time+ a+ time+ a+"
    assert str(ScanPlan.cyclic(axes, 4, bidirectional=["time"])) == "time+ a+ time- a+"
    plan = ScanPlan.from_list(["time", "a+", ("b", True)])
    assert str(plan.flipped()) == "time+ a- b+"
    assert str(plan.flipped("time")) == "time- a+ b-"
    assert str(plan.reversed()) == "b- a+ time+"


def test_round_trip_with_awkward_names():
    plan = ScanPlan.from_list([("Na+", False), ("Cl-", False), ("two words", True)])
    assert ScanPlan.from_dict(plan.to_dict()) == plan
    assert len({plan, plan * 1}) == 1 and plan[1] == ("Cl-", False)


def test_coverage():
    lattice = td.Lattice((2, 2, 2), ("a", "b", "c"), time=True)
    coverage = ScanPlan.from_list(["time", "a", "a-", "b-"]).coverage(lattice)
    assert coverage == {"time": "forward", "a": "both", "b": "backward", "c": "none"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ScanPlan.from_list([]), "at least one step"),
        (lambda: ScanPlan.from_list([("a", "yes")]), "A step is"),
        (lambda: ScanPlan.cyclic(["a"], 0), "n_layers"),
        (lambda: ScanPlan.cyclic(["height"], 2, ["hieght"]), "Did you mean 'height'"),
        (lambda: ScanPlan.from_list(["z"]).coverage(td.Lattice((2,))), "'z'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
