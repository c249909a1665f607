"""Several NetCDF files as one source."""

import pickle

import pytest
import torch

from data_modules import ArraySource
from tests.td_lightning.fields import flows, sea


def write(folder, **parts):
    for name, part in parts.items():
        part.to_netcdf(folder / f"{name}.nc")
    return [folder / f"{name}.nc" for name in parts]


def assert_same(source, whole):
    assert (source.lattice, source.info) == (whole.lattice, whole.info)
    torch.testing.assert_close(source[:], whole[:], equal_nan=True, rtol=0, atol=0)


def test_files_are_joined_by_time_and_variable_whatever_their_names(tmp_path):
    whole = sea().assign(wind=lambda d: 2 * d.sst)
    early, late = (whole[["sst"]].isel(time=part) for part in (slice(30), slice(30, None)))
    late.time.encoding["units"] = "minutes since 1999-01-01"
    paths = write(tmp_path, a=late, b=early, c=whole[["wind"]])
    for given in (paths, str(tmp_path / "*.nc")):
        source = ArraySource(given)
        assert_same(source, ArraySource(whole))
    assert_same(pickle.loads(pickle.dumps(source)), ArraySource(whole))


def test_a_missing_file_leaves_its_steps_unobserved(tmp_path):
    paths = write(tmp_path, a=sea().isel(time=slice(20)), c=sea().isel(time=slice(24, None)))
    source = ArraySource(paths)
    assert source[:].isnan().all((1, 2)).nonzero().flatten().tolist() == [20, 21, 22, 23]
    assert any("4 step(s) have no row" in note for note in source.info.notes)


def test_files_of_one_step_each_are_joined_by_their_scalar_time(tmp_path):
    whole = sea(4)
    write(tmp_path, **{f"step{9 - i}": whole.isel(time=i) for i in range(4)})
    assert_same(ArraySource(str(tmp_path / "*.nc")), ArraySource(whole))


def test_samples_follow_the_files_natural_order(tmp_path):
    write(tmp_path, p10=flows().isel(sample=slice(5, None)), p9=flows().isel(sample=slice(5)))
    options = {"variables": "k", "samples": "sample", "sample_targets": "p"}
    source = ArraySource(str(tmp_path / "p*.nc"), **options)
    assert_same(source, ArraySource(flows(), **options))
    assert (source.targets[3:7][..., 0] == flows().p[3:7]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: sea(), "both hold 'sst'"),
        (lambda d: d.assign_coords(lon=d.lon + 1), "'lon' has some coordinates"),
        (lambda d: d.isel(lat=slice(3)), "dimensions"),
        (lambda d: d.assign(sst=d.sst.assign_attrs(units="K")), "'degC' in one and 'K'"),
        (lambda d: d.convert_calendar("noleap"), "calendars"),
    ],
)
def test_files_that_do_not_belong_together_are_named(tmp_path, change, message):
    paths = write(tmp_path, a=sea().isel(time=slice(9)), b=change(sea().isel(time=slice(9, None))))
    with pytest.raises(ValueError, match=message):
        len(ArraySource(paths))
