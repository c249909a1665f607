"""Training tasks for td_core's models, as LightningModules, and a run that trains one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from td_lightning.factory.design import Design
    from td_lightning.frames.table_forecaster import TableForecaster
    from td_lightning.pretraining.task import Pretrainer
    from td_lightning.tasks import (
        CellRegressor,
        Classifier,
        Forecaster,
        Imputer,
        LanguageModel,
        Segmenter,
        Task,
    )
    from td_lightning.training.distributed.fsdp import ShardedStrategy
    from td_lightning.training.distributed.lattice_parallel import LatticeParallelStrategy
    from td_lightning.training.run import Run

__all__ = [
    "CellRegressor",
    "Classifier",
    "Design",
    "Forecaster",
    "Imputer",
    "LanguageModel",
    "LatticeParallelStrategy",
    "Pretrainer",
    "Run",
    "Segmenter",
    "ShardedStrategy",
    "TableForecaster",
    "Task",
]

_MODULES = dict.fromkeys(__all__, "tasks") | {
    "Design": "factory.design",
    "LatticeParallelStrategy": "training.distributed.lattice_parallel",
    "Pretrainer": "pretraining.task",
    "Run": "training.run",
    "ShardedStrategy": "training.distributed.fsdp",
    "TableForecaster": "frames.table_forecaster",
}


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, and commands such as `td configs` do without it.
    if name in _MODULES:
        return getattr(import_module(f"td_lightning.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
