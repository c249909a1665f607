from functools import partial

import pytest
import torch
from torch import nn

import td_core as td
from td_core import schema

LATTICE = {"shape": [3, 2], "names": ["a", "b"], "time": True}


@td.register("mixer", "test_running_sum")
class RunningSum(nn.Module):
    causal = True

    def __init__(self, d_model, gain=1.0):
        super().__init__()
        self.linear, self.gain = nn.Linear(d_model, d_model), gain

    def forward(self, x):
        return self.gain * self.linear(x).cumsum(1)


@td.register("method", "test_repeated")
def repeated(mixer, plan, lattice, d_model, times=2):
    return td.axial_scan(mixer, plan * times, lattice, d_model)


def reloaded(model, folder):
    td.save(model, folder / "m.safetensors")
    twin = td.load(folder / "m.safetensors")
    x = torch.randn(2, 4, 3, 2, 4)
    assert torch.equal(twin(x), model(x))
    return twin


def test_own_mixer_and_method_in_a_config(tmp_path):
    spec = {"kind": "axial_scan", "d_model": 4, "n_layers": 6, "lattice": LATTICE}
    spec["mixer"] = {"kind": "test_running_sum", "gain": 0.5}
    spec["nd_method"] = {"kind": "test_repeated", "times": 3}
    twin = reloaded(td.build({"model": spec}), tmp_path)
    assert [branch.mixer.gain for branch in twin.stack.branches] == [0.5] * 18
    assert "test_running_sum" in td.kinds("mixer")


@pytest.mark.parametrize(
    ("mixer", "distinct"),
    [
        (lambda: partial(RunningSum, gain=0.25), 6),
        (lambda: partial(td.mixers.Mamba2Mixer, d_model=4, d_state=3), 6),
        (lambda: lambda: td.mixers.S5Mixer(4, 6), 6),
        (lambda: td.mixers.GRUMixer, 6),
        (lambda: td.mixers.GRUMixer(4), 1),
    ],
)
def test_every_way_to_give_a_mixer_saves(mixer, distinct, tmp_path):
    twin = reloaded(td.AxialScan(4, 6, LATTICE, mixer=mixer()), tmp_path)
    assert len({id(branch.mixer) for branch in twin.stack.branches}) == distinct


def test_what_a_file_cannot_name_is_refused():
    sizes = iter(range(2, 20, 2))
    for options, message in (
        ({"mixer": lambda: td.mixers.S5Mixer(4, next(sizes))}, "varies"),
        ({"mixer": lambda: RunningSum(4)}, "arguments of this RunningSum are not known"),
        ({"mixer": "gru", "nd_method": lambda *a: td.axial_scan(*a)}, "not registered"),
    ):
        with pytest.raises(ValueError, match=message):
            td.to_config(td.AxialScan(4, 6, LATTICE, **options))


def test_a_taken_name_is_refused():
    with pytest.raises(ValueError, match="already registered"):
        td.register("mixer", "gru")(RunningSum)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "mamba_n"}, "Did you mean 'mamba_nd'"),
        ({"d_sate": 4}, r"model\.d_sate.*'d_state'"),
        ({"d_state": "big"}, r"model\.d_state must be a whole number"),
        ({"d_model": True}, r"model\.d_model must be a whole number"),
        ({"absent": "skp"}, r"model\.absent.*'skip'"),
        ({"lattice": {"shape": [2], "nams": ["a"]}}, r"model\.lattice\.nams.*'names'"),
        ({"plan": {"type": "cyclic", "bidirectonal": True}}, r"model\.plan\.bidirectonal"),
        ({"plan": {"steps": ["a"], "type": "paired"}}, r"model\.plan\.type"),
        ({"nd_method": {"kind": "cafa", "heads": 2}}, r"model\.nd_method\.heads.*'n_heads'"),
        ({"kind": "axial_scan", "mixer": {"kind": "s4", "state": 2}}, r"model\.mixer\.state"),
    ],
)
def test_config_mistakes_are_named_with_their_path(options, message):
    with pytest.raises(ValueError, match=message):
        td.build({"model": {"kind": "mamba", "lattice": LATTICE, "n_layers": 6, **options}})


def test_a_fixed_tuple_is_read_item_by_item():
    assert schema.parse(tuple[int, str], [1, "a"], "pair") == (1, "a")
    assert schema.parse(tuple, [1, "a"], "pair") == (1, "a")
    with pytest.raises(ValueError, match="pair must be a list of 2"):
        schema.parse(tuple[int, int], [1, 2, 3], "pair")
