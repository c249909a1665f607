"""Progress on the screen, and throughput in the logs."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from td_lightning.outputs.console import log
from td_lightning.training import MONITOR
from td_lightning.training.distributed.lattice_parallel import ranks_per_lattice
from td_lightning.training.optim.host_sync import is_logged


class EpochLines(ProgressBar):
    """One line for each epoch, which suits a log file, under a moving bar on a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Progress | None = None
        self._total: Any = 0.0  # of the epoch's losses, on their device
        self._count = 0
        self._validated = ""
        self._began = 0.0

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._enabled:
            print(*args, **kwargs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.monotonic()
        console = Console()
        if self._enabled and console.is_terminal:
            self._bar = Progress(
                "{task.description}",
                BarColumn(),
                MofNCompleteColumn(),
                TimeRemainingColumn(),
                console=console,
                transient=True,
                refresh_per_second=2,
            )
            self._bar.add_task("", total=self.total_train_batches)
            self._bar.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._enabled and (loss := trainer.callback_metrics.get("train/loss")) is not None:
            self._total, self._count = self._total + loss, self._count + 1
        if self._bar is not None:
            task = self._bar.task_ids[0]
            if batch_idx == 0:
                self._bar.reset(task)
            self._bar.update(task, completed=batch_idx + 1, description=_epoch(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if MONITOR in trainer.callback_metrics and not trainer.sanity_checking:
            self._validated = f"  {MONITOR} {float(trainer.callback_metrics[MONITOR]):.4f}"

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trained = f"  train/loss {float(self._total) / self._count:.4f}" if self._count else ""
        if self._enabled:
            log.info(
                f"{_epoch(trainer)}  step {trainer.global_step:<5}{trained}{self._validated}"
                f"  {time.monotonic() - self._began:.0f} s"
            )
        self._total, self._count, self._validated = 0.0, 0, ""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)


def _epoch(trainer: Trainer) -> str:
    total = trainer.max_epochs
    if total is None or total < 0:
        return f"epoch {trainer.current_epoch + 1}"
    return f"epoch {trainer.current_epoch + 1:>{len(str(total))}}/{total}"


class Throughput(Callback):
    """Logs training samples per second, over all ranks: loading counts, validation does not."""

    def __init__(self) -> None:
        self._samples = 0
        self._seconds = 0.0
        self._mark = 0.0

    def _restart(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mark = time.perf_counter()

    on_train_start = on_train_epoch_start = on_validation_end = _restart

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        now = time.perf_counter()
        self._seconds += now - self._mark
        self._mark = now
        self._samples += len(batch["index"]) * trainer.world_size // ranks_per_lattice(trainer)
        if is_logged(trainer, trainer.global_step):
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._samples:
            self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        rate = {"train/samples_per_second": self._samples / self._seconds}
        for logger in trainer.loggers:
            logger.log_metrics(rate, step=max(trainer.global_step - 1, 0))
        self._samples, self._seconds = 0, 0.0
