"""Files of version 2 open whole, and forecast what they did when they were written.

``stored/v2`` holds one short fit on ``data()``: its checkpoint, which has the data's signature, its
model file, its model config and its forecast. It scales by history, runs in blocks, and has a
static covariate.
"""

from pathlib import Path

import pandas as pd
import torch

import td_core
from data_modules import SeriesDataModule, TableSource
from td_lightning import Forecaster
from tests.td_lightning.tasks.small import table

STORED = Path(__file__).parent / "stored"


def data():
    frame = pd.read_csv(STORED / "v1/sales.csv")
    frame["kind"] = frame["product"].str[0]
    roles = {"known_covariates": ["promo"], "static_covariates": ["kind"]}
    source = TableSource(frame, ["store", "product"], "date", ["units"], **roles)
    return SeriesDataModule(source, 14, 2, split=(24, 8, 8))


def test_each_file_gives_the_stored_forecast():
    expected = pd.read_csv(STORED / "v2/forecast.csv")
    record = torch.load(STORED / "v2/task.ckpt", weights_only=True)["td_task"]
    assert record["version"] == record["config"]["version"] == record["signature"]["version"] == 2

    served = data()
    found = table(Forecaster.load_from_checkpoint(STORED / "v2/task.ckpt"), served)
    pd.testing.assert_frame_equal(found[list(expected)], expected, check_dtype=False, rtol=1e-4)

    model = td_core.load(STORED / "v2/model.safetensors")
    built = td_core.build_from_yaml(STORED / "v2/model.yaml").eval()
    built.load_state_dict(model.state_dict())
    batch = served.batch("predict", [0])
    for each in (model, built):
        inputs = (batch[key] for key in ("values", "times", "covariates"))
        answer = each(*inputs, history=served.rows[:-14][None])[0, :, :, 0]
        quantiles = each.readout.quantiles_of(answer).transpose(0, 1).flatten(0, 1)
        stored = torch.tensor(expected[["units_q0.1", "units", "units_q0.9"]].to_numpy()).float()
        torch.testing.assert_close(quantiles, stored, rtol=1e-4, atol=1e-4)
