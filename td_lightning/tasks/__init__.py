"""What a model is trained to do."""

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
