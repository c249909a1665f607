"""What a model is trained to do."""

from td_core.moved import redirect
from td_lightning.tasks.base import Task
from td_lightning.tasks.classifier import Classifier, Segmenter
from td_lightning.tasks.forecaster import Forecaster
from td_lightning.tasks.imputer import Imputer
from td_lightning.tasks.language import LanguageModel
from td_lightning.tasks.regressor import CellRegressor

__all__ = [
    "CellRegressor",
    "Classifier",
    "Forecaster",
    "Imputer",
    "LanguageModel",
    "Segmenter",
    "Task",
]

# A task of the user's own imports `Design`, and may use the tables and pictures.
_MOVED = {"design": "design.parts", "pictures": "outputs.pictures", "tables": "outputs.tables"}
redirect("td_lightning", {f"tasks.{old}": new for old, new in _MOVED.items()})
