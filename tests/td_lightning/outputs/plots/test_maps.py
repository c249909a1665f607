"""Maps: real coordinates, north up, shared colours."""

import numpy as np
import pytest

from td_lightning import CellRegressor, Forecaster, Imputer, Segmenter
from td_lightning.outputs.inspection import inspect
from td_lightning.outputs.plots.maps import data_maps
from tests.td_lightning.fields import TINY, flows, samples, sea, series


def picture(task, data):
    task.build(data)
    return [axes for axes in task.picture(data).axes if axes.get_title()]


def drawn(axes):
    """The centres' x and y, and the values there."""
    (mesh,) = axes.collections
    corners = mesh.get_coordinates()
    centres = (corners[1:, 1:] + corners[:-1, :-1]) / 2
    return centres[..., 0], centres[..., 1], mesh.get_array().filled(np.nan)


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "lat", "time")])
def test_a_forecasts_maps(order):
    field = sea()
    maps = picture(Forecaster(TINY), series(field.transpose(*order)))
    (x, y, truth), (*_, forecast), (*_, error) = map(drawn, maps[3:])
    assert maps[3].get_title() == "truth, 2024-01-12 18:00:00, lead 2"
    np.testing.assert_allclose(x[0], field.lon)
    np.testing.assert_allclose(y[:, 0], field.lat, atol=1e-5)
    np.testing.assert_array_equal(truth, field.sst[-1])
    np.testing.assert_allclose(error, forecast - truth)
    assert not any(axes.yaxis_inverted() or axes.xaxis_inverted() for axes in maps)
    limits = [axes.collections[0].get_clim() for axes in maps]
    assert len({limits[i] for i in (0, 1, 3, 4)}) == 1 and limits[2] == limits[5]
    assert limits[2][0] == -limits[2][1] and limits[2][1] >= np.nanmax(abs(error))


@pytest.mark.full
def test_the_other_tasks_draw_maps():
    for task, data, count in (
        (Imputer(TINY), series(sea(), 0), 9),
        (CellRegressor(TINY), samples(flows(), flows()), 12),
        (Segmenter(TINY), samples(flows(), flows(), "soil"), 12),
    ):
        maps = picture(task, data)
        assert len(maps) == count and maps[-1].get_title() == "error"
    np.testing.assert_array_equal(drawn(maps[0])[2], flows().k[0].T)  # x runs to the right.
    np.testing.assert_array_equal(drawn(maps[3])[2], drawn(maps[1])[2] != drawn(maps[2])[2])


def test_a_curved_grid_is_drawn_where_its_cells_lie():
    field = sea().drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    j, i = np.mgrid[:4, :6]
    field.coords["north"] = ("j", "i"), 50.0 - j + i / 4, {"units": "degrees_north"}
    field.coords["east"] = ("j", "i"), (357.0 + i) % 360, {"units": "degrees_east"}
    axes = data_maps(series(field)).axes[0]
    x, y, _ = drawn(axes)
    np.testing.assert_allclose([x, y], [357 + i, field.north])
    assert not axes.yaxis_inverted()


@pytest.mark.full
def test_inspect_draws_maps_of_a_grid_alone(tmp_path):
    inspect(series(sea()), tmp_path / "grid")
    inspect(series(sea(), grid=[]), tmp_path / "none")
    assert [path.parent.name for path in tmp_path.glob("*/maps.png")] == ["grid"]
