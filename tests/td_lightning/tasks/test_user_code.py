"""A user's loss, metrics and plain head, with no subclass."""

import pytest
import torch
import torchmetrics
from torch import nn

import td_core
from td_lightning import CellRegressor, Classifier, Forecaster, Imputer, Segmenter
from tests.td_lightning.tasks.small import DATA, GRU, fitted, scores, table


def trained(kind, **options):
    torch.manual_seed(0)
    task = kind(GRU, **options)
    task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), 0.1)
    return task, fitted(task, DATA[kind](), limit_train_batches=2)


@pytest.mark.parametrize(
    ("kind", "ours", "own"),
    [
        (Forecaster, "mae", nn.L1Loss()),
        (Forecaster, "mse", lambda prediction, target: (prediction - target) ** 2),
        (Imputer, "mae", "torch.nn.functional.l1_loss"),
        (
            Imputer,
            {"kind": "mse", "scale": "none"},
            {"class_path": "torch.nn.MSELoss", "scale": "none"},
        ),
        (CellRegressor, None, {"class_path": "torch.nn.SmoothL1Loss", "init_args": {"beta": 0.2}}),
        (Classifier, None, nn.CrossEntropyLoss),
        (Segmenter, None, nn.CrossEntropyLoss(reduction="none")),
    ],
)
def test_an_own_loss_trains_as_ours_does_and_sees_no_gap(kind, ours, own):
    (first, one), (second, other) = trained(kind, loss=ours), trained(kind, loss=own)
    torch.testing.assert_close(second.state_dict(), first.state_dict())
    torch.testing.assert_close(*(t.callback_metrics["val/loss"].float() for t in (one, other)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "torch.nn.NoSuchLoss"}, "model.loss: cannot make"),
        ({"loss": nn.Bilinear(1, 1, 1)}, "neither trained nor saved"),
        ({"loss": lambda prediction, target: 1.0}, "must return a tensor"),
        ({"metrics": [nn.L1Loss()]}, "takes torchmetrics objects"),
        ({"metrics": ["torchmetrics.R2Score"] * 2}, "Name them"),
        ({"metrics": {"mae": "torchmetrics.R2Score"}}, "already one of"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        trained(Forecaster, **options)


def test_own_metrics_see_the_observed_targets_of_one_evaluation():
    task = Forecaster(GRU, quantiles=[0.9], metrics=[torchmetrics.MeanAbsoluteError()])
    fitted(task, DATA[Forecaster]())
    found = scores(task, DATA[Forecaster]())
    assert found["test/mean_absolute_error"] == pytest.approx(found["test/mae"])

    recall = {"class_path": "torchmetrics.classification.MulticlassRecall"}
    recall["init_args"] = {"num_classes": 2, "average": None}
    task = Segmenter(
        GRU, metrics={"right": torchmetrics.Accuracy("multiclass", num_classes=2), "recall": recall}
    )
    found = scores(task, DATA[Segmenter]())
    assert found["test/right"] == pytest.approx(found["test/accuracy"])
    assert {"test/recall_0", "test/recall_1"} < set(found)


def test_a_checkpoint_holds_no_object_and_asks_for_it_only_to_score(tmp_path):
    task, trainer = trained(Forecaster, loss=nn.L1Loss())
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    loaded = Forecaster.load_from_checkpoint(tmp_path / "own.ckpt", weights_only=True)
    assert table(loaded, DATA[Forecaster]()).equals(table(task, DATA[Forecaster]()))
    with pytest.raises(ValueError, match="Pass it again"):
        scores(loaded, DATA[Forecaster]())


@pytest.mark.parametrize("quantiles", [[], [0.1, 0.9]])
def test_the_plain_head_is_one_linear_map(quantiles, tmp_path):
    task, _ = trained(Forecaster, readout="linear", quantiles=quantiles)
    assert [type(part) for part in task.model.readout.children()] == [nn.LayerNorm, nn.Linear]
    td_core.save(task.model, tmp_path / "plain.safetensors")
    batch = DATA[Forecaster]().batch("test", [0])
    forecast = td_core.load(tmp_path / "plain.safetensors")(batch["values"], batch["times"])
    torch.testing.assert_close(forecast, task.eval()(batch["values"], batch["times"]))
    assert forecast.shape == (1, 3, 3, 1, *[3] * bool(quantiles))
    assert not quantiles or (forecast.diff() >= 0).all()
