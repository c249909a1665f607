"""Training for a given CPU time, so that models of unlike speed can be compared."""

import time
from typing import Any

from lightning.pytorch import Callback, Trainer

_UNTIMED_STEPS = 3  # These compile or load the kernels.


class Budget(Callback):
    """Keeps ``max_steps`` at the step where the time will be up, so the rate decays to 0 there."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        steps = trainer.global_step - _UNTIMED_STEPS
        if steps <= 0:
            self._start = time.process_time()
            return
        spent = time.process_time() - self._start
        total = _UNTIMED_STEPS + round(steps * self.seconds / spent)
        trainer.fit_loop.epoch_loop.max_steps = max(total, trainer.global_step)
        trainer.should_stop |= total <= trainer.global_step  # Lightning then validates.
