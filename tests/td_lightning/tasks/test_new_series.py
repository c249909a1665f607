"""Series that start late, stop, never vary or are new; large lattices; and trained weights."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import td_core
from data_modules import SampleDataModule, SeriesDataModule, TableSource
from data_modules.batching import windows
from data_modules.batching.spec import DataSpec
from data_modules.reading import reader
from td_core.data import TensorSource
from td_lightning import Classifier, Forecaster, Imputer
from tests.td_lightning.tasks.small import GRID, GRU, fitted, scores, table, trainer

DAYS = pd.date_range("2024-01-01", periods=80)


def rows(**items):
    """A table from each item's values, which end on the last day unless they end in None."""
    frames = [
        pd.DataFrame({"item": name, "date": DAYS[-len(units) :], "units": units}).dropna()
        for name, units in items.items()
    ]
    return pd.concat(frames, ignore_index=True)


def counts(mean, n=80, seed=0):
    return np.random.default_rng(seed).poisson(mean, n).tolist()


def module(frame, axes=("item",), horizon=3, source=None, **options):
    source = TableSource(frame, list(axes), "date", ["units"], **source or {})
    return SeriesDataModule(source, 14, horizon, **options)


def trained(frame, task=None, **options):
    task = task or Forecaster(GRU, quantiles=[0.1, 0.9])
    return task, fitted(task, module(frame, **options), limit_train_batches=3)


def by_item(task, data, column="units"):
    return table(task, data).groupby("item")[column]


def test_late_constant_and_stopped_series_keep_to_their_own_past():
    fading = [*np.linspace(200, 2, 60), *[None] * 20]
    frame = rows(big=counts(25_000), late=counts(3, 11), flat=[7.3] * 80, fading=fading)
    task, _ = trained(frame)
    with pytest.warns(UserWarning, match="last 14 steps for 1 cell.*'fading'"):
        forecast = table(task, module(frame, stopped_series="forecast")).set_index("item")
    assert forecast.loc["late", "units"].between(0, 8).all()
    assert (forecast.loc["late", "units_q0.9"] - forecast.loc["late", "units_q0.1"]).max() < 6
    assert (forecast.loc["flat"].filter(like="units") == np.float32(7.3)).all(axis=None)
    assert list(forecast.loc["fading", "units"]) == [2, 2, 2]
    assert set(table(task, module(frame))["item"]) == {"big", "late", "flat"}


@pytest.mark.parametrize("quantiles", [(), (0.1, 0.9)])
def test_small_series_that_begin_after_training_borrow_nothing_from_large_ones(quantiles):
    trial = [3, 5, 1, 2, 7, 3, 4, 2, 3, 4, 3, *[None] * 15]
    week = 1 + 0.3 * np.sin(np.arange(80) * 2 * np.pi / 7)
    frame = rows(bread=counts(5000 * week), milk=counts(2e4 * week), new=counts(3, 20), trial=trial)
    task = Forecaster(GRU, quantiles=quantiles)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fitted(task, module(frame, split=(50, 10, 20)), max_epochs=10)
    assert not [warning for warning in caught if "overridden" in str(warning.message)]
    forecast = table(task, module(frame)).query("item in ('new', 'trial')")
    means = forecast.groupby("item").mean(numeric_only=True)
    assert means["units"].between(2, 4).all()
    if quantiles:
        assert means["units_q0.1"].between(0, 2.5).all()
        assert means["units_q0.9"].between(3.5, 6).all()
        assert (means["units_q0.9"] - means["units_q0.1"] > 2).all()


def test_each_silent_target_of_a_cell_is_named():
    frame = rows(a=counts(9), b=counts(9), c=counts(9)).assign(visits=counts(70, 240))
    frame.loc[frame["item"] == "b", "visits"] = np.nan
    frame.loc[(frame["item"] == "c") & (frame["date"] > DAYS[50]), "visits"] = np.nan
    source = TableSource(frame, ["item"], "date", ["units", "visits"])
    data = SeriesDataModule(source, 14, 3, stopped_series="omit")
    task = Forecaster(GRU)
    task.build(data)
    with (
        pytest.warns(UserWarning, match="no history at all for one or more targets of 1 cell.*'b'"),
        pytest.warns(UserWarning, match="last 14 steps for 1 cell.*'c'"),
    ):
        assert set(table(task, data)["item"]) == {"a", "b", "c"}

    imputer, data = Imputer(GRU), SeriesDataModule(source, 14, 0)
    imputer.build(data)
    with pytest.warns(UserWarning, match="no history at all for .*1 cell.*'b'"):
        table(imputer, data)


