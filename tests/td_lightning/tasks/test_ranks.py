"""Every task on two real gloo ranks under a plain Trainer. As a script, it starts them."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from td_lightning import CellRegressor, Forecaster, Imputer, LanguageModel
from tests.td_lightning.fields import SMOOTH, flows, samples, sea, series
from tests.td_lightning.forecasting.test_runs import module, waves
from tests.td_lightning.tasks.small import DATA, GRU, tokens, trainer


def cases(devices):
    # These leave a rank with no share of the last batch: of 35 training windows, and of 13 test
    # samples.
    found = {
        kind.__name__: (kind(GRU), make((34 if kind is Imputer else 6) // devices))
        for kind, make in (DATA | {LanguageModel: tokens}).items()
    }
    size, crop = 6 // devices, {"crop": {"lat": 3, "lon": 4}}
    weighed = Forecaster(SMOOTH, features=crop, unroll=2, cell_weights="latitude")
    cropped = CellRegressor(SMOOTH, features={"crop": {"x": 6}})
    return found | {
        "rollouts of weighed crops": (weighed, series(sea(32), batch_size=size)),
        "crops of samples": (cropped, samples(flows(), batch_size=size)),
        "runs": (Forecaster(SMOOTH, unroll=2), module(waves(), 1, (4, 1, 3), batch_size=size)),
    }


def outcomes(devices):
    """Each task's weights and scores after an epoch."""
    results = {}
    for name, (task, data) in cases(devices).items():
        torch.manual_seed(0)
        task = task.double()
        # As in a notebook: the weights must also come back to a process that built no model.
        strategy = "ddp_fork" if devices > 1 else "auto"
        fitting = trainer(devices=devices, strategy=strategy, precision="64-true")
        fitting.fit(task, data)
        results[name] = task.state_dict(), fitting.test(task, data, verbose=False)[0]
    return results


def test_two_ranks_reach_the_weights_and_scores_of_one_process():
    root = Path(__file__).parents[3]
    environment = os.environ | {"PYTHONPATH": str(root), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=300)
    shared = torch.load("ranks.pt")
    for name, (weights, scores) in outcomes(1).items():
        assert_close(shared[name][0], weights, rtol=1e-7, atol=1e-9)
        assert shared[name][1] == pytest.approx(scores, rel=1e-6)


if __name__ == "__main__":
    gc.freeze()  # Or each rank's collections would copy this process's pages.
    torch.save(outcomes(2), "ranks.pt")
