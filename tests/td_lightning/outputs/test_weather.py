"""Weather files as they are published: levels beside the surface, units, and CF's rules."""

import numpy as np
import pandas as pd
import pytest
import xarray

from data_modules import ArraySource
from data_modules.reading.weights import cell_weights
from data_modules.sources.units import canonical_unit
from td_lightning import Forecaster, Run
from td_lightning.outputs.arrays import write_dataset
from tests.td_lightning.fields import SMOOTH, briefly, predicted, sea, series
from tests.td_lightning.tasks.small import scores

ORIGIN = "forecast_reference_time"


def weather():
    data = sea().rename(sst="t2m").fillna(20)
    data.t2m.attrs["units"] = "K"
    level = xarray.DataArray([850, 500], dims="level", attrs={"units": "hPa"})
    z = (data.t2m * level).assign_coords(level=level).transpose("time", "level", ...)
    return data.assign(z=z.astype("f4").assign_attrs(units="m**2 s**-2"))


@pytest.fixture(scope="module")
def task():
    return briefly(Forecaster(SMOOTH), series(weather()))


def test_levels_and_the_surface_train_together_and_come_back_in_their_shapes(task):
    data = series(weather())
    assert data.info.targets == ("t2m", "z_850", "z_500")
    np.testing.assert_array_equal(data.rows[:48][..., 2], weather().z[:, 1].values.reshape(48, -1))
    forecast = predicted(task, data)
    assert forecast.z.dims == weather().z.dims and forecast.t2m.dims == weather().t2m.dims
    assert forecast.z.attrs["units"] == "m**2 s**-2" and list(forecast.level) == [850, 500]
    ratios = forecast.z.mean(["time", "lat", "lon"]) / forecast.t2m.mean()
    np.testing.assert_allclose(ratios, [850, 500], rtol=0.1)


@pytest.mark.parametrize("variables", [["t2m", "z"], ["z"]])
def test_scores_are_by_variable_level_and_lead_and_pool_no_units(variables):
    data = series(weather(), variables=variables)
    found = scores(task := briefly(Forecaster(SMOOTH), data), data)
    assert ("test/rmse" in found) == ("test/mae" in found) == (len(variables) == 1)
    row = task.breakdown.by_variable.query("variable == 'z' and level == 500 and hours == 12")
    z500 = weather().z.sel(level=500).values
    persistence = np.sqrt(np.mean((z500[37:48] - z500[35:46]) ** 2))
    assert row["last_value_rmse"].item() == pytest.approx(persistence, rel=1e-5)


def test_other_units_are_refused_and_other_spellings_are_not(task):
    other = weather()
    other.z.attrs["units"], other.t2m.attrs["units"] = "m2/s2", "Kelvin"
    xarray.testing.assert_equal(predicted(task, series(other)), predicted(task, series(weather())))
    other.t2m.attrs["units"] = "degC"
    with pytest.raises(ValueError, match="'t2m' is in degC here, and was in K in training"):
        predicted(task, series(other))
    for spellings in (("mm/day", "mm d-1"), ("meters/second", "m s**-1"), ("W/m²", "W m-2")):
        assert len(set(map(canonical_unit, spellings))) == 1
    units = ["m/s", "m s-2", "mm/s", "Pa", "hPa", "kg m-2 s-1", "1e-3", "1e-6", "%", "1"]
    assert len(set(map(canonical_unit, units))) == len(units)


def test_a_region_across_the_date_line_is_a_grid_and_members_are_not_an_axis_of_it():
    data = sea().assign_coords(lon=[170, 175, -180, -175, -170, -165])
    members = data.expand_dims(number=range(5), axis=1)
    assert ArraySource(members).info.grid == ("lat", "lon")
    forecasts = []
    for each in (series(data), series(data.assign_coords(lon=data.lon % 360))):
        forecasts.append(predicted(briefly(Forecaster(SMOOTH), each), each).sst)
    np.testing.assert_allclose(*forecasts, rtol=1e-5)


