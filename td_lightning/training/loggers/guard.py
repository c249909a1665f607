"""A logger that fails must not end a run, or come between it and its checkpoint."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger

from td_lightning.outputs.console import log


class Guard:
    """Turns the errors of one logger into a single warning. Later writes are still tried."""

    def __init__(self, name: str) -> None:
        self.name, self.has_failed = name, False

    def __call__(self, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except Exception as error:
            if not self.has_failed:
                log.warning(
                    f"warning: {self.name} failed, so its log has gaps. The run goes on. "
                    f"{type(error).__name__}: {error}"
                )
            self.has_failed = True

    def cover(self, logger: Logger) -> None:
        """Guard the calls that a trainer makes of ``logger``, unless they already are."""
        for name in ("log_metrics", "log_hyperparams", "save", "after_save_checkpoint", "finalize"):
            write = getattr(logger, name)
            if not isinstance(getattr(write, "func", None), Guard):
                setattr(logger, name, partial(self, write))