def test_the_unit_of_a_covariate_that_changes_for_the_first_time_does_not_matter():
    torch.manual_seed(0)
    lattice = {"shape": [1], "time": True}
    model = td_core.build(
        {
            "model": {**GRU, "lattice": lattice},
            "readout": {"kind": "forecast", "input_len": 4, "horizon": 2},
            "features": {"known": ["price"], "scale": "history"},
        }
    )
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    values, price = torch.rand(1, 4, 1, 1), torch.tensor([5.0, 5, 5, 5, 4, 4]).view(1, 6, 1, 1)
    answer = model(values, None, price)
    assert_close(model(values, None, 100 * price), answer)
    assert not torch.allclose(model(values, None, torch.full_like(price, 5)), answer)


@pytest.mark.parametrize("kind", [Forecaster, Imputer])
def test_multiplying_one_series_changes_neither_training_nor_the_others(kind):
    answers = []
    for factor in (1, 1024):
        torch.manual_seed(0)
        frame = rows(a=counts(9), b=[factor * n for n in counts(5, seed=1)]).drop([20, 100])
        horizon = 3 * (kind is Forecaster)
        task = kind(GRU)
        fitted(task, module(frame, horizon=horizon, split=(0.6, 0.2, 0.2)))
        answers.append(table(task, module(frame, horizon=horizon)))
    factor = np.where(answers[0]["item"] == "b", 1024, 1)
    np.testing.assert_allclose(answers[1]["units"], answers[0]["units"] * factor, rtol=1e-5)


def test_a_series_with_no_spread_adds_no_loss():
    task, _ = trained(rows(a=counts(9)))
    data = module(rows(a=[5] * 70 + [900] * 10), split=(67, 0, 3))
    assert scores(task, data)["test/loss"] == 0
    data = module(rows(a=[5] * 70 + [900] * 10), split=(70, 0, 3))
    found = scores(task, data)
    assert found["test/loss"] == 0 and found["test/mae"] == 895


def test_a_series_with_no_spread_is_kept_from_the_users_own_loss():
    data = module(rows(a=counts(9), b=[5] * 70 + [900] * 10), split=(70, 0, 3))
    ours, own = Forecaster(GRU, loss="mse"), Forecaster(GRU, loss=torch.nn.MSELoss())
    for task in (ours, own):
        torch.manual_seed(0)
        task.build(data)
    assert scores(own, data)["test/loss"] == pytest.approx(scores(ours, data)["test/loss"])


def test_new_series_are_forecast_unless_the_user_says_otherwise():
    known = {"a": counts(9), "c": counts(90, seed=1)}
    task, _ = trained(rows(**known))
    more = rows(**known, b=counts(500, 20))
    with pytest.warns(UserWarning, match="1 cell.*'b'.* get predictions too"):
        forecast = table(task, module(more))
    assert list(forecast["item"].unique()) == ["a", "b", "c"]
    assert forecast.query("item == 'b'")["units"].between(400, 600).all()

    data = module(more)
    values, moved = data.rows[:][None], task.model.on(data.lattice).eval()
    times = data.batch("predict", [0])["times"]
    alone = moved(values[:, -14:], times, history=values[:, :-14])[0, ..., 0, 1]
    np.testing.assert_allclose(alone.T.flatten().detach(), forecast["units"], rtol=1e-5)

    assert set(table(task, module(more, new_cells="drop"))["item"]) == {"a", "c"}
    with pytest.raises(ValueError, match="not trained on"):
        table(task, module(more, new_cells="error"))
    stored, _ = trained(rows(**known), scaling="cell")
    with pytest.raises(ValueError, match="not trained on"):
        table(stored, module(more))
    with pytest.raises(ValueError, match="stores a scale for each cell"):
        table(stored, module(more, new_cells="keep"))
    lone = Forecaster(GRU)
    lone.build(module(rows(a=counts(9)), scaling="cell"))
    with pytest.raises(ValueError, match="not trained on"):
        table(lone, module(more))


def test_a_series_with_no_history_is_estimated_and_named():
    frame = rows(a=counts(50), b=counts(50, seed=1))
    task, _ = trained(frame)
    launch = pd.DataFrame({"item": ["z"], "date": DAYS[-1] + pd.Timedelta(days=1), "units": np.nan})
    with pytest.warns(UserWarning, match="no history at all for 1 cell.*'z'"):
        forecast = by_item(task, module(pd.concat([frame, launch]))).mean()
    assert forecast["z"] == pytest.approx((forecast["a"] + forecast["b"]) / 2)


