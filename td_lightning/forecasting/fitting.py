"""Fitting a forecaster: once on its splits, and then perhaps again on all the data."""

import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from data_modules import SeriesDataModule
from td_lightning.factory.weights import RECORD_KEY
from td_lightning.forecasting.rival import challenge, is_long
from td_lightning.outputs import folder
from td_lightning.outputs.console import quiet, say
from td_lightning.tasks.forecaster import Forecaster
from td_lightning.tasks.refit import Refit
from td_lightning.training.callbacks.checkpoints import read_checkpoint
from td_lightning.training.resources.cores import sharing_cores
from td_lightning.training.run import Run
from td_lightning.training.trainer import build_trainer

# Seeds the random state, and makes a run with a new task and new callbacks. Its folder goes under
# the given root, or else under the configured one.
NewRun = Callable[[Path | None], Run]


def fit_once(run: Run, checkpoint: Path | None = None, then: Sequence[str] = ()) -> Forecaster:
    """Fit on the splits of ``run.data``, and return the best model's task, calibrated.

    Every fit of a forecaster comes through here, and leaves that model as ``run.best``. Ranks
    other than the first, which may not see its files, get the task as training left it.
    """
    run.fit(checkpoint, then)
    return _best_task(run)


def _best_task(run: Run) -> Forecaster:
    task = run.best_task() if run.trainer.is_global_zero else run.task
    task.predict_horizon = run.task.predict_horizon  # No checkpoint stores it.
    return task


def fit(
    run: Run,
    new_run: NewRun,
    refit: bool,
    checkpoint: Path | None = None,
    then: Sequence[str] = (),
) -> Forecaster:
    """Fit, test if ``then`` says so, and refit. ``run`` ends as the run of the final model.

    Args:
        new_run: Makes the run of the refit, which has a folder of its own.
        checkpoint: The one to resume, from either of the two fits.
        then: The stages for which the data is checked before training.
    """
    stored = checkpoint and read_checkpoint(checkpoint).get(RECORD_KEY, {}).get("refit")
    if stored:
        return _refit(run, new_run, Refit(**stored), checkpoint)
    task = fit_once(run, checkpoint, then)
    data = run.data
    assert isinstance(data, SeriesDataModule)
    if run.task.chooses(data) and task.builtin_name and run.best and is_long(data):
        challenge(run, new_run(run.folder / "from_scratch"))
        task = _best_task(run)
    if "test" in then:
        run.test()
    if not refit or data.bounds["train"][1] == len(data.rows):
        return task
    plan = _plan(run, task, data) if run.trainer.is_global_zero else None
    return _refit(run, new_run, cast(Refit, run.trainer.strategy.broadcast(plan)), None)


def _plan(run: Run, task: Forecaster, data: SeriesDataModule) -> Refit:
    # The test has been scored, so its origins may now serve too. They are the most recent ones.
    task.to(run.trainer.strategy.root_device)
    task.calibrate(data, data.bounds["train"][1], len(data.rows))
    steps = run.trainer.global_step if run.best is None else _step_of(run.best)
    before, after = (d.n_items("train", fitting=True) for d in (data, _all_training(data)))
    steps = math.ceil(steps * after / before)  # As many epochs, each of which is now longer.
    if run.trainer.max_steps >= 0:
        steps = min(steps, run.trainer.max_steps)
    first_run = str(run.folder.absolute())
    return Refit(
        steps=steps,
        first_run=first_run,
        calibration=task.stored_calibration,
        ridge_share=task.ridge_share,
        from_scratch=task.builtin_name is None,
    )


def _refit(run: Run, new_run: NewRun, plan: Refit, checkpoint: Path | None) -> Forecaster:
    assert isinstance(run.data, SeriesDataModule)
    data = _all_training(run.data)
    run.start_over(new_run(Path(run.arguments["default_root_dir"] or ".")))
    run.data, run.task.refit = data, plan
    callbacks = run.arguments.get("callbacks") or []
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    run.arguments.update(
        dict.fromkeys(("max_epochs", "min_epochs", "min_steps", "val_check_interval")),
        max_steps=plan.steps,
        limit_val_batches=0,
        callbacks=[c for c in callbacks if not str(getattr(c, "monitor", "")).startswith("val/")],
    )
    length = f"for {plan.steps:,} training steps" if plan.steps else "with no fine-tuning"
    rank_zero_only(say)(f"Refitting on all the data, {length}.")
    task = fit_once(run, checkpoint)
    if run.trainer.is_global_zero:
        for path in folder.files_of_test(Path(plan.first_run)):
            shutil.copyfile(path, run.folder / path.name)
    return task


def _all_training(data: SeriesDataModule) -> SeriesDataModule:
    return data.like(split=(1.0, 0.0, 0.0))


def _step_of(checkpoint: Path) -> int:
    return read_checkpoint(checkpoint)["global_step"]


def forecast_of(task: Forecaster, data: SeriesDataModule, arguments: dict[str, object]) -> Tensor:
    """What `td predict` forecasts, ``(steps, N, F, ...)``, on one device and with no folder.

    Of the trainer's ``arguments``, only the accelerator and the precision count.
    """
    settings = {key: x for key, x in arguments.items() if key in ("accelerator", "precision")}
    settings |= {"enable_checkpointing": False, "enable_progress_bar": False}
    with quiet(), sharing_cores():
        trainer = build_trainer(settings, [], [], None)
        (outputs,) = trainer.predict(task, datamodule=data)  # type: ignore[misc]
    return outputs["prediction"][0].float()  # type: ignore[call-overload]
