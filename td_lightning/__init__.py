"""Training tasks for td_core's models, as LightningModules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from td_lightning.tasks import (
        CellRegressor,
        Classifier,
        Forecaster,
        Imputer,
        Segmenter,
        Task,
    )

__all__ = ["CellRegressor", "Classifier", "Forecaster", "Imputer", "Segmenter", "Task"]


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, and commands such as `td configs` do without it.
    if name in __all__:
        return getattr(import_module("td_lightning.tasks"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
