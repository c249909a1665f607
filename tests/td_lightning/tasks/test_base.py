"""What all tasks share."""

import io
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import td_core
from td_core import registry
from td_core.checkpoint import load, save
from td_lightning import CellRegressor, Classifier, Forecaster, Imputer, Segmenter
from td_lightning.factory.design import DEFAULT_BACKBONE
from td_lightning.tasks.series import history_of
from tests.td_lightning import fields
from tests.td_lightning.tasks.small import (
    DATA,
    GRU,
    fitted,
    sales,
    scores,
    series,
    table,
    trainer,
)


@pytest.mark.parametrize("kind", DATA)
def test_a_task_trains_reloads_scores_exports_predicts_and_draws(kind):
    task, data = kind(GRU), DATA[kind]()
    fitting = fitted(task, data)
    assert {"train/loss", "val/loss"} <= set(fitting.callback_metrics)
    fitting.save_checkpoint("last.ckpt")
    again = kind.load_from_checkpoint("last.ckpt", weights_only=True)

    assert scores(again, DATA[kind](5)) == pytest.approx(scores(task, data), rel=1e-5)
    pd.testing.assert_frame_equal(table(again, DATA[kind]()), table(task, data))
    save(again.model, "model.safetensors")
    batch = data.batch("test", [0, 1])
    older = history_of(batch.get("history"))
    exported = load("model.safetensors")(batch["values"], batch.get("times"), history=older)
    assert torch.equal(exported, task.eval().answer(batch))
    # Drawing fails on these labels if they are taken for mathematics.
    again.picture(data).savefig(io.BytesIO(), dpi=20)


@pytest.mark.filterwarnings("error:With n_layers")
@pytest.mark.parametrize("backbone", [{}, {"d_model": 8}, {"kind": "gru"}])
def test_a_backbone_is_as_deep_as_the_lattice_needs_and_may_be_left_out(backbone):
    task, data = Forecaster(backbone), series(sales().assign(town="a"), axes=["town", "shop"])
    task.build(data)
    built, expected = task.model.backbone, {**DEFAULT_BACKBONE, **(backbone or {})}
    assert registry.kind_of("model", type(built)) == expected["kind"]
    assert {"time", "town", "shop"} == set(built.plan.axes) and built.absent == "skip"
    assert built.d_model == (64 if "kind" in (backbone or {}) else expected["d_model"])


@pytest.mark.parametrize("task", [Classifier, Segmenter, CellRegressor, Forecaster])
def test_a_grid_gets_a_gru_unless_an_option_asks_for_a_mamba(task):
    def built(backbone):
        made = task(backbone)
        made.build(fields.series(fields.sea()) if task is Forecaster else DATA[task]())
        return made.model.backbone

    default = built(None)
    assert type(default) is td_core.GRU and type(built({"dropout": 0.1})) is td_core.GRU
    assert default.plan == built({"version": 3}).plan
    for options in ({"d_state": 4}, {"nd_method": "flatten"}):
        assert type(built(options)) is td_core.MambaND


def test_a_checkpoint_keeps_the_default_that_it_was_fitted_with(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("td_lightning.factory.design.GRID_BACKBONE", {"kind": "tcn", "levels": 1})
        fitted(Classifier({"d_model": 4}), DATA[Classifier]()).save_checkpoint("then.ckpt")
    resumed = Classifier({"d_model": 4})
    trainer(max_epochs=2).fit(resumed, DATA[Classifier](), ckpt_path="then.ckpt")
    for task in (resumed, Classifier.load_from_checkpoint("then.ckpt")):
        assert type(task.model.backbone) is td_core.TCN


def test_a_checkpoint_is_not_loaded_on_an_instance_which_would_stay_as_it_was():
    with pytest.raises(TypeError, match="load_from_checkpoint cannot be called on an instance"):
        Classifier().load_from_checkpoint("any.ckpt")


@pytest.mark.parametrize("kind", registry.kinds("model"))
def test_every_backbone_trains_by_its_kind_alone(kind):
    mixer = {"mixer": "gru"} if kind.startswith("axial_") else {}
    task, data = Forecaster({"kind": kind, "d_model": 8, **mixer}), series()
    fitting = fitted(task, data, max_steps=2, limit_val_batches=0)
    assert fitting.callback_metrics["train/loss"].isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in task.parameters())
    assert task.model.backbone.absent == (
        "zero" if kind in ("s4_nd", "axial_kernel", "folded") else "skip"
    )


@pytest.mark.parametrize("kind", DATA)
def test_a_task_runs_in_mixed_precision(kind):
    task, data = kind(GRU), DATA[kind]()
    fitting = fitted(task, data, precision="bf16-mixed")
    assert all(score.isfinite() for score in fitting.callback_metrics.values())
    outputs = fitting.predict(task, data)[0]
    assert len(task.predictions_table(outputs, data).dropna())


