import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from td_core import AxialScan, registry
from td_core.checkpoint import load, save
from td_core.config import build, build_from_yaml, to_config
from td_core.lattice import Lattice
from td_core.mixers import GRUMixer
from tests.td_core.pipeline.whole import (
    COVARIATES,
    FORECAST,
    SPARSE,
    covariates,
    gappy,
    randomised,
    whole,
)

N = SPARSE.n_valid


@pytest.fixture(params=[".safetensors", ".pt"])
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_whole_model_keeps_its_dtype_mask_labels_and_scaling(path, dtype):
    model = whole(FORECAST, {"kind": "patch", "size": {"item": 2}}, **COVARIATES).to(dtype)
    model.scale.set(1001 + torch.randn(N, 4), 1 + torch.rand(N, 4))
    inputs = 1001 + gappy(2, 6, N, 1), None, covariates(2, 10)
    random_state = torch.get_rng_state()
    save(model, path)
    loaded = load(path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert loaded.lattice == SPARSE and not loaded.training
    assert {p.dtype for p in loaded.parameters()} == {dtype}
    assert torch.equal(loaded(*inputs), model(*inputs))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kind", registry.kinds("model"))
def test_every_backbone_loads_to_equal_outputs(kind, tmp_path):
    spec = {"kind": kind, "d_model": 8, "n_layers": 6, "lattice": SPARSE}
    if kind.startswith("axial_"):
        spec["mixer"] = "gru"
    model, x = randomised(build({"model": spec})).eval(), torch.randn(1, 2, N, 8)
    save(model, tmp_path / "m.safetensors")
    assert torch.equal(load(tmp_path / "m.safetensors")(x), model(x))


def test_tied_weights_are_stored_once_and_stay_tied(path):
    model = whole("cross_attention")
    model.readout.norm.weight = model.encoder.project.bias
    save(model, path)
    loaded, x = load(path), gappy(1, 2, N, 1)
    assert loaded.readout.norm.weight is loaded.encoder.project.bias
    assert torch.equal(loaded(x), model(x))


def test_a_mixer_that_all_layers_share_is_still_shared(path):
    model = AxialScan(8, 6, SPARSE, mixer=GRUMixer(8))
    save(model, path)
    loaded, x = load(path), torch.randn(1, 2, N, 8)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert torch.equal(loaded(x), model(x))


def test_the_cells_of_a_huge_lattice_are_a_tensor_not_header_text(tmp_path):
    lattice = Lattice.from_coords(torch.randint(5000, (3000, 3)), (5000, 5000, 5000))
    spec = {"kind": "gru", "d_model": 2, "n_layers": 6, "absent": "skip", "lattice": lattice}
    save(build({"model": spec}), tmp_path / "m.safetensors")
    with safe_open(tmp_path / "m.safetensors", "pt") as file:
        assert len(file.metadata()["td_core"]) < 2000
    assert load(tmp_path / "m.safetensors").lattice == lattice


def test_a_failed_write_keeps_the_previous_file(path, monkeypatch):
    save(whole(), path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(whole(), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_save_refuses_what_could_not_be_loaded(path):
    model = whole()
    with pytest.raises(ValueError, match="Linear is not registered"):
        save(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match=r"ends in \.safetensors"):
        save(model, path.with_suffix(".bin"))
    model.readout.norm = nn.GroupNorm(1, 8)
    with pytest.raises(ValueError, match=r"readout\.norm is GroupNorm, not LayerNorm"):
        save(model, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "version 99.*Upgrade"),
        ({"config": {"model": {"kind": "collections.OrderedDict"}}}, "must be registered first"),
        ({}, "do not fit the model it describes"),
    ],
)
def test_load_refuses_a_header_that_it_cannot_honour(change, message, tmp_path):
    header = {"version": 1, "config": to_config(whole()), "tied": {}} | change
    save_file({"x": torch.ones(1)}, tmp_path / "m.safetensors", {"td_core": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "m.safetensors")


def test_load_refuses_missing_cut_and_foreign_files(path):
    with pytest.raises(FileNotFoundError, match="no model file"):
        load(path)
    save(whole(), path)
    for content in (path.read_bytes()[:-50], b"", b"hello"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            load(path)
    with pytest.raises(ValueError, match="load_from_checkpoint"):
        load(path.with_suffix(".ckpt"))


def test_load_does_not_unpickle_classes(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "m.pt")
    with pytest.raises(ValueError, match="did not write it"):
        load(tmp_path / "m.pt")


@pytest.mark.parametrize("name", ["model_v1.safetensors", "model_v1.pt"])
def test_files_of_version_1_give_the_answers_that_they_gave(name):
    stored = Path(__file__).parent / "stored"
    example = load_file(stored / "model_v1_example.safetensors")
    model, expected = load(stored / name), example.pop("answer")
    torch.testing.assert_close(model(**example), expected)
    assert to_config(build_from_yaml(stored / "config_v1.yaml")) == to_config(model)
