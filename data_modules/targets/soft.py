"""Targets that give each class a probability."""

import torch
from torch import Tensor

_ROUNDING = 0.02  # of a sum of probabilities that were written with few digits


def checked_probabilities(x: Tensor) -> Tensor:
    """``(..., classes)``, each row summing to exactly 1. A row of NaN is unlabelled."""
    x = x.float()
    totals, unlabelled = x.sum(-1, keepdim=True), x.isnan().all(-1, keepdim=True)
    fine = unlabelled | ((totals - 1).abs() <= _ROUNDING) & (x >= 0).all(-1, keepdim=True)
    if not fine.all():
        row = ", ".join(f"{value:g}" for value in x[~fine[..., 0]][0, :10].tolist())
        raise ValueError(
            f"The targets have {x.shape[-1]} numbers each, so they are read as the classes' "
            f"probabilities, and [{row}] are none: those are 0 or more and sum to 1. Give one "
            "class each. To regress numbers per cell, use td_lightning.CellRegressor."
        )
    return x / totals


def likeliest(probabilities: Tensor) -> Tensor:
    """Each row's likeliest class, or -1 if it is unlabelled."""
    return torch.where(probabilities[..., 0].isnan(), -1, probabilities.argmax(-1))
