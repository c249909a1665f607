"""Weights & Biases: one run for each command, on rank 0, kept across resumes."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger

from td_lightning.outputs.console import say

_PACKAGES = ("td-lightning", "torch", "lightning", "torchmetrics", "numba", "triton", "wandb")


@dataclass(kw_only=True)
class WandbSettings:
    """Weights & Biases.

    Args:
        enabled: Log this run to W&B, as `--config wandb` does.
        project: The project. By default $WANDB_PROJECT, or else td-lightning.
        entity: The team or user that owns the project.
        name: The run's display name.
        group: A name under which W&B groups related runs.
        tags: Labels for the run.
        mode: auto is online when a key is configured, and otherwise offline.
        log_model: Upload model.safetensors as an artifact, when online.
    """

    enabled: bool = False
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: Literal["auto", "online", "offline"] = "auto"
    log_model: bool = True


class Tracker:
    """An open W&B run, whose files lie in the run folder.

    It calls ``wandb.init`` itself, because Lightning's logger sets offline mode for the whole
    process, and leaves its run open for the next trainer to write into.
    """

    def __init__(
        self,
        settings: WandbSettings,
        folder: Path,
        command: str,
        config: Mapping[str, Any],
        resumed_id: str | None,
    ) -> None:
        import wandb

        self.log_model = settings.log_model
        mode = _mode(settings.mode)
        self.online = mode == "online"
        try:
            self.run = wandb.init(
                project=settings.project or os.environ.get("WANDB_PROJECT", "td-lightning"),
                entity=settings.entity,
                name=settings.name,
                group=settings.group,
                tags=settings.tags or None,
                job_type=command,
                dir=folder,
                mode=mode,
                id=resumed_id,
                resume="allow" if resumed_id and self.online else None,
                reinit="create_new",
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise ValueError(
                f"W&B could not start: {error} Log in with `wandb login`, or pass "
                "--wandb.mode offline."
            ) from None
        self.run.config.update({**config, "versions": _versions()}, allow_val_change=True)
        self.run.define_metric("trainer/global_step")
        self.run.define_metric("*", step_metric="trainer/global_step")
        self.run.define_metric("val/loss", step_metric="trainer/global_step", summary="min")
        self.logger = WandbLogger(experiment=self.run, save_dir=folder)
        if self.online:
            say(f"W&B: {self.run.url}")
        elif mode == "offline":
            say(
                f"W&B is offline. Upload the run later with: wandb sync {Path(self.run.dir).parent}"
            )

    def add_picture(self, key: str, path: Path) -> None:
        import wandb

        self.run.log({key: wandb.Image(str(path))})

    def add_model(self, path: Path) -> None:
        if self.online and self.log_model:
            self.run.log_artifact(str(path), name=f"model-{self.run.id}", type="model")

    def finish(self, status: int) -> None:
        self.run.finish(exit_code=status)


def _mode(asked: str) -> Any:
    import wandb

    chosen = os.environ.get("WANDB_MODE", "auto") if asked == "auto" else asked
    if chosen not in ("auto", "online"):
        return "offline" if chosen == "dryrun" else chosen
    if wandb.login(prompt=False, verify=False):
        return "online"
    if chosen == "online":
        raise ValueError(
            "W&B is set to online, but has no key. Run `wandb login`, set WANDB_API_KEY, or pass "
            "--wandb.mode offline."
        )
    say("W&B has no key: `wandb login` or WANDB_API_KEY gives it one.")
    return "offline"


def _versions() -> dict[str, str]:
    found = {name: each.version for name in _PACKAGES for each in distributions(name=name)}
    return {"python": platform.python_version(), **found}
