"""The ``wandb`` block of a config, and starting a W&B run whatever state the server is in."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from td_lightning.outputs.console import complain, say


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
        log_predictions: Log the first 10,000 rows of the predictions as a table.
    """

    enabled: bool = False
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: Literal["auto", "online", "offline"] = "auto"
    log_model: bool = True
    log_predictions: bool = True


def start_run(settings: WandbSettings, folder: Path, command: str, resumed_id: str | None) -> Any:
    """The run ``resumed_id`` or a new one; online if that can be had, and otherwise offline.

    It calls ``wandb.init`` itself, because Lightning's logger sets offline mode for the whole
    process, and leaves its run open for the next trainer to write into.
    """
    import wandb

    def start(mode: Any, run_id: str | None) -> Any:
        return wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT", "td-lightning"),
            entity=settings.entity,
            name=settings.name,
            group=settings.group,
            tags=settings.tags or None,
            job_type=command,
            dir=folder,
            mode=mode,
            id=run_id,
            # Offline, this makes `wandb sync` add to the run, and not replace it.
            resume="allow" if resumed_id else None,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off"),
        )

    mode = _mode(settings.mode, resuming=resumed_id is not None)
    try:
        return start(mode, resumed_id)
    except wandb.Error as error:
        failure = error
    refused = isinstance(failure, wandb.errors.AuthenticationError | wandb.errors.UsageError)
    if resumed_id is None and (refused or mode != "online"):
        raise ValueError(
            f"W&B could not start: {failure} Log in with `wandb login`, or pass "
            "--wandb.mode offline."
        )
    if resumed_id is not None and mode == "online":
        # A deleted run's id is never accepted again, and that may show only as a timeout.
        try:
            run = start(mode, uuid.uuid4().hex[:8])
        except wandb.Error as error:
            failure = error
        else:
            complain(
                f"warning: W&B could not continue the run {resumed_id}, so this one goes on as "
                f"{run.id}. W&B said: {failure}"
            )
            return run
    complain(f"warning: W&B could not start online, so this run goes on offline: {failure}")
    wandb.teardown()  # Its service would hold the id of a failed start as one that is in use.
    return start("offline", resumed_id)


def _mode(asked: str, resuming: bool) -> str:
    import wandb

    chosen = os.environ.get("WANDB_MODE", "auto") if asked == "auto" else asked
    if chosen not in ("auto", "online"):
        return "offline" if chosen == "dryrun" else chosen
    if wandb.login(prompt=False, verify=False):
        return "online"
    if chosen == "online" and not resuming:
        raise ValueError(
            "W&B is set to online, but has no key. Run `wandb login`, set WANDB_API_KEY, or pass "
            "--wandb.mode offline."
        )
    say("W&B has no key: `wandb login` or WANDB_API_KEY gives it one.")
    return "offline"
