"""Every shipped config goes through the real command, on made-up data in its real layout."""

import shutil
from pathlib import Path

import datasets
import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray
from PIL import Image

import td_core
from td_lightning.cli import configs
from tests.data_modules.sources.arrays.test_hdf5 import write_well
from tests.td_lightning import fields
from tests.td_lightning.cli.support import (
    BRIEF,
    FIRST,
    SECOND,
    scores,
    td,
    td_process,
    write_samples,
)


def noise(*shape):
    return np.random.default_rng(0).random(shape)


def etth1():
    columns = ["HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT"]
    hours = pd.date_range("2016-07-01", periods=14_400, freq="h", name="date")
    pd.DataFrame(noise(len(hours), 7), hours, columns).to_csv("ett.csv")
    return "--data.source.path ett.csv"


def beijing():
    columns = ["PM2.5", "PM10", "SO2", "NO2", "CO", "O3", "TEMP", "PRES", "DEWP", "RAIN", "WSPM"]
    hours = pd.date_range("2013-03-01", periods=400, freq="h")
    when = {part: getattr(hours, part) for part in ("year", "month", "day", "hour")}
    table = pd.DataFrame(noise(len(hours), 11), columns=columns).assign(**when, wd="NNW")
    Path("air").mkdir()
    for station in ("Dongsi", "Wanliu"):
        table.assign(station=station).to_csv(f"air/PRSA_Data_{station}.csv")
    return "--data.source.path air --data.split [200,100,100]"


def mnist(column="image", shape=(28, 28)):
    images = [Image.fromarray(pixels) for pixels in (255 * noise(8, *shape)).astype("uint8")]
    digits = datasets.Dataset.from_dict({column: images, "label": [0, 1] * 4})
    for split in ("train", "test"):
        digits.to_parquet(f"digits/{split}.parquet")
    return "--data.source.path digits --data.split [6,2]"


def ostia():
    sea = 300 + noise(54, 3, 4)
    sea[:, 0, 0] = np.nan
    months = pd.date_range("2006-04-01", periods=54, freq="MS") + pd.Timedelta(days=15)
    array = xarray.DataArray(sea, {"time": months}, ("time", "latitude", "longitude"))
    array.rename("surface_temperature").to_netcdf("sea.nc")
    return "--data.source.path sea.nc"


def austen():
    Path("novel.txt").write_text("It is a truth universally acknowledged. " * 20)
    return "--data.source.path novel.txt --model.new_tokens 2"


def flows(n=8):
    return fields.flows(n)[["k", "p"]].rename(k="permeability", p="pressure")


def darcy():
    flows().to_netcdf("coarse.nc")
    return "--data.source.path coarse.nc --data.test_source.path coarse.nc --data.split [18,2]"


def era5():
    hours = pd.date_range("2019-03-01", periods=744, freq="h")
    coords = {"time": hours, "latitude": 58 - np.arange(4) / 4, "longitude": np.arange(5) / 4}
    xarray.DataArray(280 + noise(744, 4, 5), coords, name="t2m").to_netcdf("air.nc")
    return "--data.source.path air.nc"


def cifar10():
    return mnist("img", (32, 32, 3))


def flow():
    for split in ("train", "valid", "test"):
        write_well(Path(f"flow/{split}.hdf5"))
    return "--data.source.covariates [forcing]"


def hippocampus():
    for n in range(6):
        scan = noise(8, 9 + n % 2, 7).astype("f4")
        for folder, values in {"imagesTr": scan, "labelsTr": (3 * scan).astype("u1")}.items():
            (path := Path("Task04_Hippocampus", folder)).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path / f"scan_{n}.nii.gz")
    return "--data.split [2,2,2]"


def vowels():
    rows = [f"{','.join(map(str, noise(7 + n)))}:{n % 2}" for n in range(10)]
    for split in ("TRAIN", "TEST"):
        lines = ["@problemName vowels", "@classLabel true 0 1", "@data", *rows]
        Path(f"JapaneseVowels_{split}.ts").write_text("\n".join(lines))
    return ""


