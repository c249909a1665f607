"""Opening the run folder and its logs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.profilers import Profiler

from td_lightning.outputs import config_file, folder
from td_lightning.outputs.console import log, show_notes
from td_lightning.training.distributed import ranks
from td_lightning.training.loggers.guard import Guard
from td_lightning.training.loggers.wandb import Tracker, WandbSettings


class RunFolder(Callback):
    """Makes the run folder once the data, the model and any checkpoint have been accepted.

    A mistake therefore leaves no folder and no W&B run behind.

    Args:
        root: Where run folders go.
        config: What to store as config.yaml, if anything.
        wandb: The settings of Weights & Biases.
        log_to_csv: Whether to write metrics.csv.

    Attributes:
        path: The folder, once it exists.
        tracker: The W&B run, on rank 0.
        wandb_id: The id of the W&B run. Set before opening, it continues that run.
    """

    def __init__(
        self, root: Path, config: Mapping[str, Any], wandb: WandbSettings, log_to_csv: bool
    ) -> None:
        self.root, self.config, self.wandb, self.log_to_csv = root, config, wandb, log_to_csv
        self.path = Path()
        self.is_open = False
        self.tracker: Tracker | None = None
        self.wandb_id: str | None = None
        self._loggers: list[Logger] = []
        self._savers_without_a_folder: list[ModelCheckpoint] = []
        self._profiler: Profiler | None = None  # one that was given no folder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._savers_without_a_folder = [
            saver
            for saver in trainer.checkpoint_callbacks
            if isinstance(saver, ModelCheckpoint) and saver.dirpath is None
        ]
        profiler = trainer.profiler  # type: ignore[attr-defined]
        self._profiler = profiler if profiler.dirpath == trainer.log_dir else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)
        if trainer.is_global_zero:
            size = sum(weight.numel() for weight in pl_module.parameters())
            device = f"{trainer.world_size} x {trainer.strategy.root_device.type}"
            log.info(f"Training the {type(pl_module).__name__}, {size:,} parameters, on {device}.")
        for saver in self._savers_without_a_folder:
            saver.dirpath = str(self.path / "checkpoints" / "extra")

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.is_open:
            self.is_open = True
            self._open(trainer)
        if self._profiler:
            self._profiler.dirpath = self.path
        others = [logger for logger in trainer.loggers if logger not in self._loggers]
        trainer.loggers = [*self._loggers, *others]
        for logger in trainer.loggers:
            Guard(type(logger).__name__).cover(logger)

    on_validation_start = on_test_start = on_predict_start = _start

    def _open(self, trainer: Trainer) -> None:
        run = folder.new_run(self.root) if trainer.is_global_zero else self.path
        self.path = Path(trainer.strategy.broadcast(str(run)))
        if trainer.num_nodes > 1:
            ranks.require_shared(trainer, self.path)
        if self.log_to_csv:
            metrics = CSVLogger(self.root, name="", version=self.path.name)
            if trainer.is_global_zero:
                # Opened now, as it warns about a folder that is not empty.
                Path(metrics.experiment.metrics_file_path).write_text("step\n")
            self._loggers.append(metrics)
        if not trainer.is_global_zero:
            return
        if self.config:
            state = getattr(trainer.lightning_module, "model_state", None)
            if state and state.builtin:
                self.config = _naming_weights(self.config, state.builtin)
            config_file.store(self.config, self.path)
        log.info(f"Run folder: {self.path}")
        show_notes(trainer.datamodule.info.notes)  # type: ignore[attr-defined]
        stage = trainer.state.fn.value if trainer.state.fn else ""
        if stage != "fit" and trainer.ckpt_path is not None:
            log.info(f"Checkpoint: {trainer.ckpt_path}")
        if self.wandb.enabled:
            self.tracker = Tracker(self.wandb, self.path, stage, self.config, self.wandb_id)
            self.tracker.add_data(trainer.datamodule)  # type: ignore[attr-defined]
            self.wandb_id = self.tracker.run.id
            self._loggers.append(self.tracker.logger)


def _naming_weights(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """``config`` with the built-in weights in use, which it may have left to a default or alias."""
    model = config["model"]
    return {
        **config,
        "model": model | {"init_args": model.get("init_args", {}) | {"weights": name}},
    }
