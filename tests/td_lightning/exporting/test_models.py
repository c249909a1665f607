"""Every kind of part, through ``export``, whose own comparison test_writing.py tests."""

import pytest
import torch

import td_core as td
from td_core.builtin import load_builtin
from td_core.pipeline.exported_blocks import MOST_BLOCKS, exported_blocks
from td_lightning.exporting.interface import Interface
from td_lightning.exporting.writing import export
from tests.td_core.models.family import MEMBERS
from tests.td_core.pipeline.whole import COVARIATES, FORECAST, SPARSE, randomised, whole

SMALL = td.Lattice((2, 3), ("shop", "item"), [[1, 0, 1], [1, 1, 1]], True)
BACKBONES = [
    *(f"{name}-axial_scan-skip" for name in ("lstm", "transformer", "tcn", "mamba", "mamba_nd")),
    *(f"{name}-axial_scan-zero" for name in ("mamba3", "s4d", "s4")),
    "gru-flatten-zero",
    "gru-axial_attention-skip",
    "gru-cafa-zero",
    "s4_nd",
    "axial_kernel",
]
HEADS = {
    "forecast": (
        FORECAST | {"quantiles": [0.1, 0.5, 0.9]},
        {"scale": "history", "calendar": ["week"], **COVARIATES},
    ),
    "impute": ("impute", {"fill": "interpolate"}),
    "per_cell": ("per_cell", {}),
    "pool": ("pool", {}),
    "cross_attention": ("cross_attention", {}),
    "blocks": ("per_cell", {"block_cells": 5}),
}


def backbone(member):
    spec = {"d_model": 8, "n_layers": 3, "lattice": SMALL} | MEMBERS[member]
    if member != "s4_nd":
        spec["plan"] = {"type": "cyclic", "bidirectional": False}
    config = {"model": spec, "encoder": "linear", "readout": "per_cell"}
    return randomised(td.build(config)).eval()


@pytest.mark.full
@pytest.mark.parametrize("member", BACKBONES)
def test_each_backbone_as_onnx(member, tmp_path):
    assert export(Interface(backbone(member), 5), tmp_path / "model.onnx") < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("member", ["s4-axial_scan-zero", "s5-axial_scan-zero", "gru-cafa-zero"])
def test_a_program_takes_a_large_batch(member, tmp_path):
    interface = Interface(backbone(member), 5)
    export(interface, tmp_path / "model.pt2")
    inputs = interface.example(700)
    with torch.no_grad(), td.use_backend("torch"):
        got = torch.export.load(tmp_path / "model.pt2").module()(**inputs)
        torch.testing.assert_close(got, interface.model(**inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("head", HEADS)
def test_each_head_as_onnx(head, tmp_path):
    readout, features = HEADS[head]
    interface = Interface(whole(readout, **features), 6, history=head == "forecast")
    assert export(interface, tmp_path / "model.onnx") < 1e-4


def test_s5_is_refused_as_onnx_with_the_reason(tmp_path):
    spec = {"kind": "s5", "d_model": 4, "n_layers": 1, "lattice": td.Lattice((), time=True)}
    model = td.build({"model": spec, "encoder": "linear", "readout": "per_cell"}).eval()
    with pytest.raises(ValueError, match=r"(?s)complex numbers.*model\.pt2 may work"):
        export(Interface(model, 2), tmp_path / "model.onnx")


@pytest.mark.full
def test_a_language_model_with_the_depth_memory(tmp_path):
    spec = {"kind": "transformer", "d_model": 8, "n_layers": 1, "memory": {}}
    spec["lattice"] = td.Lattice((), time=True)
    config = {"model": spec, "encoder": {"kind": "token", "n_tokens": 11}, "readout": "tied"}
    interface = Interface(randomised(td.build(config)).eval(), 5)
    assert interface.example(2)["values"].shape == (2, 5)
    assert export(interface, tmp_path / "model.onnx") < 1e-4


@pytest.mark.full
def test_a_ring_in_tiles_of_patches_with_coordinates(tmp_path):
    lattice = td.Lattice((4, 8), ("y", "x"), periodic="y")
    spec = {"kind": "s4_nd", "d_model": 8, "n_layers": 1, "d_state": 4, "bandlimit": 0.5}
    config = {
        "model": spec | {"lattice": lattice},
        "encoder": {"kind": "patch", "size": {"x": 2}, "grid": ["y", "x"]},
        "readout": "per_cell",
        "features": {"crop": {"x": 6}, "overlap": 0.5},
    }
    model = randomised(td.build(config)).eval()
    assert len(model.tiles) > 1
    assert export(Interface(model, None), tmp_path / "model.onnx") < 1e-4


def builtin(**features):
    options = {"seasons": [3, 12], "quantiles": [0.2, 0.5, 0.9], "mean": True}
    return load_builtin(SPARSE, 30, 4, features={"block_cells": 3} | features, **options)


@pytest.mark.full
@pytest.mark.parametrize(("suffix", "features"), [(".onnx", COVARIATES), (".pt2", {})])
def test_the_builtin_forecaster(suffix, features, tmp_path):
    interface = Interface(builtin(block_cells=4, **features), 30, history=True)
    assert export(interface, tmp_path / f"model{suffix}") < 1e-4


def test_joined_blocks_forecast_as_separate_ones(monkeypatch):
    model = builtin()
    assert len(exported_blocks(model.lattice, model.blocks, [], True)) < len(model.blocks)
    inputs = Interface(model, 30).example(2)
    with torch.no_grad(), td.use_backend("torch"):
        expected = model(**inputs)
        monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
        torch.testing.assert_close(model(**inputs), expected, atol=1e-4, rtol=1e-4)


def test_too_many_separate_blocks_are_refused(tmp_path):
    model = whole("per_cell", "linear", td.Lattice((MOST_BLOCKS + 1, 2), time=True), block_cells=2)
    with pytest.raises(ValueError, match=r"cannot be exported.* 66 cells.* separate parts"):
        export(Interface(model, 3), tmp_path / "model.pt2")
