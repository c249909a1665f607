import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from data_modules import ArraySource, SampleDataModule, SeriesDataModule
from data_modules.reading import reader as reading
from tests.data_modules.support import assert_same, joined

MONTHS = pd.date_range("2020-01-01", periods=12, freq="MS")


@pytest.fixture
def sea():
    """One cell is land, and another is observed in the last month alone."""
    heat = np.random.default_rng(0).normal(size=(12, 2, 3)).astype("float32")
    heat[:, 0, 1] = heat[:-1, 1, 2] = np.nan
    return xr.Dataset(
        {
            "heat": (("time", "lat", "lon"), heat),
            "depth": (("lon", "lat"), np.arange(6).reshape(3, 2)),
            "tide": ("time", np.arange(12.0)),
            "crs": ((), 0),
        },
        {"time": MONTHS, "lat": np.float32([0.1, 0.2]), "lon": [10, 20, 30]},
    )


def at_sea(array):
    return torch.tensor(np.asarray(array)).flatten(1)[:, [0, 2, 3, 4, 5], None].float()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["sea.nc", "sea.zarr"])
def test_a_file_gives_labels_dates_and_absent_cells(tmp_path, monkeypatch, sea, name):
    monkeypatch.setattr("data_modules.utils.CHUNK_VALUES", 30)
    stored = sea.transpose("lat", "time", "lon")
    (stored.to_netcdf if name.endswith("nc") else stored.to_zarr)(tmp_path / name)
    source = ArraySource(str(tmp_path / name))
    assert source.lattice.labels == {"lat": (0.1, 0.2), "lon": (10, 20, 30)}
    assert source.lattice.valid.tolist() == [[True, False, True], [True, True, True]]
    assert source.info.targets == ("heat",) and source.info.timeline.step == "month"
    source = pickle.loads(pickle.dumps(source))
    assert_same(source[3:9], at_sea(sea.heat[3:9]))
    assert_same(source.take(torch.tensor([1, 11])), at_sea(sea.heat[[1, 11]]))


def test_workers_read_a_file_that_the_parent_has_open(tmp_path, monkeypatch, sea):
    monkeypatch.setattr(reading, "HELD_VALUES", 0)
    sea.to_netcdf(tmp_path / "sea.nc")
    source = ArraySource(tmp_path / "sea.nc")
    here, there = (SeriesDataModule(source, 2, 1, batch_size=2, num_workers=n) for n in (0, 1))
    assert_same(joined(here.train_dataloader()), joined(there.train_dataloader()))


def test_covariates_spread_over_the_grid_and_run_past_the_last_target(sea):
    sea.heat[-2:] = np.nan
    source = ArraySource(sea, covariates="depth", known_covariates="tide", axes=["lon", "lat"])
    assert len(source) == 10 and source.lattice.names == ("lon", "lat")
    assert source.n_ahead == 2 and ArraySource(sea.heat[:-2]).n_ahead == 0
    assert source[4:5][0, :, 1:].tolist() == [[0, 4], [1, 4], [3, 4], [4, 4]]
    assert_same(source.ahead(3)[:, 0, 2], torch.tensor([10, 11, torch.nan]))


def test_shuffled_and_skipped_steps_land_at_their_own_time(sea):
    source = ArraySource(sea.heat[[11, 0, 1, 2, 3, 7, 6, 5, 8, 9, 10]].rename(time="month"))
    want = at_sea(sea.heat)
    want[4] = torch.nan
    assert_same(source[:], want)
    assert source.info.timeline.names == ("month",) and "2020-05-01" in source.info.notes[0]


def test_the_corners_of_cells_are_not_taken_for_the_data(sea):
    sea["corners"] = (("lat", "lon", "corner"), np.ones((2, 3, 20)))
    sea.depth.attrs["bounds"] = "corners"
    assert ArraySource(sea).info.targets == ("heat",)


def test_a_model_calendar_is_read_by_its_dates(sea):
    source = ArraySource(sea.convert_calendar("noleap"))
    assert source.info.timeline == ArraySource(sea).info.timeline


@pytest.mark.parametrize(
    ("shape", "axes", "lattice", "features", "noted"),
    [
        ((), None, (), 1, False),
        ((3, 1), None, (3,), 1, False),
        ((3, 4), None, (3,), 4, True),
        ((3, 4), ["y"], (3,), 4, False),
        ((3, 4), ["y", "x"], (3, 4), 1, False),
    ],
)
def test_axes_say_what_an_npy_files_dimensions_are(tmp_path, shape, axes, lattice, features, noted):
    values = torch.randint(9, (5, *shape), dtype=torch.int16)
    np.save(tmp_path / "x.npy", np.asfortranarray(values.numpy()))
    source = ArraySource(tmp_path / "x.npy", axes=axes)
    assert source.lattice.shape == lattice and bool(source.info.notes) == noted
    assert_same(source[1:4], values[1:4].reshape(3, -1, features).float())


