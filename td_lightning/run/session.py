"""One command's run: its folder and logs, and the files that each stage leaves there."""

import json
import math
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy

from data_modules import LatticeDataModule
from td_core.checkpoint import save
from td_lightning.callbacks.checkpoints import MONITOR, Checkpoints
from td_lightning.callbacks.continuity import Patience
from td_lightning.run import folder, ranks, snapshot
from td_lightning.run.console import say, score_table
from td_lightning.run.tracking import Tracker, WandbSettings
from td_lightning.spreadsheet import write_table

# Settings that leave the validation loss comparable between two runs on the same values.
_NEUTRAL = (
    "model.lr",
    "model.weight_decay",
    "model.warmup_steps",
    "model.predict_horizon",
    "data.batch_size",
    "data.num_workers",
    "data.source.path",
)
# Settings that are built into a checkpoint's model or optimiser state.
_HELD = ("optimizer.", "lr_scheduler.", "data.scaling", "data.season")


class Session(Callback):
    """Opens the run folder once the data, the model and any checkpoint have been accepted.

    A mistake therefore leaves no folder and no W&B run behind.

    Args:
        command: The subcommand.
        config: The resolved config, as the run stores it.
        root: Where run folders go.
        checkpoints: The callback that saves into the folder, in a fit that saves.
    """

    def __init__(
        self, command: str, config: Mapping[str, Any], root: Path, checkpoints: Checkpoints | None
    ) -> None:
        self.command = command
        self.config = config
        self.root = root
        self.checkpoints = checkpoints
        self.folder = Path()
        self._open = False
        self._resumed_step: int | None = None
        # The user's own checkpoint callbacks that name no folder, and so get one in the run's.
        self._homeless: list[ModelCheckpoint] = []
        self._validation: list[int] = []
        self._tracker: Tracker | None = None
        self._earlier: dict[str, Any] = {}  # What the loaded checkpoint says about its run.

    def state_dict(self) -> dict[str, Any]:
        wandb_id = self._tracker.run.id if self._tracker else self._earlier.get("wandb_id")
        return {"config": dict(self.config), "wandb_id": wandb_id, "validation": self._validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier = state_dict
        if self.command != "fit":
            return
        for key, (old, new) in snapshot.changes(state_dict["config"], self.config).items():
            if key.startswith(_HELD):
                raise ValueError(
                    f"{key} is {new} here and {old} in the checkpoint, which would override it. "
                    "Set it back, or train from the start with no ckpt_path."
                )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._homeless = [
            saver
            for saver in trainer.checkpoint_callbacks
            if isinstance(saver, ModelCheckpoint) and saver.dirpath is None
        ]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.command != "fit" or self._open:
            return
        self._resumed_step = checkpoint["global_step"]
        done = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
        if 0 <= (trainer.max_epochs or 0) < done:
            raise ValueError(
                f"The checkpoint has trained for {done} epochs, and trainer.max_epochs is "
                f"{trainer.max_epochs}. Raise it, or train from the start with no ckpt_path."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        for stage in ("test", "predict"):
            if self.config[f"{stage}_after_fit"]:
                data.setup(stage)  # Refuses an empty split now, and not after hours of training.
        self._validation = _fingerprint(data)
        self._start(trainer, pl_module)
        if trainer.is_global_zero:
            size = sum(weight.numel() for weight in pl_module.parameters())
            device = f"{trainer.world_size} x {trainer.strategy.root_device.type}"
            say(f"Training the {type(pl_module).__name__}, {size:,} parameters, on {device}.")
        if self.checkpoints is not None:
            self.checkpoints.run = self.folder
        for saver in self._homeless:
            saver.dirpath = str(self.folder / "checkpoints" / "extra")
        if trainer.ckpt_path is not None:
            self._resume(trainer, Path(trainer.ckpt_path))

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._open:
            return
        self._open = True
        run = folder.new_run(self.root) if trainer.is_global_zero else self.folder
        self.folder = Path(trainer.strategy.broadcast(str(run)))
        if self.config["trainer"]["logger"] is not False:
            metrics = CSVLogger(self.root, name="", version=self.folder.name)
            if trainer.is_global_zero:
                # Opened now, as it warns about a folder that is not empty.
                Path(metrics.experiment.metrics_file_path).write_text("step\n")
            trainer.loggers = [metrics, *trainer.loggers]
        if not trainer.is_global_zero:
            return
        snapshot.store(self.config, self.folder)
        say(f"Run folder: {self.folder}")
        for note in trainer.datamodule.info.notes:  # type: ignore[attr-defined]
            say(f"Note: {note}")
        if self.command != "fit":
            say(f"Checkpoint: {trainer.ckpt_path}")
        settings = WandbSettings(**self.config["wandb"])
        if settings.enabled:
            resumed_id = self._earlier.get("wandb_id") if self.command == "fit" else None
            self._tracker = Tracker(settings, self.folder, self.command, self.config, resumed_id)
            trainer.loggers = [*trainer.loggers, self._tracker.logger]

    on_validation_start = on_test_start = on_predict_start = _start

    def _resume(self, trainer: Trainer, resumed: Path) -> None:
        changed = snapshot.changes(self._earlier.get("config", self.config), self.config)
        comparable = self._earlier.get("validation") == self._validation and not any(
            key.startswith(("model.", "data.", "trainer.limit_val")) and key not in _NEUTRAL
            for key in changed
        )
        if trainer.is_global_zero:
            say(f"Resuming from {resumed}")
            for key, (old, new) in changed.items():
                # Of a callback that came or went, the class says enough.
                if key.endswith("class_path") or None not in (old, new) or "callbacks" not in key:
                    say(f"  {key} was {json.dumps(old)}, and is now {json.dumps(new)}")
            if not comparable:
                say(f"  Earlier values of {MONITOR} do not compare, so the best is chosen afresh.")
        if self.checkpoints is not None:
            self.checkpoints.inherit(trainer, resumed, keep_best=comparable)
        for stopper in trainer.early_stopping_callbacks:
            if isinstance(stopper, Patience) and not comparable:
                stopper.forget()

    def export(self, trainer: Trainer) -> None:
        """Write ``model.safetensors``, with the best weights if the fit kept checkpoints."""
        if not trainer.is_global_zero:
            return
        task: Any = trainer.lightning_module
        for stopper in trainer.early_stopping_callbacks:
            if stopper.wait_count >= stopper.patience:
                say(f"Stopped early: no better {stopper.monitor} in {stopper.wait_count} checks.")
        if trainer.global_step == self._resumed_step:
            say(
                "The run had already ended. To go on, raise the limit that it met: patience, "
                "or trainer.max_epochs, max_steps or max_time."
            )
        if (kept := self.checkpoints) is not None:
            task = _whole(task, kept.best)
            if math.isfinite(kept.best_score):
                say(f"Best {MONITOR}: {kept.best_score:.4f}, at step {kept.best_step}.")
            else:
                say("Training ended before any validation, so the last weights serve as the best.")
        path = self.folder / "model.safetensors"
        save(task.model, path)
        say(f"Model: {path}")
        if self._tracker:
            self._tracker.add_model(path)

    def report(self, trainer: Trainer, split: str, results: Sequence[Mapping[str, float]]) -> None:
        """Print a split's scores and store them; for the test split, with the task's picture."""
        if not trainer.is_global_zero:
            return
        scores = {key: value for result in results for key, value in result.items()}
        # JSON has no NaN.
        stored = {key: value if math.isfinite(value) else None for key, value in scores.items()}
        (self.folder / f"{split}_metrics.json").write_text(json.dumps(stored, indent=2) + "\n")
        say(f"\n{score_table(scores)}\n")
        if split != "test":
            return
        task: Any = trainer.lightning_module
        if isinstance(trainer.strategy, FSDPStrategy):
            task = _whole(task, Path(str(trainer.ckpt_path)))
        path = self.folder / Path(task.predictions_name).with_suffix(".png")
        task.eval().picture(trainer.datamodule).savefig(path)  # type: ignore[attr-defined]
        say(f"Picture: {path}")
        if self._tracker:
            self._tracker.add_picture("test/picture", path)

    def write_predictions(self, trainer: Trainer, batches: Any, output: Path | None) -> None:
        """Write one table of all ranks' ``batches`` to the run folder, and to ``output``."""
        outputs = ranks.gather_predictions(trainer, batches)
        if not trainer.is_global_zero:
            return
        task: Any = trainer.lightning_module
        table = task.predictions_table(outputs, trainer.datamodule)  # type: ignore[attr-defined]
        path = self.folder / task.predictions_name
        if output is not None:
            path = path.with_suffix(".csv.gz" if output.suffix == ".gz" else output.suffix)
        write_table(table, path)
        if output is not None:
            with folder.replacing(output) as partial:
                shutil.copyfile(path, partial)
        say(f"Predictions: {output or path} ({len(table):,} rows)")
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        if not data.lattice.time and data.size("predict") == data.size("test") < len(data.rows):
            say(f"They cover the test split, {data.size('test'):,} samples.")

    def close(self, status: int) -> None:
        """End the W&B run, if there is one, with the command's exit status."""
        if self._tracker:
            self._tracker.finish(status)


def _fingerprint(data: LatticeDataModule) -> list[int]:
    """The validation split's size and a checksum of its ends, which rows added to a file move."""
    if not (size := data.size("val")):
        return [0]
    values = data.batch("val", [0, -1])["values"]
    return [size, zlib.crc32(values.float().nan_to_num().numpy().tobytes())]


def _whole(task: LightningModule, checkpoint: Path) -> Any:
    """A copy of ``task`` on the CPU with the checkpoint's weights; the live one may be sharded."""
    return type(task).load_from_checkpoint(checkpoint, map_location="cpu", weights_only=True)
