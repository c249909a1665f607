"""A training config read as `td fit` reads it, but with no trainer and no run folder."""

from pathlib import Path

from td_core import Model
from td_lightning.cli import Command
from td_lightning.run.console import quiet
from td_lightning.run.request import Request, prepare


def read_ahead(config: Path) -> Request:
    """Import the user's modules that ``config`` names. Like `td inspect`, this needs no weights."""
    return prepare("inspect", ["--config", str(config)], [])


def untrained_model(config: Path) -> Model:
    """The model that `td fit` would start from. Its lattice comes from reading the data."""
    with quiet():
        parts = _TaskAndData("view", "", read_ahead(config)).config_init
        parts.data.prepare_data()
        parts.data.setup("fit")
        parts.model.build(parts.data)
    return parts.model.model


class _TaskAndData(Command):
    def before_instantiate_classes(self) -> None:
        for key in ("model", "data"):
            if self.config.get(key) is None:
                raise ValueError(
                    f"The config has no `{key}`, so there is no model to view. "
                    "`td configs quickstart` prints a complete one."
                )

    def instantiate_classes(self) -> None:
        # The trainer's loggers and strategy may need what this machine lacks.
        del self.config["trainer"]
        with self._plain_errors():
            self.config_init = self.parser.instantiate(self.config)