def test_static_covariates_are_what_a_new_label_is_known_by():
    def frame(**kinds):
        table = rows(**{name: counts(9) for name in kinds})
        return table.assign(kind=table["item"].map(kinds), size=table["item"].map(ord))

    static = {"static_covariates": ["kind", "size"]}
    task, _ = trained(frame(a="x", b="y"), Forecaster(GRU, lr=0.05), source=static)
    assert task.model.inputs.static.values.tolist() == [[0, 97], [1, 98]]
    one, other = (by_item(task, module(frame(a="x", c=k), source=static)).mean() for k in "xy")
    assert one["c"] != other["c"]
    with pytest.warns(UserWarning, match=r"'kind' has words that the model never saw \('z'\)"):
        table(task, module(frame(a="x", c="z"), source=static))
    with pytest.raises(ValueError, match="static covariates"):
        table(task, module(frame(a="x", b="y")))
    varying = frame(a="x", b="y")
    varying.loc[100, "kind"] = "x"
    with pytest.raises(ValueError, match=r"row 100, column 'kind'.*item='b'.* 'y' and 'x'"):
        module(varying, source=static).setup()


def shops():
    frames = [
        rows(**{f"i{i}": counts(5 + i, seed=10 * s + i) for i in range(7)}).assign(shop=f"s{s}")
        for s in range(3)
    ]
    return pd.concat(frames).query("not (shop == 's1' and item == 'i2')")


@pytest.mark.parametrize("scaling", [None, "cell"])
def test_blocks_score_each_cell_once_and_forecast_as_the_model_file_does(scaling, tmp_path):
    def data(frame=None, **options):
        frame = shops() if frame is None else frame
        return module(frame, ("shop", "item"), scaling=scaling, **options)

    weights = []
    for size, batches, frame in ((12, 1, shops()), (4, 3, shops().sample(frac=1, random_state=0))):
        torch.manual_seed(0)
        task = Forecaster({**GRU, "n_layers": 3}, features={"block_cells": 6})
        task.configure_optimizers = lambda task=task: torch.optim.SGD(task.parameters(), 0.1)
        fitted(task, data(frame, batch_size=size), accumulate_grad_batches=batches, max_steps=2)
        weights.append(task.state_dict())
    assert_close(*weights)
    assert len(task.model.blocks) > 3

    found, served = scores(task, data(batch_size=5)), data()
    assert found == pytest.approx(scores(task, served), rel=1e-5)
    td_core.save(task.model, tmp_path / "model.safetensors")
    model, whole = td_core.load(tmp_path / "model.safetensors"), served.batch("test", range(14))
    errors = []
    for values, times, targets, start in zip(
        *(whole[k] for k in ("values", "times", "targets", "start")), strict=True
    ):
        older = {} if scaling else {"history": served.rows[:start][None]}
        errors.append((model(values[None], times, **older)[0] - targets).abs().mean().item())
    assert found["test/windows"] == 14 and found["test/mae"] == pytest.approx(np.mean(errors))
    seasonal = (whole["seasonal"] - whole["targets"]).abs().mean().item()
    assert found["test/seasonal/mae"] == pytest.approx(seasonal)


@pytest.mark.parametrize("missing_rows", ["unobserved", "zero"])
@pytest.mark.parametrize("aligned", [False, True])
def test_blocks_of_a_table_too_large_to_hold_are_the_same(missing_rows, aligned, monkeypatch):
    def data(frame):
        options = {"missing_rows": missing_rows, "covariates": ["price"]}
        return module(frame.assign(price=frame.index % 5), ("shop", "item"), source=options)

    frame = shops().sample(frac=0.8, random_state=0)
    signature = data(frame.query("item != 'i0'") if aligned else frame).signature()
    serving = DataSpec(new_cells="keep", history=True, block_cells=6)
    batches = []
    for limit in (reader.HELD_VALUES, 0):
        monkeypatch.setattr(reader, "HELD_VALUES", limit)
        served = data(frame.query("item != 'i4'") if aligned else frame)
        served.align_to(signature, serving)
        assert isinstance(served.rows, TensorSource) == bool(limit)
        batches.append(served.items("test", range(served.n_items("test"))))
    assert_close(*batches, equal_nan=True, rtol=0, atol=0)


