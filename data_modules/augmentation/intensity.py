"""Changes to the inputs alone: contrast and brightness, noise, and erasing."""

from dataclasses import dataclass

import torch

from data_modules.augmentation.base import Augmentation, Canvas, require_share


@dataclass(frozen=True, kw_only=True)
class Intensity(Augmentation):
    """Stretches each item's values about their mean, and adds a constant.

    Args:
        contrast: The factor lies between 1 - contrast and 1 + contrast.
        brightness: The most that is added or taken, in standard deviations of the training data.
        per_feature: Draw for each feature by itself, which also changes colours.
    """

    contrast: float = 0.2
    brightness: float = 0.2
    per_feature: bool = False

    suits_series = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.contrast < 1 and self.brightness >= 0):
            raise ValueError("contrast must be from 0 to below 1, and brightness 0 or more.")

    def __call__(self, canvas: Canvas) -> None:
        x = canvas.batch["values"]
        draws = torch.rand(2, len(x), 1, x.shape[-1] if self.per_feature else 1) * 2 - 1
        stretch, shift = canvas.placed(draws * self.chosen(canvas)[:, None, None]).to(x.dtype)
        change = self.contrast * stretch * (x - x.nanmean(1, keepdim=True))
        canvas.batch["values"] = x + change + self.brightness * shift * canvas.std


@dataclass(frozen=True, kw_only=True)
class Noise(Augmentation):
    """Adds normal noise of ``std`` standard deviations of the training data."""

    std: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.std > 0:
            raise ValueError(f"std must be above 0, not {self.std}.")

    def __call__(self, canvas: Canvas) -> None:
        x = canvas.batch["values"]
        if canvas.lattice.time and not canvas.batch["targets"].numel():
            raise ValueError("These windows are their own targets, which noise would spoil.")
        draws = torch.Generator(x.device).manual_seed(int(torch.randint(2**62, ())))
        noise = torch.randn(x.shape, generator=draws, device=x.device, dtype=x.dtype)
        size = canvas.lined_up(canvas.placed(self.std * self.chosen(canvas)[:, None]), x)
        canvas.batch["values"] = x + size * canvas.std * noise


@dataclass(frozen=True, kw_only=True)
class Erase(Augmentation):
    """Makes the inputs in a random box unobserved.

    Args:
        most: The box's largest share of the item's volume.
        axes: Those along which the box is cut; by default all.
    """

    p: float = 0.25
    most: float = 1 / 3
    axes: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share(most=self.most)

    def __call__(self, canvas: Canvas) -> None:
        if not canvas.lattice.rank:
            raise ValueError("It erases a box of cells, and the data has no axes.")
        x, shares = canvas.batch["values"], torch.rand(len(canvas)) * self.most
        box = canvas.box(shares * self.chosen(canvas), self.axes)
        canvas.batch["values"] = x.masked_fill(canvas.lined_up(box.contiguous(), x), torch.nan)