def test_a_checkpoint_brings_its_own_lattice_and_scaling():
    task = Forecaster(GRU)
    fitted(task, series()).save_checkpoint("last.ckpt")
    fewer = sales().query("shop != '007'").assign(units=lambda frame: 2 * frame["units"])
    fresh = Forecaster(GRU)
    with pytest.warns(UserWarning, match="lacks 1 cell"):
        trainer(max_epochs=2).fit(fresh, series(fewer), ckpt_path="last.ckpt")
    assert fresh.model.lattice == task.model.lattice
    assert torch.equal(fresh.model.scale.mean, task.model.scale.mean)


def test_a_resumed_run_ends_on_the_weights_of_an_unbroken_one(tmp_path):
    every = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken, resumed, faster = Imputer(GRU), Imputer(GRU), Imputer(GRU, lr=0.5)
    fitted(unbroken, DATA[Imputer](), max_epochs=2, callbacks=every, enable_checkpointing=True)
    for task in (resumed, faster):
        trainer(max_epochs=2).fit(task, DATA[Imputer](), ckpt_path="epoch=0.ckpt")
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    rates = [task.trainer.optimizers[0].param_groups[0]["lr"] for task in (faster, resumed)]
    assert rates[0] / rates[1] == pytest.approx(0.5 / 3e-3)


def test_a_checkpoint_of_another_model_task_or_window_is_refused():
    fitted(Forecaster(GRU), series(), max_steps=1).save_checkpoint("last.ckpt")
    for task, data, message in [
        (Forecaster(GRU | {"d_model": 4}), series(), "backbone.d_model is 4 here and 8 in"),
        (Forecaster(GRU, quantiles=[0.9]), series(), "readout.quantiles is"),
        (Imputer(GRU), DATA[Imputer](), "holds a forecaster"),
        (Forecaster(GRU), series(horizon=5), "horizon is 5.*predict_horizon"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer().test(task, data, ckpt_path="last.ckpt")
    stored = torch.load("last.ckpt")
    stored["td_task"]["version"] += 1
    torch.save(stored, "newer.ckpt")
    with pytest.raises(ValueError, match="Upgrade"):
        Forecaster.load_from_checkpoint("newer.ckpt")


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (lambda: Forecaster(GRU), Classifier, "needs a data_modules.SeriesDataModule"),
        (lambda: Forecaster(GRU), Imputer, "horizon of at least 1"),
        (lambda: Imputer(GRU), Forecaster, "needs horizon: 0"),
        (lambda: Classifier(GRU), Segmenter, "use td_lightning.Segmenter"),
        (lambda: Segmenter(GRU), CellRegressor, "use td_lightning.CellRegressor"),
        (lambda: Classifier(GRU, readout="per_cell"), Classifier, "from: cross_attention, pool"),
        (
            lambda: Forecaster(GRU, readout="impute"),
            Forecaster,
            "from: analog, change, fold, forecast",
        ),
        (lambda: Forecaster(GRU, readout={"horizon": 1}), Forecaster, "follows from the data"),
        (lambda: Forecaster(GRU | {"dim": 2}), Forecaster, "backbone.dim follows from the data"),
        (lambda: Forecaster(GRU | {"layrs": 2}), Forecaster, "Unknown key backbone.layrs"),
        (lambda: Forecaster(GRU, features={"values": 2}), Forecaster, "key in features"),
        (lambda: Forecaster(torch.nn.GRU(1, 1)), Forecaster, "mapping of options"),
        (lambda: Forecaster(GRU, quantiles=[10, 90]), Forecaster, "between 0 and 1"),
        (lambda: Imputer(GRU, hide=20), Imputer, "hide is a share"),
    ],
)
def test_mistakes_are_refused_before_training(make, data, message):
    with pytest.raises(ValueError, match=message):
        fitted(make(), DATA[data]())


def test_an_untrained_task_can_be_scored_and_then_trained_but_does_not_predict():
    with pytest.raises(ValueError, match="no trained model"):
        table(Forecaster(GRU), series())
    task = Forecaster(GRU)
    got = scores(task, series())
    assert got["test/mae"] == pytest.approx(got["test/seasonal/mae"], rel=0.01)
    assert fitted(task, series()).callback_metrics["train/loss"] > 0
    assert all(module.training for module in task.modules())


def test_a_checkpoint_of_version_1_scores_as_it_did_and_resumes():
    path = Path(__file__).parents[1] / "stored/v1/task.ckpt"
    task = Forecaster.load_from_checkpoint(path, weights_only=True)
    assert scores(task, series())["test/mae"] == pytest.approx(4.115575, rel=1e-5)
    fitting = trainer(max_epochs=2)
    fitting.fit(Forecaster(**task.hparams), series(), ckpt_path=path)
    assert fitting.global_step == 8


@pytest.mark.parametrize(("kind", "horizon"), [(Forecaster, 3), (Imputer, 0)])
def test_scaled_scores_keep_the_trained_scale_on_data_with_no_training_split(kind, horizon):
    frame = sales(shops=["NA"])
    task, data = kind(GRU), series(frame, horizon=horizon)
    task.build(data)
    got = scores(task, series(frame, horizon=horizon, split=(0, 0, 1)))
    spread = frame["units"][:42].std(ddof=0)
    assert got["test/scaled_mae"] == pytest.approx(got["test/mae"] / spread, rel=1e-5)