def test_an_npy_file_takes_stamps_and_names_and_pickles_without_its_data(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((12, 5000, 2)))
    np.save(tmp_path / "t.npy", MONTHS.to_numpy())
    source = ArraySource(tmp_path / "x.npy", "heat", ["x"], tmp_path / "t.npy", covariates="wind")
    data = SeriesDataModule(source, 2, 1)
    assert data.season == 12 and data.info.features == ("heat", "wind")
    assert len(pickle.dumps(source)) < 5000


def test_samples_take_their_targets_from_a_variable(sea):
    sea = sea.rename(time="case").assign(kind=("case", ["warm", "cold"] * 6))
    sea["zone"] = (sea.heat > 0).astype(int)
    batches = {}
    for target in "kind", "zone", "tide":
        source = ArraySource(sea, "heat", samples="case", sample_targets=target)
        batches[target] = SampleDataModule(source, shuffle=False).batch("train", [1, 2])["targets"]
    assert batches["kind"].tolist() == [0, 1] and batches["tide"].tolist() == [1, 2]
    assert batches["zone"].equal(at_sea(sea.zone[1:3])[..., 0].long())


def test_time_is_an_ordinary_axis_of_samples(sea):
    lattice = ArraySource(sea, samples="lon").lattice
    assert lattice.names == ("step", "lat") and not lattice.time


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d, {"variables": "haet"}, "Did you mean 'heat'"),
        (lambda d: d, {"variables": ["heat", "tide"]}, "'tide' has the dimensions"),
        (lambda d: d, {"axes": ["lat"]}, r"\['lat', 'lon'\]"),
        (lambda d: d, {"time": "tim"}, "Did you mean 'time'"),
        (lambda d: d, {"step": "quarter"}, "3 rows fall in the step 2020-01-01"),
        (lambda d: d, {"samples": "lat", "step": "day"}, "either samples or time"),
        (lambda d: d.heat * np.nan, {}, "Every value of heat is NaN"),
        (lambda d: d.assign_coords(time=np.arange(12) ** 0.5), {}, "rise evenly"),
        (lambda d: d.heat.values, {"axes": ["t", "y", "x"]}, "leave out the time"),
        (lambda d: d.heat.values, {"variables": ["a", "b"]}, "has 3 feature"),
        (lambda d: d.heat.values, {"time": np.arange(5)}, "each of 12 rows"),
        (lambda d: d.heat.values, {"step": "day"}, "needs time stamps"),
    ],
)
def test_mistakes_are_refused(sea, change, options, message):
    with pytest.raises(ValueError, match=message):
        _ = ArraySource(change(sea), **options).lattice


def test_wrong_files_are_refused(tmp_path):
    for name in "x.npy", "x.nc":
        with pytest.raises(FileNotFoundError, match=name):
            len(ArraySource(tmp_path / name))
    (tmp_path / "x.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="did not open as NetCDF or zarr"):
        len(ArraySource(tmp_path / "x.csv"))


def test_static_covariates_are_read_at_each_valid_cell(sea):
    sea["zone"] = ("lon", np.array(["west", None, "east"], object))
    source = ArraySource(sea, "heat", static_covariates=["depth", "zone"])
    assert source.info.features == ("heat",)
    assert source.info.static == {
        "depth": (0, 4, 1, 3, 5),
        "zone": ("west", "east", "west", None, "east"),
    }
    with pytest.raises(ValueError, match="'tide' varies along 'time'"):
        len(ArraySource(sea, "heat", static_covariates="tide"))
    with pytest.raises(ValueError, match="a bare array has none"):
        len(ArraySource(np.ones((5, 2, 1)), static_covariates="depth"))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_an_undeclared_mark_is_missing_unless_the_values_come_near_it(dtype):
    values = np.arange(24).reshape(4, 3, 2).astype(dtype)
    values[:, 0, 0], values[2, 1, 0], values[:, :, 1] = -9999, -999, [-800, -999, -1200]
    source = ArraySource(values, axes=["x"])
    expected = torch.tensor(values).double()
    expected[:, 0, 0] = expected[2, 1, 0] = torch.nan
    assert_same(source[:].double(), expected)
    assert "-9999 is far from all other values" in source.info.notes[-1]
