"""Predictions as arrays that line up with their source."""

import numpy as np
import pytest
import xarray

from td_lightning import CellRegressor, Forecaster, Imputer, Segmenter
from td_lightning.outputs.arrays import check_array_path, write_dataset
from tests.td_lightning.fields import TINY, briefly, flows, predicted, samples, sea, series
from tests.td_lightning.tasks import small
from tests.td_lightning.tasks.small import table


@pytest.fixture(scope="module")
def forecaster():
    return briefly(Forecaster(TINY, quantiles=[0.1, 0.9], mean=True), series(sea()))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_forecast_lines_up_with_the_files_next_steps(forecaster, tmp_path, suffix, calendar):
    when = xarray.date_range("2023-02-18", periods=48, freq="6h", calendar=calendar)
    whole = sea().assign_coords(time=when).transpose("lon", "time", "lat").astype("f8")
    whole.time.encoding["units"] = "hours since 2000-01-01"
    whole.to_netcdf(tmp_path / "whole.nc")
    whole.isel(time=slice(44)).to_netcdf(tmp_path / "past.nc")
    for _ in range(2):  # The second replaces the first.
        write_dataset(predicted(forecaster, series(tmp_path / "past.nc")), tmp_path / f"f{suffix}")
    forecast, truth = (xarray.load_dataset(tmp_path / name) for name in (f"f{suffix}", "whole.nc"))
    assert forecast.sst.dims == ("quantile", "lon", "time", "lat")
    assert forecast["quantile"].values.tolist() == [0.1, 0.5, 0.9]
    assert forecast.sst.attrs == {"units": "degC"} and forecast.sst.dtype == "f8"
    for name in ("lat", "lon", "time"):
        expected = truth[name][44:46] if name == "time" else truth[name]
        xarray.testing.assert_identical(
            forecast[name].drop_vars("forecast_reference_time"), expected
        )
        assert forecast[name].dtype == expected.dtype
    assert forecast.time.encoding["units"] == truth.time.encoding["units"]
    assert forecast.forecast_reference_time == truth.time[43]
    error = forecast.sst_mean.drop_vars("forecast_reference_time") - truth.sst
    assert error.shape == (6, 2, 4)
    xarray.testing.assert_equal(error.isnull(), truth.sst[:, 44:46].isnull())


def test_values_lie_at_their_labels_in_whatever_order_the_file_has(forecaster):
    data = series(sea())
    forecast, rows = predicted(forecaster, data), table(forecaster, data)
    at = {name: xarray.DataArray(rows[name].astype(forecast[name].dtype)) for name in sea().dims}
    for column, found in {"sst": 0.5, "sst_q0.9": 0.9}.items():
        np.testing.assert_array_equal(forecast.sst.sel(quantile=found).sel(at), rows[column])
    turned = predicted(forecaster, series(sea().sortby("lat").transpose("time", "lon", "lat")))
    assert turned.lat[0] < turned.lat[1] and turned.sst_mean.dims == ("time", "lon", "lat")
    xarray.testing.assert_allclose(
        turned.sortby("lat", False).transpose(*forecast.sst.dims), forecast
    )


def test_an_imputer_fills_the_gaps_and_not_the_land():
    data = sea()
    data.sst[5, 2, 3] = np.nan
    filled = predicted(briefly(Imputer(TINY), series(data, 0)), series(data, 0))
    assert abs(filled.sst - data.sst).max() == 0 and filled.sst.count() == 48 * 23
    assert np.argwhere(filled.sst_imputed.values).tolist() == [[5, 2, 3]]


@pytest.mark.parametrize("labelled", [False, True])
def test_samples_line_up_though_only_the_test_split_is_predicted(labelled):
    data = flows().assign_coords(sample=np.arange(20) * 10) if labelled else flows()
    module = samples(data)
    task = briefly(CellRegressor(TINY), module)
    answer = predicted(task, module)
    error = answer.p - data.p
    assert answer.p.attrs == {"units": "Pa"} and error.count() == 2 * 64
    assert float(abs(error).mean()) == pytest.approx(small.scores(task, module)["test/mae"])


def test_a_segmenter_answers_in_the_files_own_class_numbers():
    module = samples(flows(), flows(), "soil")
    task = briefly(Segmenter(TINY), module)
    answer = predicted(task, module)
    assert answer.soil.attrs["flag_values"].tolist() == [3, 7] and answer.probability.min() >= 0.5
    right = float((answer.soil == flows().soil).mean())
    assert right == pytest.approx(small.scores(task, module)["test/accuracy"]) and right > 0


def test_a_table_gives_arrays_too():
    data = small.series()
    task = briefly(Forecaster(small.GRU), data)
    rows = table(task, data).set_index(["date", "shop"]).units
    found = predicted(task, data).units.to_series()
    assert len(found) == 9 and found.to_dict() == rows.to_dict()


def test_only_a_zarr_store_is_replaced(tmp_path):
    (tmp_path / "mine.zarr").mkdir()
    with pytest.raises(ValueError, match="not a zarr store"):
        check_array_path(tmp_path / "mine.zarr")
