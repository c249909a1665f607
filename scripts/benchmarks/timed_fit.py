"""`td fit` on the quick start, in a process of its own that reports its times and then ends."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer

CHECKOUT = Path(__file__).parents[2]


class Times(NamedTuple):
    """Seconds since the process was started."""

    wall: float
    cpu: float
    after_first_step: float


class Clock(Callback):
    """Ends the process after ``steps`` training steps."""

    def __init__(self, steps: int) -> None:
        self.steps, self.first = steps, 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.first = self.first or time.time()
        if trainer.global_step >= self.steps:
            print(json.dumps([time.time(), time.process_time(), self.first]), flush=True)
            os._exit(0)


def timed_fit(
    steps: int,
    environment: Mapping[str, str],
    checkout: Path = CHECKOUT,
    timeout: float | None = None,
) -> Times:
    """The times of the `td` in ``checkout``, up to the end of its step number ``steps``."""
    clock = {"class_path": f"{Path(__file__).stem}.Clock", "init_args": {"steps": steps}}
    command = [sys.executable, "-m", "td_lightning", "--import", __file__, "fit"]
    command += ["--config=quickstart", "--trainer.accelerator=cpu"]
    # Without Python's bytecode, every start would compile torch's sources again.
    settings = {"PYTHONPATH": str(checkout.absolute()), "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        printed = subprocess.check_output(
            [*command, f"--trainer.callbacks+={json.dumps(clock)}"],
            cwd=folder,
            env={**environment, **settings},
            text=True,
            timeout=timeout,
        )
    ended, cpu, first = json.loads(printed.splitlines()[-1])
    return Times(ended - began, cpu, ended - first)
