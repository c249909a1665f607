"""NumPy's arrays and scalars serve wherever lists and numbers do, and are stored as those."""

import numpy as np
import pandas as pd
import pytest
import torch

import td_core
from data_modules import ArraySource, SampleDataModule, SeriesDataModule, TokenDataModule
from td_core.checks import plain_value
from td_core.data import TensorSource
from td_lightning import Classifier, Forecaster, Imputer, LanguageModel, Run, TableForecaster
from tests.td_lightning.forecasting.support import sales

whole, real, array = np.int64, np.float32, np.array
SMALL = {"kind": "gru", "d_model": whole(8), "n_layers": whole(2), "dropout": real(0.1)}
COMMON = {"backbone": SMALL, "lr": real(0.01), "warmup_steps": whole(1)}


def test_values_become_what_the_user_would_have_typed():
    given = [real(0.1), array([[0.1]], real), np.datetime64("2024-03-01"), pd.Index(["a"])]
    assert plain_value({"x": given}) == {"x": [0.1, [[0.1]], "2024-03-01", ["a"]]}


def series(horizon):
    source = ArraySource(np.random.default_rng(0).normal(size=(60, 3)), axes=array(["site"]))
    split = array([0.6, 0.2, 0.2], real)
    return SeriesDataModule(source, whole(8), whole(horizon), split, season=whole(4))


CASES = {
    "forecaster": lambda: (
        Forecaster(**COMMON, quantiles=array([0.1, 0.9]), unroll=whole(2), mean=np.True_),
        series(2),
    ),
    "imputer": lambda: (Imputer(**COMMON, hide=real(0.3), max_gap=whole(2)), series(0)),
    "classifier": lambda: (
        Classifier(**COMMON),
        SampleDataModule(
            TensorSource(torch.randn(40, 4, 1)),
            np.arange(40) % 2,
            split=array([20, 10, 10]),
            classes=array([0, 1]),
            batch_size=whole(8),
        ),
    ),
    "language model": lambda: (
        LanguageModel(**COMMON, new_tokens=whole(2), top_k=whole(3)),
        TokenDataModule(
            TensorSource(torch.arange(200)[:, None] % 7), whole(4), prompt=array([1, 2])
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_task_trains_predicts_and_loads_again(case, tmp_path):
    task, data = CASES[case]()
    trainer = {"max_steps": whole(1), "default_root_dir": tmp_path}
    with Run(task, data, trainer=trainer, patience=whole(2)) as run:
        assert len(run.fit().predict())
    assert type(task).load_from_checkpoint(run.best).hparams["lr"] == 0.01


def test_a_table_forecaster_has_the_config_that_plain_values_give():
    frame = sales()
    given = {
        "axes": frame.columns[:2],
        "horizon": whole(3),
        "quantiles": np.linspace(0.25, 0.75, 3),
    }
    given |= {"order": {"item": frame["item"].unique()}, "totals": array([["store"]])}
    plain = {"axes": ["store", "item"], "horizon": 3, "quantiles": [0.25, 0.5, 0.75]}
    plain |= {"order": {"item": ["jam", "rye", "tea"]}, "totals": [["store"]]}
    common = {"time": "date", "targets": "units", "weights": "builtin", "progress": False}
    first, second = (TableForecaster(**each, **common) for each in (given, plain))
    assert first.to_yaml() == second.to_yaml()
    assert first.predict(frame, whole(2))["date"].nunique() == 2


@pytest.mark.parametrize("name", ["Mamba", "S4D", "Transformer", "TCN"])
def test_a_backbone_is_built_and_saved(name, tmp_path):
    lattice = td_core.Lattice(array([2, 3]), array(["y", "x"]))
    model = getattr(td_core, name)(whole(16), whole(2), lattice, dropout=real(0.1)).eval()
    td_core.save(model, tmp_path / "model.pt")
    x = torch.randn(1, 2, 3, 16)
    assert torch.equal(td_core.load(tmp_path / "model.pt")(x), model(x))
