import json
from dataclasses import dataclass

import pytest
import torch
import yaml
from torch import nn

from td_core import registry
from td_core.config import build, build_from_yaml, to_config
from td_core.heads.readouts import Readout
from td_core.lattice import Lattice
from td_core.pipeline.model import Model
from tests.td_core.pipeline.whole import COVARIATES, FORECAST, SPARSE, config


def test_model_alone_is_a_backbone_and_any_other_key_makes_it_whole():
    spec = {"kind": "gru", "d_model": 8, "lattice": {"shape": [3]}, "time": True}
    assert build({"model": spec})(torch.ones(1, 2, 3, 8)).shape == (1, 2, 3, 8)
    model = build({"model": spec, "features": {"values": 2, "outputs": ["a", "b", "c"]}})
    assert isinstance(model, Model) and model(torch.ones(1, 2, 3, 2)).shape == (1, 2, 3, 3)


def test_a_config_round_trips_through_text_with_the_data_lattice(tmp_path):
    patch = {"kind": "patch", "size": {"item": 2, "time": 3}}
    model = build(config(FORECAST, patch, calendar=["day"], **COVARIATES))
    plain = to_config(model)
    assert model.lattice == SPARSE and model.backbone.lattice.shape == (3, 3)
    assert json.loads(json.dumps(plain)) == plain
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(plain))
    assert to_config(build_from_yaml(tmp_path / "m.yaml")) == plain


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"redout": "pool"}, "Unknown key redout.*Did you mean 'readout'"),
        ({"readout": "pol"}, "readout.kind.*Did you mean 'pool'"),
        ({"readout": {**FORECAST, "horizn": 2}}, "readout.horizn.*Did you mean 'horizon'"),
        ({"readout": {**FORECAST, "season": 7}}, "shorter than season"),
        ({"readout": {**FORECAST, "quantiles": [0.1, 0.9]}}, "include 0.5"),
        ({"readout": "impute", "features": {"outputs": 2}}, "remove features.outputs"),
        ({"encoder": {"kind": "patch"}}, "encoder.size is missing"),
        ({"encoder": {"kind": "linear", "d_model": 4}}, "encoder.d_model follows"),
        ({"features": {"center": True}}, "features.center.*Did you mean 'centre'"),
        ({"features": {"categories": {"x": ["a"]}}}, "covariate in features.categories"),
        ({"features": {"values": 0}}, "features.values"),
        ({"model": {"kind": "gru", "d_modle": 8}}, "model.d_modle.*Did you mean 'd_model'"),
        ({"model": {"kind": "gru", "dim": 2}}, "give model.lattice"),
        ({"model": {"kind": "gru", "lattice": {"shape": [2]}}, "readout": FORECAST}, "time axis"),
        ({"version": 99}, "Upgrade"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        build(config() | change)


def test_options_along_time_need_time():
    with pytest.raises(ValueError, match=r"features\.centre works along time"):
        build(config(lattice=Lattice((3,)), centre=True))


def test_yaml_is_read_as_people_type_it(tmp_path):
    path = tmp_path / "m.yaml"
    path.write_bytes(b"\xef\xbb\xbfmodel:\r\n  kind: gru\r\n  dropout: 1e-1\r\n")
    assert to_config(build_from_yaml(path))["model"]["dropout"] == 0.1
    for text, message in [
        ("model:\n  kind: gru\n  kind: lstm", "line 3.*'kind' is given twice"),
        ("model: {kind: gru", "not valid YAML"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        ("", "mapping with the key 'model'"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            build_from_yaml(path)


def test_an_encoder_and_a_readout_of_ones_own(monkeypatch):
    @dataclass(eq=False, repr=False)
    class Widen(nn.Module):
        in_features: int
        d_model: int
        lattice: Lattice

        def __post_init__(self):
            nn.Module.__init__(self)

        def forward(self, x):
            return nn.functional.pad(x, (0, self.d_model - self.in_features))

    class First(Readout):
        def forward(self, hidden, window):
            return self.norm(hidden)[..., :1]

    monkeypatch.setitem(registry._PARTS["encoder"], "widen", Widen)
    monkeypatch.setitem(registry._PARTS["readout"], "first", First)
    model = build(to_config(build(config("first", "widen"))))
    assert model(torch.ones(1, 2, 3, 5, 1)).shape == (1, 2, 3, 5, 1)
