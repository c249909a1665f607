"""A predictor gives what a trainer's prediction does, and needs none."""

from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer

from td_lightning import Forecaster
from tests.td_lightning.forecasting.support import forecaster, sales
from tests.td_lightning.tasks.small import GRU, fitted, series, trainer


class Doubling(Forecaster):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


@pytest.mark.parametrize(
    ("kind", "options", "precision"),
    [
        (Forecaster, {"quantiles": [0.1, 0.9], "predict_horizon": 7}, "32-true"),
        (Forecaster, {"unroll": 2}, "64-true"),
        (Forecaster, {"predict_horizon": 2}, "bf16-mixed"),
        (Doubling, {}, "bf16-true"),
    ],
)
def test_it_forecasts_as_a_trainer_does(kind, options, precision):
    task = kind(GRU, **options)
    fitted(task, series())
    predictor = task.to_predictor().to(torch.device("cpu"), precision)
    found = predictor.forecast(series(), task.predict_horizon)
    (outputs,) = trainer(precision=precision).predict(task, series())
    assert torch.equal(found, outputs["prediction"][0].float())


def test_a_table_forecaster_reads_its_checkpoint_once_and_builds_no_trainer():
    model = forecaster(trainer={"max_steps": 1}, refit=False).fit(sales())
    first = model.predict()
    with mock.patch.object(torch, "load", None), mock.patch.object(Trainer, "__init__", None):
        assert len(model.predict(sales().query("store == 7"), 9)) == 3 * 9
        assert model.predict().equals(first)
