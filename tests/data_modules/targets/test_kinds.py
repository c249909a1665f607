"""The task decides whether targets per cell are classes or numbers."""

import numpy as np
import pytest
import torch
import xarray as xr
import yaml

from data_modules import ArraySource, SampleDataModule
from td_lightning import CellRegressor, Segmenter
from td_lightning.cli.main import main
from tests.data_modules.support import assert_same, source_of, steps
from tests.td_lightning.tasks.small import GRU, fitted, samples, trainer


def depths(x):
    return (2000 + 500 * torch.cat([x, -x], -1)).long()


def zones(x):
    return (x[..., 0] > 0).float().where(x[..., 0] > -1, torch.nan)


@pytest.mark.parametrize(
    ("task", "targets", "outputs"),
    [(CellRegressor, depths, ("target0", "target1")), (Segmenter, zones, ("0", "1"))],
)
def test_a_plain_trainer_and_a_checkpoint_follow_the_task(tmp_path, task, targets, outputs):
    model, data = task(GRU), samples(targets, 128)
    fitted(model, data).save_checkpoint(tmp_path / "last.ckpt")
    assert model.model.features.outputs == outputs
    want = trainer().test(model, data, verbose=False)
    restored = task.load_from_checkpoint(tmp_path / "last.ckpt")
    assert trainer().test(restored, samples(targets, 128), verbose=False) == want
    options = {"ckpt_path": tmp_path / "last.ckpt", "verbose": False}
    assert trainer().test(task(GRU), samples(targets, 128), **options) == want
    aligned = samples(targets)
    aligned.align_to(data.signature())
    assert_same(aligned.batch("test", [0]), data.batch("test", [0]))


def test_data_that_was_read_the_other_way_is_read_again():
    data = samples(lambda x: depths(x)[..., 0] // 1000)
    assert data.classes
    CellRegressor(GRU).build(data)
    assert data.classes is None and data.target_names == ("target",)
    Segmenter(GRU).build(data)
    assert data.classes and data.target_names is None


@pytest.mark.parametrize(("unlabelled", "want"), [(-1, [-1, 0]), (0, [-1, np.nan])])
def test_unlabelled_marks_integers_to_regress_only_if_it_is_set(unlabelled, want):
    targets = np.array([[-1, 0]] * 4)
    data = SampleDataModule(source_of(steps(4)), targets, split=(1, 0, 0), unlabelled=unlabelled)
    data.read_targets_as("numbers")
    assert_same(data.batch("train", [0])["targets"].flatten(), torch.tensor(want).float())


def test_a_word_can_mean_no_class():
    targets = ["a", "?", "b", "a"]
    data = SampleDataModule(source_of(steps(4)), targets, split=(1, 0, 0), unlabelled="?")
    assert data.batch("train", range(4))["targets"].tolist() == [0, -1, 1, 0]


def test_classes_that_xarray_decodes_to_floats(tmp_path):
    zone = np.where(np.arange(40).reshape(20, 2) % 5, np.arange(40).reshape(20, 2) % 2, np.nan)
    maps = xr.Dataset({"heat": (("case", "x"), np.ones((20, 2))), "zone": (("case", "x"), zone)})
    maps.to_netcdf(tmp_path / "d.nc", encoding={"zone": {"dtype": "i1", "_FillValue": -9}})
    source = ArraySource(tmp_path / "d.nc", samples="case", sample_targets="zone")
    data = SampleDataModule(source, shuffle=False)
    Segmenter(GRU).build(data)
    assert data.batch("train", [0, 1])["targets"].tolist() == [[-1, 1], [0, 1]]


def test_inspect_and_view_follow_the_task(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((20, 3, 1)))
    np.save("y.npy", np.arange(120).reshape(20, 3, 2))
    source = {"class_path": "data_modules.ArraySource", "init_args": {"path": "x.npy"}}
    data = {"source": source, "targets": "y.npy"}
    config = {
        "model": {"class_path": "td_lightning.CellRegressor", "init_args": {"backbone": GRU}},
        "data": {"class_path": "data_modules.SampleDataModule", "init_args": data},
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    assert not main(["inspect", "--config", "c.yaml"])
    assert "target0, target1" in capsys.readouterr().out
    assert not main(["view", "c.yaml", "--no-open", "--output", "page.html"])
