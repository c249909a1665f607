import pytest
import torch
from torch.testing import assert_close

import td_core
from td_core.lattice import Lattice
from td_core.pipeline.postprocess import Calibration
from tests.td_core.pipeline.whole import FORECAST, SPARSE, config, whole

LEVELS = FORECAST | {"quantiles": [0.1, 0.5, 0.9]}
LINEAR = {"kind": "linear", "input_len": 6, "horizon": 4}
ROWS = tuple((1 + lead / 4, 1.0, 0.5) for lead in range(6))
N = SPARSE.n_valid


@pytest.mark.parametrize("readout", [FORECAST, LINEAR])
@pytest.mark.parametrize("quantiles", [[], [0.1, 0.5, 0.9]])
def test_the_mean_is_one_more_entry_and_feeds_itself_in_a_rollout(readout, quantiles):
    model = whole(readout | {"quantiles": quantiles, "mean": True}, scale="history")
    x, parts = torch.randn(2, 6, N, 1), model.readout
    y = model.rollout(x, 8)
    assert y.shape == (2, 8, N, 1, max(len(quantiles), 1) + 1)
    assert_close(y[:, :4], model(x))
    for part in (parts.point, parts.mean_of):
        later = model(torch.cat([x[:, 4:], part(y[:, :4])], 1), history=x[:, :4])
        assert_close(part(y[:, 4:]), part(later))
    assert (parts.point(y) != parts.mean_of(y)).all()


@pytest.mark.parametrize("readout", [FORECAST, LEVELS | {"mean": True}])
def test_only_a_series_that_was_never_negative_is_floored(readout):
    models = []
    for floor in (False, True):
        torch.manual_seed(0)
        models.append(whole(readout, scale="history", floor_at_zero=floor))
    x, older = torch.randn(2, 64, 6, N, 1).relu()
    x[:, 0, 0], older[:, 0, 1] = -0.1, -0.1
    plain, floored = (model(x, history=older) for model in models)
    assert (plain < 0).transpose(0, 2).flatten(1).any(1).all()
    assert_close(floored[:, :, :2], plain[:, :, :2])
    assert_close(floored[:, :, 2:], plain[:, :, 2:].relu())


def test_calibration_stretches_each_lead_and_grows_past_its_last_row():
    model, x = whole(LEVELS | {"mean": True}, scale="history"), torch.randn(2, 6, N, 1)
    plain = model.rollout(x, 11)
    model.calibration = Calibration(stretch=ROWS, growth=0.5)
    followed = [0, 1, 2, 3, 4, 5, 2, 3, 4, 5, 2]
    grown = (torch.arange(1, 12) / (torch.tensor(followed) + 1)).sqrt()[:, None]
    factors = (torch.tensor(ROWS)[followed] * grown)[:, None, None]
    own = plain[..., :3] - plain[..., 1:2]
    wider = torch.where(own[:, followed].abs() > own.abs(), own[:, followed], own)
    assert not wider.equal(own) and not wider.equal(own[:, followed])
    expected = plain[..., 1:2] + factors * wider
    assert_close(model.rollout(x, 11), torch.cat([expected, plain[..., 3:]], -1))
    assert_close(model.train()(x), plain[:, :4])


def test_a_quantile_on_the_floor_stays_there():
    model = whole(LEVELS, scale="history", floor_at_zero=True)
    x = torch.randn(16, 6, N, 1).relu()
    plain = model(x)
    model.calibration = Calibration(stretch=((0.5, 1.0, 1.0),) * 4)
    assert ((plain[..., 0] == 0) & (plain[..., 1] > 0)).any()
    assert (model(x) == 0).equal(plain == 0)


def test_calibration_follows_a_model_into_files_blocks_and_other_lattices(tmp_path):
    model = whole(LEVELS, scale="history", block_cells=4)
    model.block(0)
    model.calibration = Calibration(stretch=ROWS, growth=0.25)
    td_core.save(model, tmp_path / "model.pt")
    other = model.on(Lattice((2, 2), SPARSE.names))
    for copy in (td_core.load(tmp_path / "model.pt"), other, model.block(0)):
        assert copy.calibration == model.calibration
    x, cells = torch.randn(2, 6, N, 1), model.blocks[0]
    assert_close(model(x)[:, :, cells], model.block(0)(x[:, :, cells]))


@pytest.mark.parametrize(
    ("readout", "stretch", "message"),
    [
        (FORECAST, ROWS, "forecasts quantiles"),
        (LEVELS, ROWS[:3], "at least 4 rows"),
        (LEVELS, [[1, 1]] * 4, "3 factors"),
        (LEVELS, [[1, 1, -1]] * 4, "positive"),
    ],
)
def test_a_calibration_that_does_not_fit_is_refused(readout, stretch, message):
    with pytest.raises(ValueError, match=message):
        td_core.build(config(readout) | {"calibration": {"stretch": stretch}})


@pytest.mark.parametrize("readout", [FORECAST, LEVELS])
def test_the_mean_moves_from_the_median_but_not_below_zero(readout, tmp_path):
    model = whole(readout | {"mean": True}, scale="history", floor_at_zero=True)
    x, parts = torch.randn(16, 6, N, 1).relu(), model.readout
    plain = model(x)
    rows = ((1.0, 1.0, 1.0),) * 4 if parts.quantiles else ()
    model.calibration = Calibration(stretch=rows, mean=2.0)
    td_core.save(model, tmp_path / "model.pt")
    moved = td_core.load(tmp_path / "model.pt")(x)
    twice = 2 * parts.mean_of(plain) - parts.point(plain)
    assert (twice < 0).any() and (twice > parts.mean_of(plain)).any()
    assert_close(parts.mean_of(moved), twice.relu())
    assert_close(moved[..., :-1], plain[..., :-1])


@pytest.mark.parametrize(("factor", "message"), [(1.5, "forecasts the mean"), (0, "positive")])
def test_a_factor_for_the_mean_that_does_not_fit_is_refused(factor, message):
    with pytest.raises(ValueError, match=message):
        td_core.build(config(FORECAST) | {"calibration": {"mean": factor}})
