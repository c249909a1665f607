"""The quick start's steps under `td fit`, against a bare torch loop over ready batches.

The two alternate, an epoch at a time, in one process. Under `td fit` the clock covers everything
from an epoch's start to its last step: cutting batches, Lightning, logging and our callbacks. The
bare loop has the same model, loss, clipping and optimiser. Validation and saving are not steps.
"""

import argparse
import copy
import io
import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback, Trainer

from td_lightning.__main__ import main as td
from td_lightning.evaluation.masking import masked_sum, observed

TARGET = 1.15


class Race(Callback):
    """Times each epoch's steps, and then as many in a bare loop on a copy of the model."""

    rounds: ClassVar[list[tuple[float, float]]] = []  # Seconds per step: td fit, bare.

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.model = copy.deepcopy(task.model).train()
        self.optimiser = task.optimisation.optimiser(self.model)
        loader = zip(
            range(int(trainer.num_training_batches)), task.data.train_dataloader(), strict=False
        )
        self.batches = [task.transfer_batch_to_device(b, task.device, 0) for _, b in loader]

    def on_train_epoch_start(self, trainer: Trainer, task: Any) -> None:
        self.began = _now()

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        middle = _now()
        for batch in self.batches:
            prediction = self.model(batch["values"], batch["times"], batch.get("covariates"))
            mask = observed(batch["targets"])
            loss = masked_sum(task.losses(prediction, batch), mask) / mask.sum()
            self.optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), trainer.gradient_clip_val or 1)
            self.optimiser.step()
        steps = len(self.batches)
        self.rounds.append(((middle - self.began) / steps, (_now() - middle) / steps))


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="epochs timed, after one to warm up")
    parser.add_argument("--quick", action="store_true", help="only check that this script runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, redirect_stdout(io.StringIO()):
        settings = {
            "trainer.default_root_dir": root,
            "trainer.callbacks+": json.dumps({"class_path": f"{__name__}.Race"}),
            "trainer.max_epochs": 1 + (1 if options.quick else options.rounds),
            "trainer.limit_train_batches": 1 if options.quick else 1.0,
            "trainer.limit_val_batches": 0,
            "test_after_fit": "false",
            "predict_after_fit": "false",
        }
        if status := td(
            ["fit", "--config=quickstart", *(f"--{k}={v}" for k, v in settings.items())]
        ):
            return status

    timed = Race.rounds[1:]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("round   td fit, ms/step   bare, ms/step   ratio")
    for number, (ours, bare) in enumerate(timed, 1):
        print(f"{number:>5}   {ours * 1e3:>15.1f}   {bare * 1e3:>13.1f}   {ours / bare:>5.3f}")
    ratio = statistics.median(ours / bare for ours, bare in timed)
    print(f"median ratio {ratio:.3f} (target: at most {TARGET})")
    return int(ratio > TARGET and not options.quick)


if __name__ == "__main__":
    sys.exit(main())
