"""Whole models on samples of any size, with uneven steps, and with more axes than they had."""

import pytest
import torch

import td_core as td
from td_core.lattice.padding import resized
from td_core.pipeline.inflation import inflated
from td_core.pipeline.weight_transfer import transfer
from tests.td_core.models.family import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")
CONV = {"kind": "conv", "size": {"h": 4, "w": 2}, "channels": [3, 3]}
PATCH = {"kind": "patch", "size": {"h": 2, "w": 3}}


def model_of(shape, names, backbone, encoder="linear", readout="pool", **features):
    spec = {"d_model": 4, "lattice": td.Lattice(shape, list(names))} | backbone
    features = {"values": 2, "outputs": 3} | features
    model = td.build({"model": spec, "encoder": encoder, "readout": readout, "features": features})
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model.double()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "backbone, encoder, readout, features",
    [
        ({"kind": "mamba_nd", "d_state": 2, "stages": 2}, CONV, "per_cell", {"scale": "sample"}),
        ({"kind": "gru", "local_conv": 3}, PATCH, "pool", {}),
        ({"kind": "s4_nd", "d_state": 2}, "linear", "cross_attention", {}),
    ],
)
def test_an_answer_depends_on_neither_padding_nor_batch(
    backbone, encoder, readout, features, training
):
    model = model_of((6, 6), "hw", backbone, encoder, readout, padded=True, **features).train(
        training
    )
    samples = [torch.randn(1, *size, 2, dtype=torch.float64) for size in ((5, 7), (35, 2), (1, 1))]
    together = model(torch.cat([resized(x, (36, 9), torch.nan) for x in samples]))
    for x, y in zip(samples, together.split(1), strict=True):
        torch.testing.assert_close(resized(y, x.shape[1:3], 0) if y.ndim > 2 else y, model(x))


def test_tiles_follow_each_samples_own_size(tmp_path):
    options = {"padded": True, "crop": {"h": 4}}
    model = model_of(
        (6, 3), "hw", {"kind": "gru"}, {"kind": "linear", "embed": False}, "per_cell", **options
    )
    td.save(model, tmp_path / "m.safetensors")
    model, x = td.load(tmp_path / "m.safetensors").eval(), torch.randn(2, 11, 3, 2).double()
    x[0, 7:] = torch.nan
    torch.testing.assert_close(model(x)[:1, :7], model(x[:1, :7]))


def test_a_sample_is_scaled_by_itself():
    model, x = model_of((4,), "h", {"kind": "gru"}, scale="sample"), torch.randn(2, 4, 2).double()
    torch.testing.assert_close(model(x * torch.tensor([[[1e4]], [[0.01]]]) + 7), model(x))


@pytest.mark.parametrize("name", ["mamba", "mamba_nd", "mamba3", "s4", "s4d", "s5"])
def test_gaps_scale_the_step_of_a_state_space(name):
    spec = {"kind": name, "d_model": 4, "n_layers": 2, "lattice": td.Lattice((6,))} | MODELS[name]
    model, x = td.build({"model": spec}).double(), torch.randn(2, 6, 4, dtype=torch.float64)
    ones = torch.ones(2, 6, dtype=torch.float64)
    torch.testing.assert_close(model(x, gaps=ones), model(x))
    if name.startswith("s"):
        coarse = td.build({"model": spec | {"step_scale": 3.0, "plan": ["dim0+"] * 2}}).double()
        forward = td.build({"model": spec | {"plan": ["dim0+"] * 2}}).double()
        forward.load_state_dict(coarse.state_dict())
        torch.testing.assert_close(forward(x, gaps=3 * ones), coarse(x))
    # Read backward, a sequence has the same gaps between its steps.
    mirror = td.build({"model": spec | {"plan": model.plan.flipped().to_dict()}}).double()
    mirror.load_state_dict(model.state_dict())
    gaps = torch.cat([ones[:, :1], 0.1 + 5 * torch.rand(2, 5)], 1)
    backward = mirror(x.flip(1), gaps=gaps.flip(1).roll(1, 1)).flip(1)
    torch.testing.assert_close(model(x, gaps=gaps), backward)
    assert not torch.allclose(model(x, gaps=gaps), model(x))


@pytest.mark.parametrize("names", ["dhw", "hwd", "wdh"])
@pytest.mark.parametrize(
    "encoder, backbone", [(PATCH, {}), (CONV, {"stages": 2, "local_conv": 3, "mlp_ratio": 1})]
)
def test_a_still_clip_is_answered_as_its_picture_was(names, encoder, backbone):
    backbone = {"kind": "mamba_nd", "d_state": 2} | backbone
    flat = model_of((8, 6), "hw", backbone, encoder, "per_cell")
    spec = td.to_config(flat)["model"]
    del spec["lattice"]
    shape = [{"d": 4, "h": 8, "w": 6}[name] for name in names]
    deep = encoder | {"size": encoder["size"] | {"d": 2}}
    clips = model_of(shape, names, inflated(spec, ["h", "w"], ["d"]), deep, "per_cell")
    transfer(flat, clips)
    assert str(clips.backbone.plan) == "d+ h+ h- w+ w- d-"

    def still(x):
        return (
            x[:, None].expand(-1, 4, -1, -1, -1).permute(0, *(1 + "dhw".index(n) for n in names), 4)
        )

    x = torch.randn(2, 8, 6, 2, dtype=torch.float64)
    torch.testing.assert_close(clips(still(x)), still(flat(x)))
