"""What NetCDF files and zarr stores mark as missing, and coordinates of either precision."""

import pickle
import sys

import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr
import zarr

from data_modules import ArraySource, SampleDataModule, SeriesDataModule
from tests.data_modules.support import assert_same

COUNTS = np.arange(24).reshape(8, 3) % 5
PACKED = {"scale_factor": np.float32(0.25), "add_offset": np.float32(280)}


def as_rows(values):
    return torch.tensor(np.ma.filled(np.ma.asarray(values, np.float32), np.nan))[..., None]


def write(path, dtype, attributes, model="NETCDF4"):
    """A file in which one value was never written."""
    with netCDF4.Dataset(path, "w", format=model) as file:
        file.createDimension("time", 8)
        file.createDimension("x", 3)
        variable = file.createVariable("heat", dtype, ("time", "x"))
        variable[:3], variable[4:], variable[3, :2] = COUNTS[:3], COUNTS[4:], COUNTS[3, :2]
        variable.setncatts(attributes)
    return path


@pytest.mark.parametrize(
    ("dtype", "attributes", "missing"),
    [
        *((dtype, {}, 1) for dtype in ("f4", "f8", "i2", "u2", "i4", "i8", "u8")),
        ("u1", {}, 0),
        ("i2", PACKED, 1),
        ("i2", PACKED | {"valid_range": np.int16([1, 3])}, 10),
        ("f4", {"valid_min": np.float32(1)}, 6),
        ("i4", {"valid_max": 3}, 5),
        ("f8", {"missing_value": 2.0, "valid_range": [0.0, 3.5]}, 10),
    ],
)
def test_what_a_netcdf_file_marks_as_missing_is_unobserved(tmp_path, dtype, attributes, missing):
    path = write(tmp_path / "d.nc", dtype, attributes)
    with netCDF4.Dataset(path) as file:
        want = as_rows(file["heat"][:])
    assert want.isnan().sum() == missing
    for given in path, xr.load_dataset(path):
        source = ArraySource(given)
        assert_same(source[:].float(), want)
        assert_same(source.take(torch.tensor([0, 3, 7])).float(), want[[0, 3, 7]])
        assert not source.info.notes


