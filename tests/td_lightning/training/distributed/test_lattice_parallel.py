"""Tasks on a split lattice, on gloo ranks under a `Run`. As a script, it starts them."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torchmetrics.classification import MulticlassAUROC, MulticlassStatScores

from data_modules import SampleDataModule
from td_core import Lattice
from td_core.data import TensorSource
from td_lightning import CellRegressor, Classifier, Forecaster, Imputer, Run, Segmenter
from tests.td_lightning.cli.support import free_port
from tests.td_lightning.fields import SMOOTH, TINY, flows, full, samples, sea, series


class Hiding(Classifier):
    def pose(self, batch):
        hidden = (torch.rand(batch["values"].shape[1:]) < 0.3) & self.training
        return batch | {"values": batch["values"].masked_fill(hidden, torch.nan)}


def cases(size, hiding=False):
    """With 9 samples, one validates and one tests, so that a share of the data has none."""
    x = torch.randn(9, 5, 4, 1, generator=torch.Generator().manual_seed(0))
    labelled = SampleDataModule(
        TensorSource(x, Lattice((5, 4))), torch.arange(9) % 2, split=[7, 1, 1], batch_size=size
    )
    fields = {"split": [7, 1, 1], "batch_size": size}
    metrics = {"auroc": MulticlassAUROC(2), "counts": MulticlassStatScores(2, average="micro")}
    forecaster = Forecaster(TINY, loss="relative_l2", unroll=2, cell_weights="latitude")
    return [
        (forecaster, series(sea(24), 1, batch_size=size, periodic=["lon"])),
        (Imputer(SMOOTH), series(sea(24), 0, batch_size=size)),
        ((Hiding if hiding else Classifier)(TINY), labelled),
        (
            Segmenter(SMOOTH, loss="dice_ce", metrics=metrics),
            samples(flows(5, 9), None, "soil", **fields),
        ),
        (CellRegressor(SMOOTH, loss=torch.nn.L1Loss()), samples(flows(5, 9), **fields)),
    ]


def outcomes(shares, hiding, strategy="auto", **options):
    results = []
    for task, data in cases(4 // shares, hiding):
        torch.manual_seed(0)
        trainer = {
            "max_epochs": 1,
            "precision": "64-true",
            "strategy": strategy,
            "accelerator": "cpu",
        }
        with Run(task, data, trainer=trainer, **options) as run:
            scores, table = run.fit().test(), run.predict()
        if table is not None:
            numbers = torch.tensor(table.select_dtypes("number").to_numpy(float))
            results.append((copy.deepcopy(task).state_dict(), scores, numbers))
    return results


def rank_main(rank, ranks, port, strategy):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    meeting = {"TORCHELASTIC_RUN_ID": "a", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    if found := outcomes(ranks // 2, ranks == 2, strategy, ranks_per_lattice=2, rank_timeout=120):
        torch.save(found, "ranks.pt")
    apart = samples(flows(), augment=[{"transform": lambda x: x + rank, "inputs_only": True}])
    with pytest.raises(ValueError, match="different batches"):
        Run(CellRegressor(SMOOTH), apart, trainer={"accelerator": "cpu"}, ranks_per_lattice=2).fit()


@pytest.mark.parametrize(("ranks", "strategy"), [(2, "ddp"), full(4, "ddp"), full(4, "fsdp")])
def test_weights_scores_and_predictions_are_those_of_one_process(ranks, strategy):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[4])}
    command = [sys.executable, __file__, str(ranks), strategy]
    subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, check=True, timeout=600)
    assert_close(torch.load("ranks.pt"), outcomes(1, ranks == 2), rtol=1e-6, atol=1e-8)


def test_ranks_that_cannot_form_a_mesh_are_refused():
    task, data = cases(4)[2]
    with pytest.raises(ValueError, match="is 2, and must divide the 1 rank"):
        Run(task, data, ranks_per_lattice=2).fit()


if __name__ == "__main__":
    given = int(sys.argv[1]), free_port(), sys.argv[2]
    torch.multiprocessing.start_processes(rank_main, given, given[0], start_method="fork")
