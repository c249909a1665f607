"""Independent runs of a system: their windows, rollouts, scores and predictions."""

import numpy as np
import pytest
import torch
import xarray

import td_core
from data_modules import ArraySource, SeriesDataModule
from data_modules.batching.spec import DEFAULT_SPLIT
from td_lightning import Forecaster
from tests.td_lightning.fields import SMOOTH, briefly, predicted
from tests.td_lightning.tasks.small import fitted, scores, table

LENGTHS = [6, 4, 5, 6, 3, 6, 5]


def counted():
    """A value is 100 times its run, plus its step."""
    runs = [100.0 * run + np.arange(n)[:, None] + np.zeros(4) for run, n in enumerate(LENGTHS)]
    return ArraySource(runs, axes=["time", "x"])


def waves(count=8, steps=6):
    """Waves that move round a ring by a cell in each step, and decay at a rate of their own."""
    random, x = np.random.default_rng(0), np.arange(8)
    phase, rate = random.random((2, count, 1, 1))
    t = np.arange(steps)[:, None]
    u = np.sin(2 * np.pi * (phase + (x - t) / 8)) * (1 - 0.1 * rate) ** t
    variables = {"u": (("run", "time", "x"), u.astype("f4")), "rate": ("run", rate.ravel())}
    return xarray.Dataset(variables, {"run": 10 * np.arange(count), "x": x})


def module(data, input_len=1, split=(4, 2, 2), **options):
    source = ArraySource(data, "u", samples="run", known_covariates=["rate"], periodic=["x"])
    return SeriesDataModule(source, input_len, 1, split, **options)


def test_windows_stay_inside_a_run_and_splits_hold_whole_runs():
    data = SeriesDataModule(counted(), 2, 2, [3, 2, 2])
    train = data.batch("train", range(data.size("train")))
    windows = torch.cat([train["values"], train["targets"]], 1)[:, :, 0, 0]
    assert windows[:, 0].tolist() == [0, 1, 2, 100, 200, 201] and (windows.diff() == 1).all()
    rollouts = data.batch("val", [0, 1])["targets"][:, :, 0, 0].nan_to_num(-1)
    assert rollouts.tolist() == [[302, 303, 304, 305], [402, -1, -1, -1]]
    assert data.batch("test", [0, 1])["last_value"][:, -1, 0, 0].tolist() == [501, 601]
    seen = np.concatenate([100 * run + np.arange(n) for run, n in enumerate(LENGTHS[:3])])
    assert data.scaling.mean.flatten().tolist() == pytest.approx([seen.mean()] * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_len": 6}, "longest train run has 6 steps"),
        ({"split": ["2024-01-01", "2024-02-01"]}, "Runs are split whole"),
        ({"split": [7, 1, 1]}, "runs"),
    ],
)
def test_impossible_windows_and_splits_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        SeriesDataModule(counted(), horizon=1, **options).train_dataloader()


@pytest.fixture(scope="module")
def task():
    torch.manual_seed(0)
    task = Forecaster(SMOOTH | {"d_model": 8}, lr=0.03)
    fitted(task, module(waves(), batch_size=10), max_epochs=30, limit_val_batches=0)
    return task.eval()


def rollout(model, data, start, steps):
    """By hand, a step at a time."""
    state, found = torch.tensor(data.u.values[:, start, None, :, None]), []
    rate = torch.tensor(data.rate.values).float().view(-1, 1, 1, 1).expand(-1, 2, 8, 1)
    with torch.no_grad():
        for _ in range(steps):
            found.append(state := model(state, covariates=rate))
    return torch.cat(found, 1)[..., 0].numpy()


def test_a_test_rolls_each_run_out_from_one_frame(task, tmp_path):
    td_core.save(task.model, tmp_path / "model.safetensors")
    runs = waves().isel(run=slice(6, 8))
    truth = runs.u.values[:, 1:]
    found, norm = scores(task, module(waves())), lambda x: np.linalg.norm(x, axis=-1)
    ours = rollout(td_core.load(tmp_path / "model.safetensors"), runs, 0, 5)
    for key, guess in {"test/": ours, "test/last_value/": runs.u.values[:, :1]}.items():
        error = norm(guess - truth)
        assert found[f"{key}relative_l2"] == pytest.approx((error / norm(truth)).mean(), rel=1e-4)
        vrmse = error / 8**0.5 / truth.std(-1)
        assert found[f"{key}vrmse"] == pytest.approx(vrmse.mean(), rel=1e-4)
    assert found["test/relative_l2"] < 0.3 * found["test/last_value/relative_l2"]
    by_lead = (norm(ours - truth) / norm(truth)).mean(0)
    np.testing.assert_allclose(task.breakdown.by_lead["relative_l2"], by_lead, rtol=1e-4)
    titles = [axes.get_title() for axes in task.picture(module(waves())).axes]
    assert {"u: truth", "u: rollout", "u: error"} <= set(titles)