DATA = {"etth1": etth1, "beijing": beijing, "mnist": mnist, "smnist": mnist, "ostia": ostia}
DATA |= {"austen": austen, "darcy": darcy, "era5": era5, "flow": flow, "vowels": vowels}
DATA |= {"cifar10": cifar10, "cifar10-s4nd": cifar10, "hippocampus": hippocampus}
DATA["pretrain"] = lambda: "--data.val_batches 2"


@pytest.fixture(autouse=True)
def own_cache_and_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def blank_pictures():
    """Here they are rendered."""


def test_configs_lists_and_prints_the_shipped_ones():
    listed = [line.split()[0] for line in td("configs").ok().out.splitlines()]
    assert {"quickstart", "ddp", "wandb", "bf16-mixed", "fsdp", "sweep"} <= set(listed)
    assert td("configs ddp").ok().out == configs.shipped()["ddp"].read_text()


def test_shipped_configs_are_found_in_the_wheels_layout(monkeypatch, project):
    shutil.copytree(configs.shipped()["ddp"].parent, project / "td_lightning/configs")
    monkeypatch.setattr(configs, "__file__", str(project / "td_lightning/cli/configs.py"))
    assert configs.locate("ddp") == project / "td_lightning/configs/ddp.yaml"


# The others run in test_tracking.py, test_ranks.py, test_sharding.py and test_compiling.py.
@pytest.mark.parametrize(
    "name",
    sorted(
        configs.shipped().keys() - {"wandb", "sweep", "ddp", "fsdp", "compile", "lattice-parallel"}
    ),
)
def test_a_shipped_config_trains(name):
    base = "" if "model" in configs.read(configs.locate(name)) else "--config sales.yaml"
    after = "--test_after_fit true --trainer.limit_test_batches 1 --predict_after_fit true"
    data = DATA[name]() if name in DATA else ""
    td(f"fit {base} --config {name} {data} {BRIEF} {after} --data.batch_size 2").ok()
    assert all(value is not None for value in scores(FIRST).values())
    assert (FIRST / "model.safetensors").is_file()


@pytest.mark.full
def test_darcy_tests_and_predicts_on_a_finer_grid_with_only_the_path_changed():
    td(f"fit --config darcy {darcy()} {BRIEF} --test_after_fit false").ok()
    flows(16).to_netcdf("fine.nc")
    finer = "--ckpt_path best --data.test_source.path fine.nc"
    td(f"test {finer}").ok()
    td(f"predict {finer} --output p.zarr").ok()
    error = xarray.load_dataset("p.zarr").pressure - flows(16).pressure
    assert error.count() == 20 * 256
    assert float(abs(error).mean()) == pytest.approx(scores(SECOND)["test/mae"])


@pytest.mark.full
def test_darcy_on_a_split_lattice_ends_on_the_scores_of_one_device():
    fit = f"fit --config darcy {darcy()} --trainer.max_epochs 2 --trainer.accelerator cpu"
    td(fit).ok()
    assert (
        "on 2 x cpu" in td_process(f"{fit} --config lattice-parallel --trainer.devices 2").ok().out
    )
    assert scores(SECOND) == pytest.approx(scores(FIRST), rel=1e-4)


def test_arrays_are_refused_before_a_classifier_trains():
    write_samples()
    outcome = td("fit --config samples.yaml --output p.nc")
    assert outcome.status and "not as arrays" in outcome.err and not FIRST.exists()


def test_smnist_reads_the_pixels_as_one_line_row_by_row():
    td(f"fit --config smnist {mnist()} {BRIEF} --test_after_fit false").ok()
    model = td_core.load(FIRST / "model.safetensors")
    reached = model.backbone.receptive_field((2, 5)).flatten()
    assert reached.nonzero().flatten().tolist() == list(range(2 * 28 + 5 + 1))
    assert model.encoder.positions is None
