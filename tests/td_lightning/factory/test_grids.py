"""From a source to the model: periodic axes, another resolution, and crops."""

import numpy as np
import pytest
import torch

import td_core as td
from td_lightning import CellRegressor, Forecaster, Imputer, Segmenter
from td_lightning.factory import grids
from tests.td_lightning.fields import (
    SMOOTH,
    TINY,
    briefly,
    flows,
    full,
    predicted,
    samples,
    sea,
    series,
)
from tests.td_lightning.tasks.small import scores, table


@pytest.mark.parametrize("periodic", ["lon", None])
def test_with_positions_off_rolling_the_file_rolls_the_forecast(periodic):
    field = sea().fillna(20.0)
    data = series(field, periodic=periodic)
    task = briefly(Forecaster(SMOOTH, {"embed": False}, {"season": 1}, lr=0.1), data)
    assert any("round the globe" in note for note in data.info.notes) == (not periodic)
    rolled = predicted(task, series(field.roll(lon=2), periodic=periodic))
    miss = abs(rolled - predicted(task, data).roll(lon=2)).sst.max()
    assert miss < 1e-5 if periodic else miss > 1e-3


def test_a_test_set_at_another_resolution_goes_through_model_on():
    task = briefly(CellRegressor(SMOOTH), samples(flows(8), flows(8)))
    fine = flows(16)
    moved = task.model.on(td.Lattice((16, 16), ("x", "y"))).eval()
    expected = moved(torch.from_numpy(fine.k.values)[..., None])[..., 0].detach().numpy()
    for data in (samples(flows(8), fine), samples(fine, split=(0.0, 0.0, 1.0))):
        np.testing.assert_allclose(predicted(task, data).p, expected, rtol=1e-5)
        assert scores(task, data)["test/mae"] == pytest.approx(abs(expected - fine.p.values).mean())
        assert len(table(task, data)) == 20 * 256


def test_a_fit_can_have_a_finer_test_set_unless_it_counts_labels():
    data = samples(flows(8), flows(16))
    assert scores(briefly(CellRegressor(SMOOTH), data), data)["test/samples"] == 20
    with pytest.raises(ValueError, match="does not read that axis's coordinates"):
        briefly(CellRegressor(SMOOTH, {"grid": []}), samples(flows(8), flows(16)))


def test_a_forecaster_moves_to_a_finer_grid_that_runs_the_other_way():
    task = briefly(Forecaster(SMOOTH, cell_weights="latitude"), series(sea(), periodic="lon"))
    fine = sea(rows=8, columns=12)
    south, north = (series(each, periodic="lon") for each in (fine, fine.sortby("lat")))
    first, second = predicted(task, south), predicted(task, north)
    assert task._running.backbone.step_scale == pytest.approx({"time": 1, "lat": 0.5, "lon": 0.5})
    assert first.sst.count() == 2 * 95 and second.lat[0] < second.lat[1]
    assert abs(first - second).sst.max() < 1e-5
    assert scores(task, south) == pytest.approx(scores(task, north))


def test_fine_tuning_follows_the_spacing_only_on_the_same_ground(tmp_path):
    td.save(briefly(Forecaster(SMOOTH), series(sea())).model, path := tmp_path / "m.safetensors")
    fine = sea(rows=8, columns=12)
    for field, step, start in (
        (fine, 0.5, 0),
        (fine.assign_coords(lon=fine.lon + 1000), None, 1000),
    ):
        task = Forecaster(weights=str(path))
        task.build(series(field))
        assert task.model.backbone.step_scales(task.model.lattice)["lon"] == (step or 1)
        assert task.model.encoder.grid["lon"].start == start


@pytest.mark.parametrize("kind", [Forecaster, full(Imputer), CellRegressor, full(Segmenter)])
def test_a_crop_is_answered_as_the_models_own_tile_is(kind):
    if kind in (Forecaster, Imputer):
        data, crop = series(sea(), 2 * (kind is Forecaster), periodic="lon"), {"lat": 3, "lon": 4}
    else:
        field = flows().where(flows().x + flows().y > 1)
        data, crop = (
            samples(field, target="p" if kind is CellRegressor else "soil"),
            {"x": 5, "y": 5},
        )
    unroll = {"unroll": 2, "cell_weights": "latitude"} if kind is Forecaster else {}
    task = briefly(kind(TINY, features={"crop": crop}, **unroll), data).eval()
    size, tiles = data.size("train"), task.model.tiles
    assert len(tiles) == 4 and data.n_items("train") == 4 * size
    batch = data.items("train", [1, 3 * size + 1])
    answers, whole = task.answer(batch), data.batch("train", [1])
    axis = whole["values"].ndim - 2
    for answer, number in zip(answers, (0, 3), strict=True):
        cells = tiles[number].cells
        part = {
            k: x.index_select(axis, cells) if x.ndim == axis + 2 else x for k, x in whole.items()
        }
        expected = task._answer(task.model.block(number), part)
        torch.testing.assert_close(answer[None].narrow(axis, 0, len(cells)), expected)
    found = scores(task, data)
    assert np.isfinite(list(found.values())).all()
    assert found.get("test/windows", found.get("test/samples")) == data.size("test")
    first = next(iter(predicted(task, data).data_vars.values()))
    assert first.notnull().any(first.dims[0]).sum() == data.lattice.n_valid


def test_a_large_grid_is_cropped_unless_the_config_says_not(monkeypatch):
    monkeypatch.setattr(grids, "MOST_CELLS", 63)
    for options, crop in (
        ({}, {"x": 64, "y": 64}),
        ({"encoder": {"size": {"x": 3}}}, {"x": 66, "y": 64}),
        ({"features": {"crop": None}}, None),
    ):
        task = CellRegressor(TINY, **options)
        task.build(samples(flows()))
        assert task.model.features.crop == crop and task.model.grid == ("x", "y")
