"""Predictions for samples that come from several files."""

import numpy as np
import torch
import xarray
from PIL import Image

from data_modules import ArraySource, HubSource, SampleDataModule
from td_lightning import Classifier, Segmenter
from tests.td_lightning.tasks.small import GRU, table


def test_predictions_name_the_files_of_a_folder(tmp_path):
    for shade in range(20):
        (folder := tmp_path / "pets" / ("cat", "dog")[shade % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(folder / f"{shade}.png")
    data, task = SampleDataModule(HubSource("pets"), split=[10, 2, 8]), Classifier(GRU)
    task.build(data)
    found = table(task, data)
    shades = data.batch("predict", range(8))["values"][:, 0, 0].int().tolist()
    assert list(found)[:3] == ["sample", "file", "class"]
    assert list(found["file"]) == [f"{('cat', 'dog')[n % 2]}/{n}.png" for n in shades]


def test_predictions_name_the_files_of_a_glob():
    for number in range(3):
        x, dims = np.full((2, 2), number, "float32"), ("scan", "x")
        xarray.Dataset({"a": (dims, x), "b": (dims, np.eye(2, dtype=int))}).to_netcdf(
            f"{number}.nc"
        )
    source = ArraySource("*.nc", samples="scan", sample_targets="b")
    data, task = SampleDataModule(source, split=[2, 1, 3], shuffle=False), Segmenter(GRU)
    task.build(data)
    assert list(table(task, data)["file"]) == ["1.nc"] * 2 + ["2.nc"] * 4
    with torch.no_grad():
        outputs = task.predict_step(data.batch("predict", range(3)))
    arrays = task.predictions_dataset(outputs, data)
    assert list(arrays["file"].values) == [f"{n // 2}.nc" for n in range(6)]