def test_a_cell_that_was_never_written_is_absent_and_a_label_is_none(tmp_path):
    with netCDF4.Dataset(tmp_path / "d.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("case", 8)
        file.createDimension("x", 3)
        file.createVariable("heat", "f4", ("x", "case"))[1:] = COUNTS.T[1:]
        file.createVariable("zone", "i2", ("case", "x"))[1:] = COUNTS[1:] % 2
        file.createVariable("kind", "i4", ("case",))[1:] = COUNTS[1:, 0] % 2
    for target, first in ("zone", [-1, -1]), ("kind", -1):
        source = ArraySource(tmp_path / "d.nc", "heat", samples="case", sample_targets=target)
        data = SampleDataModule(source, split=(1, 0, 0))
        assert data.lattice.valid.tolist() == [False, True, True] and data.classes == ("0", "1")
        assert data.batch("train", [0])["targets"][0].tolist() == first


def test_limits_in_doubtful_units_are_reported(tmp_path):
    unfit = write(tmp_path / "a.nc", "i2", PACKED | {"valid_range": [185.16, 331.16]})
    assert "cannot hold. It marks nothing" in ArraySource(unfit).info.notes[0]
    assert ArraySource(unfit)[:].isnan().sum() == 1
    unpacked = write(tmp_path / "b.nc", "i2", PACKED | {"valid_range": [150.0, 400.0]})
    with pytest.raises(ValueError, match=r"marked as missing.*limits the packed integers"):
        _ = ArraySource(unpacked).lattice


def test_limits_do_not_outlive_a_change_of_units(tmp_path):
    data = xr.load_dataset(write(tmp_path / "d.nc", "f4", {"valid_min": np.float32(0)}))
    with xr.set_options(keep_attrs=True):
        assert not ArraySource(data.heat[:3] - 273)[:].isnan().any()


def stored(path, zarr_format, group=True, dims=("time", "x"), values=COUNTS, **options):
    if dims and zarr_format == 2:
        options["attributes"] = options.get("attributes", {}) | {"_ARRAY_DIMENSIONS": list(dims)}
    elif dims:
        options["dimension_names"] = dims
    options |= {"shape": values.shape, "dtype": "f4"}
    if group:
        array = zarr.open_group(path, zarr_format=zarr_format).create_array("rain", **options)
    else:
        array = zarr.create_array(path, zarr_format=zarr_format, **options)
    array[:] = values
    return path


@pytest.mark.parametrize("group", [True, False])
@pytest.mark.parametrize(
    ("zarr_format", "options", "missing", "noted"),
    [
        (2, {"fill_value": 0}, None, True),
        (3, {}, None, False),
        (2, {"fill_value": 4}, 4, False),
        (3, {"fill_value": 4}, None, True),
        (2, {"fill_value": 0, "attributes": {"missing_value": 0}}, 0, False),
        (2, {"fill_value": 0, "attributes": {"_FillValue": 3}}, 3, False),
        (3, {"attributes": {"valid_max": 3}}, 4, False),
    ],
)
def test_zarrs_default_fill_is_a_real_zero(tmp_path, group, zarr_format, options, missing, noted):
    source = ArraySource(stored(tmp_path / "d.zarr", zarr_format, group, **options))
    assert_same(source[:], as_rows(np.ma.array(COUNTS, mask=missing == COUNTS)))
    assert ["is read as a real value" in note for note in source.info.notes] == [True] * noted


def test_a_zarr_coordinate_of_zero_is_kept(tmp_path):
    group = zarr.open_group(stored(tmp_path / "d.zarr", 2))
    for name, size, units in ("time", 8, "days since 2020-01-01"), ("x", 3, "m"):
        attributes = {"_ARRAY_DIMENSIONS": [name], "units": units}
        group.create_array(name, data=np.arange(size), fill_value=0, attributes=attributes)
    source = ArraySource(tmp_path / "d.zarr")
    assert source.lattice.labels["x"] == (0, 1, 2)
    assert source.info.timeline.label(0) == "2020-01-01"


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_bare_zarr_array_is_read_like_an_npy_file(tmp_path, zarr_format):
    path = stored(tmp_path / "d.zarr", zarr_format, dims=None)
    with pytest.raises(ValueError, match=r"no dimension names.*'rain'"):
        len(ArraySource(path))
    for given in path / "rain", zarr.open_array(path / "rain"):
        source = ArraySource(given, axes=["x"], sample_targets=given)
        assert len(source.targets) == 8
        source = pickle.loads(pickle.dumps(source))
        assert_same(source.take(torch.tensor([1, 6])), as_rows(COUNTS[[1, 6]]))
    source = ArraySource(stored(tmp_path / "t", zarr_format, False, ("y", "time"), COUNTS.T))
    assert source.lattice.names == ("y",)
    assert_same(source[2:5], as_rows(COUNTS[2:5]))


def test_only_what_is_not_installed_is_asked_for(tmp_path, monkeypatch):
    (tmp_path / "d.nc").write_text("no NetCDF")
    for path in tmp_path, tmp_path / "d.nc":
        with pytest.raises(ValueError, match="did not open") as refusal:
            len(ArraySource(path))
        assert "pip install" not in str(refusal.value)
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ValueError, match=r"needs zarr: pip install zarr\.$"):
        len(ArraySource(tmp_path))


def grid(latitudes):
    values = np.arange(20.0 * len(latitudes)).reshape(20, -1)
    array = xr.DataArray(values, {"lat": latitudes}, ("time", "lat"))
    return SeriesDataModule(ArraySource(array), 3, 1)


@pytest.mark.parametrize("exact", [np.array([50.3, 50.2, 50.1]), np.arange(-40, 41) / 3, [0.7]])
def test_a_grid_is_the_same_in_float32_and_float64(exact):
    single = np.float32(exact)
    computed = np.linspace(single[0], single[-1], len(single), dtype=np.float32)
    forms = [exact, single, single.astype(np.float64), computed]
    for trained in map(grid, forms):
        for form in forms:
            data = grid(form[::-1])
            data.align_to(trained.signature())
            assert data.lattice == trained.lattice and not data.info.notes
            assert_same(data.rows[:], trained.rows[:].flip(1))


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ([50.1, 50.2], [50.1, 50.201]),
        ([20_000_000.0, 20_000_100.0], [20_000_001.0, 20_000_100.0]),
        ([50.1, 50.2], [50.1, 50.100001, 50.2]),
    ],
)
def test_other_coordinates_are_still_other_cells(trained, given):
    with pytest.raises(ValueError, match=r"1 label\(s\) of 'lat'"):
        grid(given).align_to(grid(trained).signature())
