"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019): each sample takes in another."""

from dataclasses import dataclass

import torch
from torch import Tensor

from data_modules.augmentation.base import Augmentation, Canvas


@dataclass(frozen=True, kw_only=True)
class Mixup(Augmentation):
    """Blends each sample with another of its batch, and their targets alike.

    Args:
        alpha: The other's share is drawn from Beta(alpha, alpha).
    """

    alpha: float = 0.2

    suits_series = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.alpha > 0:
            raise ValueError(f"alpha must be above 0, not {self.alpha}.")

    def _by_cell(self, canvas: Canvas, shares: Tensor) -> Tensor:
        return canvas.placed(shares[:, None])

    def __call__(self, canvas: Canvas) -> None:
        batch, beta = canvas.batch, torch.distributions.Beta(self.alpha, self.alpha)
        shares = self._by_cell(canvas, beta.sample((len(canvas),)) * self.chosen(canvas))
        x, targets = batch["values"], batch["targets"]
        seen, labelled = ~x.isnan().all(-1), targets >= 0
        # Only what both have is mixed, so a sample keeps its size and its gaps.
        shares = torch.where(seen & seen.roll(1, 0), shares, 0)
        if targets.ndim == 1:
            shares = shares * (labelled & labelled.roll(1, 0))[:, None]
        batch["values"] = _mixed(x, shares)
        if not canvas.n_classes:
            batch["targets"] = _mixed(targets, shares)
            return
        if targets.ndim == 1:
            shares = shares.sum(1) / seen.sum(1).clamp(min=1)
        chances = _mixed(canvas.probabilities(), shares)
        known = (labelled | (shares == 1)) & (labelled.roll(1, 0) | (shares == 0))
        batch["targets"] = chances.argmax(-1).where(known, -1)
        if targets.ndim == 1 or "soft_targets" in batch or not isinstance(self, CutMix):
            batch["soft_targets"] = chances


@dataclass(frozen=True, kw_only=True)
class CutMix(Mixup):
    """Pastes a random box from another sample. A class per sample is mixed by the cells' count.

    Args:
        axes: Those along which the box is cut; by default all.
    """

    alpha: float = 1.0
    axes: tuple[str, ...] | None = None

    def _by_cell(self, canvas: Canvas, shares: Tensor) -> Tensor:
        return canvas.box(shares, self.axes).float()


def _mixed(x: Tensor, shares: Tensor) -> Tensor:
    """Each item of ``x`` with these ``shares`` of the one before. A share of 0 passes on no NaN."""
    other, shares = x.roll(1, 0), shares[..., None].to(x.dtype)
    return torch.where(shares == 0, x, torch.where(shares == 1, other, x.lerp(other, shares)))
