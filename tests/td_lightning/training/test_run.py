"""A run from Python, with no command line."""

import pandas as pd
import pytest
import torch

import td_core
from td_lightning import Forecaster, Run
from tests.td_lightning.tasks.small import DATA, GRU


def test_it_fits_tests_predicts_and_resumes_in_run_folders(tmp_path):
    def run(epochs):
        torch.manual_seed(0)
        trainer = {"max_epochs": epochs, "default_root_dir": tmp_path, "accelerator": "cpu"}
        return Run(Forecaster(GRU), DATA[Forecaster](), trainer=trainer)

    with run(1) as first:
        with pytest.raises(ValueError, match="no folder yet"):
            first.folder  # noqa: B018
        scores, forecast = first.fit().test(), first.predict()
    assert first.folder == tmp_path / "version_0"
    assert list(pd.read_csv(first.folder / "forecast.csv")["units"]) == pytest.approx(
        forecast["units"]
    )
    assert td_core.load(first.folder / "model.safetensors").lattice == first.data.lattice

    with run(1) as second:
        assert second.test(first.folder / "checkpoints/best.ckpt") == scores
    with run(2) as third:
        third.fit(first.folder / "checkpoints/last.ckpt")
    assert third.trainer.global_step == 8