def test_capped_epochs_go_through_every_item_and_resume_exactly(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(windows, "CAPS", {"train": 100, "val": 50})
    monkeypatch.setattr(windows, "_FEWEST_ITEMS", 1)

    def run(epochs, checkpoint=None, **options):
        torch.manual_seed(0)
        task = Forecaster(GRU, features={"block_cells": 5}, warmup_steps=0)
        task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), 0.1)
        data, fitting = module(shops(), ("shop", "item"), **options), trainer(max_epochs=epochs)
        fitting.fit(task, data, ckpt_path=checkpoint)
        return task, data, fitting

    whole, data, _ = run(2)
    assert "An epoch takes" in capsys.readouterr().out
    run(1)[2].save_checkpoint(tmp_path / "first.ckpt")
    assert_close(
        run(2, tmp_path / "first.ckpt")[0].state_dict(), whole.state_dict(), rtol=0, atol=0
    )

    data.trainer = None
    loader, passes = data.train_dataloader(), data.n_items("train") // data.n_items("train", True)
    seen = [
        pair
        for _ in range(passes)
        for b in loader
        for pair in zip(b["block"].tolist(), b["start"].tolist(), strict=True)
    ]
    assert passes > 3 and len(set(seen)) == len(seen) > 0.9 * data.n_items("train")
    assert run(0, cap_epochs=False)[1].n_items("train", True) == data.n_items("train")


@pytest.mark.parametrize("file", ["model.safetensors", "last.ckpt", ""])
def test_weights_carry_over_to_other_labels_covariates_and_horizon(file, tmp_path, capsys):
    frame = rows(b=counts(9), c=counts(90, seed=1))
    first, fitting = trained(frame, Forecaster({**GRU, "plan": ["time+"], "n_layers": 1}, lr=0.05))
    fitting.save_checkpoint(tmp_path / "last.ckpt")
    td_core.save(first.model, tmp_path / "model.safetensors")

    wider = rows(a=counts(4), b=counts(9), c=counts(90, seed=1)).assign(price=lambda f: f.index % 3)
    data = module(wider, horizon=5, source={"covariates": ["price"]})
    second = Forecaster(weights=tmp_path / file, freeze=True)
    second.build(data)
    said = capsys.readouterr().out
    assert "Kept: backbone" in said and "Partly kept: encoder" in said
    then, now = (
        table(*pair).set_index(["item", "date"])
        for pair in ((first, module(frame)), (second, data))
    )
    np.testing.assert_allclose(now.loc[then.index], then, rtol=1e-4)

    before = {name: weight.clone() for name, weight in second.model.named_parameters()}
    fitted(second, data, limit_train_batches=2)
    moved = {
        name for name, weight in second.model.named_parameters() if not weight.equal(before[name])
    }
    assert "encoder.project.weight" in moved and not any("backbone" in name for name in moved)


def test_the_config_that_trained_some_weights_can_start_from_them(tmp_path):
    def frame(**heights):
        table = rows(**{name: counts(9) for name in heights})
        return table.assign(height=table["item"].map(heights))

    backbone = {"kind": "gru", "d_model": 8, "n_layers": "auto", "plan": "paired", "memory": {}}
    static = {"static_covariates": ["height"]}
    first = Forecaster(backbone, features={"minimum": 0})
    first.build(module(frame(a=100, b=300), source=static))
    td_core.save(first.model, path := tmp_path / "model.safetensors")

    second, data = Forecaster(backbone, weights=path), module(frame(b=300, c=900), source=static)
    second.build(data)
    assert second.model.backbone.plan == first.model.backbone.plan
    assert second.model.features.calendar == ("week",) and second.model.features.minimum is None
    assert second.model.inputs.static_scale.mean.item() == 200
    with pytest.raises(ValueError, match=r"backbone\.plan .* architecture comes from"):
        Forecaster(backbone | {"plan": ["time+"] * 3}, weights=path).build(data)

    monthly = frame(a=100)
    monthly["date"] = pd.date_range("2001-01-01", periods=80, freq="MS")
    second.build(module(monthly, source=static))
    assert second.model.features.calendar == ()


def test_weights_keep_the_classes_that_remain_and_refuse_another_architecture(tmp_path):
    def data(*classes):
        return SampleDataModule(TensorSource(torch.ones(30, 3, 4, 1), GRID), list(classes) * 10)

    first = Classifier(GRU)
    first.build(data("a", "c", "d"))
    td_core.save(first.model, path := tmp_path / "model.safetensors")
    second = Classifier(weights=str(path), freeze=["backbone"])
    second.build(data("b", "c", "a"))
    x = torch.rand(2, 3, 4, 1)
    assert_close(second(x)[:, [0, 2]], first(x)[:, :2])
    for options, message in [
        ({"backbone": {"d_model": 16}}, "architecture comes from"),
        ({"freeze": ["backbon"]}, "Did you mean 'backbone'"),
        ({"freeze": True}, "nothing to train"),
    ]:
        with pytest.raises(ValueError, match=message):
            Classifier(weights=str(path), **options).build(data("a", "c", "d"))