def test_on_a_reduced_grid_each_ring_weighs_as_its_band_of_the_globe():
    rings = {60: 6, 30: 10, 0: 12}
    lat = np.repeat(list(rings), list(rings.values()))
    coords = {"time": sea().time, "latitude": ("point", lat)}
    data = xarray.Dataset({"t": (("time", "point"), np.ones((48, 28)))}, coords)
    weights = cell_weights(series(data).reader_of("train"), "latitude").numpy()
    bands = np.array([weights[lat == ring].sum() for ring in rings])
    np.testing.assert_allclose(bands / bands[-1], np.cos(np.radians(list(rings))), rtol=1e-5)


def projected():
    """With sigma levels, a projection in the long form, time bounds and an old reference time."""
    time = pd.date_range("2024-01-01 12:00", periods=48)
    half = pd.Timedelta(hours=12)
    about = {"standard_name": "air_temperature", "units": "K", "cell_methods": "time: mean"}
    sigma = {"standard_name": "atmosphere_sigma_coordinate", "positive": "down", "units": "1"}
    sigma |= {"formula_terms": "sigma: lev ps: ps ptop: ptop"}
    sigma |= {"computed_standard_name": "air_pressure"}
    crs = {"grid_mapping_name": "lambert_azimuthal_equal_area"}
    crs |= {"longitude_of_projection_origin": 10.0, "latitude_of_projection_origin": 52.0}
    crs |= {"false_easting": 0.0, "false_northing": 0.0}
    values = 280 + np.random.default_rng(0).random((48, 2, 4, 4), "f4")
    pressure = {"standard_name": "surface_air_pressure", "units": "Pa"}
    data = xarray.Dataset(
        {
            "t": (("time", "lev", "y", "x"), values, about | {"grid_mapping": "crs: x y"}),
            "time_bnds": (("time", "nv"), np.stack([time - half, time + half], 1)),
            "ps": (("y", "x"), np.full((4, 4), 1e5), pressure),
            "ptop": ((), 1e3, {"standard_name": "air_pressure_at_top_of_atmosphere_model"}),
            "crs": ((), np.int32(0), crs),
        },
        {
            "time": ("time", time, {"standard_name": "time", "bounds": "time_bnds"}),
            "lev": ("lev", [0.5, 0.9], sigma),
            "reftime": ((), time[0], {"standard_name": "forecast_reference_time"}),
        },
        {"license": "CC-BY-4.0", "title": "Observations"},
    )
    for axis in "xy":
        about = {"standard_name": f"projection_{axis}_coordinate", "units": "m"}
        data.coords[axis] = axis, 1e3 * np.arange(4), about | {"axis": axis.upper()}
    data.time.encoding["units"], data.ptop.attrs["units"] = "hours since 2024-01-01", "Pa"
    return data


def test_a_forecast_keeps_what_cf_requires_and_states_its_own_origin(tmp_path):
    projected().to_netcdf(tmp_path / "past.nc")
    data = series(tmp_path / "past.nc")
    task = briefly(Forecaster(SMOOTH, quantiles=[0.1]), data)
    write_dataset(predicted(task, data), tmp_path / "forecast.nc")
    raw = xarray.load_dataset(tmp_path / "forecast.nc", decode_cf=False)
    assert {"crs", "ps", "ptop"} <= set(raw.variables) and "reftime" not in raw.variables
    assert raw.t.grid_mapping == "crs: x y" and raw.t.attrs["coordinates"].split() == [ORIGIN]
    assert not any("_FillValue" in raw[name].attrs for name in (*raw.coords, "time_bnds"))
    assert raw.attrs.keys() == {"Conventions", "title", "history", "license"}
    found = xarray.load_dataset(tmp_path / "forecast.nc")
    assert found[ORIGIN] == projected().time[-1]
    days = pd.to_datetime(["2024-02-18", "2024-02-19", "2024-02-19", "2024-02-20"])
    np.testing.assert_array_equal(found[found.time.bounds].values.ravel(), days)


def test_the_file_can_be_written_again_once_the_run_has_ended():
    sea().to_netcdf("sea.nc")
    with Run(Forecaster(SMOOTH), data := series("sea.nc"), trainer={"max_steps": 1}) as run:
        run.fit()
    (sea() + 1).to_netcdf("sea.nc")
    assert data.source[:1].nanmean() == pytest.approx(float(sea().sst[0].mean()) + 1)
