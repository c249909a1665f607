"""A source's static covariates, as a model takes them."""

from collections.abc import Mapping

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from data_modules.reading.scaling import per_feature
from data_modules.sources.info import Static
from data_modules.utils import listed
from td_core.data.table import natural_key
from td_core.pipeline.model import Model
from td_core.transforms.features import Features


def static_words(static: Mapping[str, Static]) -> dict[str, tuple[str, ...]]:
    """The words of each static covariate that holds text."""
    words = {name: {v for v in values if isinstance(v, str)} for name, values in static.items()}
    return {name: tuple(sorted(found, key=natural_key)) for name, found in words.items() if found}


def encoded(static: Mapping[str, Static], features: Features) -> Tensor | None:
    """``(n_valid, S)`` numbers and words' indices. A word that the model never saw is NaN."""
    columns = []
    for name in features.static:
        values = static[name]
        if name in features.categories:
            index = {word: i for i, word in enumerate(features.categories[name])}
            values = tuple(None if word is None else index.get(word) for word in _as_words(values))
        elif any(isinstance(value, str) for value in values):
            raise ValueError(
                f"The static covariate {name!r} held numbers in training, and holds text here. "
                "Correct the column, or train a new model."
            )
        columns.append([torch.nan if value is None else value for value in values])
    return torch.tensor(columns, dtype=torch.float32).T if columns else None


def warn_of_new_words(static: Mapping[str, Static], features: Features) -> None:
    """Name the words of static covariates that the model has no vector for."""
    for name in features.static:
        if name in features.categories:
            new = {word for word in _as_words(static[name]) if word is not None}
            if new := new.difference(features.categories[name]):
                rank_zero_warn(
                    f"The static covariate {name!r} has words that the model never saw "
                    f"({listed(sorted(new))}). They are ignored. To learn them, fit with this "
                    "model as model.weights."
                )


def _as_words(values: Static) -> list[str | None]:
    """Data in which the words happen to be digits is read as numbers."""
    return [value if isinstance(value, str | None) else f"{value:.15g}" for value in values]


def set_static(model: Model, static: Mapping[str, Static]) -> None:
    """Give a new model its cells' static covariates, and the scale of those that are numbers."""
    if (values := encoded(static, model.features)) is not None:
        model.set_static(values)
        scaling = per_feature([values[None]])
        model.inputs.static_scale.set(scaling.mean, scaling.std)
