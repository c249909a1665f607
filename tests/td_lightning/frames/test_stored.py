"""A forecaster that each release saved opens, and forecasts what it did then.

Their tables have missing rows, and a flag that is blank on most days. Version 2 left both
unobserved, and version 3 reads them as zeros and as no event.
"""

from pathlib import Path

import pandas as pd
import pytest

import td_core
from td_lightning import TableForecaster
from tests.td_lightning.cli.support import checkpoint, td

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("version", [2, 3])
def test_it_forecasts_as_it_did(version):
    folder = STORED / f"v{version}" / "saved"
    assert checkpoint(folder, "best")["td_task"]["version"] == version
    loaded = TableForecaster.load(folder)
    expected = pd.read_csv(folder / "forecast.csv", parse_dates=["date"])
    pd.testing.assert_frame_equal(loaded.predict(), expected, check_dtype=False, rtol=1e-4)
    assert td_core.load(folder / "model.safetensors").features == loaded.model.features


@pytest.mark.parametrize("how", ["no row", "no value"])
def test_an_old_model_is_not_scored_where_a_covariates_gaps_mark_the_zeros(
    how, tmp_path, monkeypatch
):
    folder = STORED / "v2" / "saved"
    monkeypatch.chdir(tmp_path)
    table = pd.read_parquet(folder / "table.parquet").assign(promo="on")
    unsold = (table.index % 3 == 1) & table["units"].notna()
    if how == "no value":
        table.loc[unsold, ["units", "promo"]] = 0, None
    (table[~unsold] if how == "no row" else table).to_parquet("sales.parquet")
    run = f"--config {folder}/config.yaml --ckpt_path {folder}/checkpoints/best.ckpt"
    run += " --data.source.path sales.parquet --data.source.missing_rows"
    assert "give the answer away" in td(f"test {run} zero").err
    td(f"predict {run} zero").ok()
    if how == "no row":
        td(f"test {run} unobserved").ok()
