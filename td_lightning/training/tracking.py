"""Weights & Biases: one run for each command, on rank 0, kept across resumes."""

import hashlib
import json
import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loggers import WandbLogger

from data_modules import LatticeDataModule
from td_lightning.outputs.console import say
from td_lightning.training.checkpoints import MONITOR
from td_lightning.training.guarding import Guard
from td_lightning.training.wandb_start import WandbSettings, start_run

if TYPE_CHECKING:
    from pandas import DataFrame

_PACKAGES = ("td-lightning", "torch", "lightning", "torchmetrics", "numba", "triton", "wandb")
_MOST_ROWS = 10_000  # W&B shows no more of a run's table.


class _Logger(WandbLogger):
    """Keeps the lowest ``val/loss`` in the summary, as a number that a sweep can sort by.

    W&B's own ``summary="min"`` would store a dict there.
    """

    lowest = math.inf

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        if MONITOR in metrics:
            self.keep_lowest(min(self.lowest, metrics[MONITOR]))

    def keep_lowest(self, loss: float) -> None:
        self.lowest = loss
        if math.isfinite(loss):
            self.experiment.summary[MONITOR] = loss


class Tracker:
    """An open W&B run, whose files lie in the run folder. Once it is open, no method raises."""

    def __init__(
        self,
        settings: WandbSettings,
        folder: Path,
        command: str,
        config: Mapping[str, Any],
        resumed_id: str | None,
    ) -> None:
        self.settings, self._guard = settings, Guard("W&B")
        self.run = start_run(settings, folder, command, resumed_id)
        self.online = self.run.settings.mode == "online"
        self.logger = _Logger(experiment=self.run, save_dir=folder)
        self._guard.cover(self.logger)
        self._configure({**config, "versions": _versions()})
        self._guard(self.run.define_metric, "trainer/global_step")
        self._guard(self.run.define_metric, "*", step_metric="trainer/global_step")
        if self.online:
            say(f"W&B: {self.run.url}")
        elif self.run.offline:
            say(
                f"W&B is offline. Upload the run later with: wandb sync {Path(self.run.dir).parent}"
            )

    def _configure(self, values: Mapping[str, Any]) -> None:
        self._guard(self.run.config.update, values, allow_val_change=True)

    def start_from(self, lowest: float) -> None:
        """Take the lowest ``val/loss`` that a resumed fit has inherited."""
        self._guard(self.logger.keep_lowest, lowest)

    def add_data(self, data: LatticeDataModule) -> None:
        """Describe the data. A digest stands for its labels, of which there may be millions."""
        signature, lattice = data.signature(), data.lattice
        text = json.dumps(signature, sort_keys=True, default=str)
        summary = {
            "digest": hashlib.sha256(text.encode()).hexdigest()[:16],
            "axes": dict(zip(lattice.names, lattice.shape, strict=True)),
            "cells": lattice.n_valid,
            "features": signature["features"],
            "step": signature["step"],
            "items": {split: data.size(split) for split in ("train", "val", "test")},
        }
        self._configure({"data_signature": summary})

    def add_scores(self, split: str, scores: Mapping[str, float]) -> None:
        """A table with a row for the model and one for each baseline."""
        rows: dict[str, dict[str, float]] = {}
        for key, value in scores.items():
            _, *middle, metric = key.split("/")
            rows.setdefault("/".join(middle) or "model", {})[metric] = value
        names = list(dict.fromkeys(name for row in rows.values() for name in row))
        cells = [[title, *map(row.get, names)] for title, row in rows.items()]
        self._guard(self._log, f"{split}/scores", "Table", columns=["of", *names], data=cells)

    def add_predictions(self, name: str, table: "DataFrame") -> None:
        """The start of ``table``, with time stamps and labels as text."""
        if self.settings.log_predictions:
            shown = table.head(_MOST_ROWS)
            shown = shown.astype(dict.fromkeys(shown.select_dtypes(exclude="number"), str))
            self._guard(self._log, name, "Table", dataframe=shown)

    def add_picture(self, key: str, path: Path) -> None:
        self._guard(self._log, key, "Image", str(path))

    def _log(self, key: str, kind: str, *args: Any, **kwargs: Any) -> None:
        import wandb

        self.run.log({key: getattr(wandb, kind)(*args, **kwargs)})

    def add_model(self, path: Path) -> None:
        if self.online and self.settings.log_model:
            self._guard(self.run.log_artifact, str(path), name=f"model-{self.run.id}", type="model")

    def finish(self, status: int) -> None:
        self._guard(self._finish, status)

    def _finish(self, status: int) -> None:
        import wandb

        try:
            self.run.finish(exit_code=status)
        except ConnectionError:
            # Its service is dead. W&B would try it again at exit, or for the next run.
            with suppress(ConnectionError, SystemExit):
                wandb.teardown()
            raise


def _versions() -> dict[str, str]:
    found = {name: each.version for name in _PACKAGES for each in distributions(name=name)}
    # Only torch's own version always names its build, as in 2.11.0+cu130.
    return {"python": platform.python_version(), **found, "torch": str(torch.__version__)}