def test_a_prediction_goes_on_from_each_runs_end(task, monkeypatch):
    monkeypatch.setattr(task, "predict_horizon", 3)
    first_frames = waves().isel(time=[0])
    data = module(first_frames, batch_size=3)
    found = predicted(task, data).u.transpose("run", "lead", "x")
    assert found.run.values.tolist() == first_frames.run.values.tolist()
    np.testing.assert_allclose(found, rollout(task.model, first_frames, 0, 3), atol=1e-5)
    rows = table(task, data).sort_values(["run", "time", "x"])
    np.testing.assert_allclose(rows["u"], found.values.ravel(), atol=1e-6)


def test_a_test_run_cannot_reach_the_model_nor_its_own_later_steps():
    changed = waves()
    changed.u[6:, 1:] += 5
    answers = []
    for data in (module(waves(), 1), module(changed, 1)):
        torch.manual_seed(0)
        task = briefly(Forecaster(SMOOTH, unroll=2, quantiles=[0.1, 0.9]), data)
        answers.append(task.examples(data, 2)[2])
    assert torch.equal(*answers) and (answers[0].diff(dim=-1) > 0).all()


def test_noise_moves_the_inputs_and_not_the_targets():
    data = module(waves(), 2, augment=[{"kind": "noise", "std": 0.1}])
    batch = data.batch("train", range(8))
    noisy = data.augmented(batch)
    assert torch.equal(noisy["targets"], batch["targets"])
    spread = (noisy["values"] - batch["values"]).std() / data.scaling.std[0, 0]
    assert float(spread) == pytest.approx(0.1, rel=0.25)


def test_a_prediction_has_its_runs_own_times_and_another_step_is_refused():
    task = briefly(
        Forecaster(SMOOTH), data := module(waves().assign_coords(time=2 + np.arange(6) / 10))
    )
    assert table(task, data).time.unique() == pytest.approx([2.6])
    np.testing.assert_allclose(predicted(task, data).time, np.full((8, 1), 2.6))
    with pytest.raises(ValueError, match=r"0\.1"):
        scores(task, module(waves().assign_coords(time=np.arange(6))))
    days = xarray.date_range("2024-01-01", periods=7)
    data = module(waves().assign_coords(time=days[:6]))
    found = predicted(briefly(Forecaster(SMOOTH), data), data)
    assert (found.time == days[6]).all() and (found.forecast_reference_time == days[5]).all()


def test_files_named_for_splits_are_never_split_otherwise(task):
    for name in ("train", "valid", "test", "eval"):
        waves(3).to_netcdf(f"{name}.nc")
    usual = {"split": DEFAULT_SPLIT}
    assert scores(task, module("test.nc", **usual))["test/windows"] == 3
    named = module(["test.nc", "valid.nc", "train.nc"], **usual)
    assert named.info.runs.names[::3] == ("train.nc:0", "valid.nc:0", "test.nc:0")
    with pytest.raises(ValueError, match="names give the split"):
        module(["train.nc", "test.nc"]).setup()
    with pytest.raises(ValueError, match=r"eval\.nc for none"):
        module(["train.nc", "eval.nc"], **usual).setup()


def test_runs_keep_their_surface_variables_and_what_is_left_out_is_named():
    runs = waves().assign(z=waves().u.expand_dims(level=[850, 500], axis=2))
    data = SeriesDataModule(ArraySource(runs, samples="run"), 1, 1)
    assert data.info.targets == ("u", "z_850", "z_500") and "'rate'" in data.info.notes[0]
    found = predicted(briefly(Forecaster(SMOOTH), data), data)
    assert dict(found.z.sizes) == {"run": 8, "lead": 1, "level": 2, "x": 8}
    assert "set samples: run" in ArraySource(runs).info.notes[0]
