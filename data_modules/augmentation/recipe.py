"""A data module's ``augment``: its steps, in order.

Their draws follow the seed and the place in the run, so resuming stays exact and ranks differ. Time
is never reversed, and an axis of names is never moved. ``data.augmented(batch)`` shows the result.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from data_modules.augmentation.base import Augmentation, Canvas
from data_modules.augmentation.geometric import Crop, Flip, Rotate, Shift, Turn
from data_modules.augmentation.intensity import Erase, Intensity, Noise
from data_modules.augmentation.mixing import CutMix, Mixup
from data_modules.augmentation.user_transform import UserTransform
from data_modules.batching.blocks import joined
from data_modules.batching.loaders import Batch
from data_modules.sources.info import SourceInfo
from td_core import schema
from td_core.checks import one_of
from td_core.lattice import Lattice

AugmentSpec = Sequence[Any] | None

KINDS: dict[str, type[Augmentation]] = {
    kind.__name__.lower(): kind
    for kind in (Flip, Turn, Rotate, Shift, Crop, Intensity, Noise, Erase, Mixup, CutMix)
}


class Recipe:
    """Augmentations, each a ``kind`` with its options, or a transform of the user's own."""

    def __init__(self, specs: AugmentSpec) -> None:
        if not isinstance(specs, list | tuple | None):
            raise ValueError("data.augment is a list, as in [{kind: flip, axes: [width]}, mixup].")
        self.steps: list[Augmentation] = []
        for number, spec in enumerate(specs or ()):
            self.steps.append(_parsed(spec, f"data.augment[{number}]"))

    def __bool__(self) -> bool:
        return bool(self.steps)

    def check(self, lattice: Lattice, info: SourceInfo, eight_bits: bool) -> None:
        """Refuse a step that does not suit the data."""
        for number, step in enumerate(self.steps):
            with _named(f"data.augment[{number}]"):
                step.check(lattice, info)
            if isinstance(step, UserTransform) and step.eight_bits != eight_bits:
                self.steps[number] = replace(step, eight_bits=eight_bits)

    def __call__(self, canvas: Canvas) -> Batch:
        for number, step in enumerate(self.steps):
            with _named(f"data.augment[{number}]"):
                step(canvas)
        return canvas.batch

    def in_blocks(self, whole: Canvas, lattices: Sequence[Lattice]) -> Batch:
        """The same for items that are crops or blocks, which have these ``lattices`` by number."""
        alike, parts, axis = defaultdict(list), [], whole.axis
        for item, number in enumerate(whole.batch["block"].tolist()):
            alike[lattices[number]].append(item)
        for lattice, items in alike.items():
            part = {key: x[items] for key, x in whole.batch.items()}
            for key in whole.per_cell:
                part[key] = part[key].narrow(axis, 0, lattice.n_valid)
            std: Tensor = whole.std[part["cells"][:, : lattice.n_valid]]
            std = std[:, None] if lattice.time else std
            parts.append(self(replace(whole, batch=part, lattice=lattice, std=std)))
        order = torch.tensor([item for items in alike.values() for item in items]).argsort()
        batch = joined(parts, whole.batch["values"].shape[axis], axis)
        return {key: x[order] for key, x in batch.items()}


def _parsed(spec: Any, path: str) -> Augmentation:
    if isinstance(spec, str):
        spec = {"class_path" if "." in spec else "kind": spec}
    if not isinstance(spec, Mapping):
        return UserTransform(transform=spec)
    options = dict(spec)
    if "class_path" in options:
        own = {key: options.pop(key) for key in ("class_path", "init_args") if key in options}
        options = {"kind": "", "transform": own} | options
    elif "transform" not in options:
        one_of(f"kind of {path}", options.get("kind"), KINDS)
    kind = KINDS.get(options.pop("kind", ""), UserTransform)
    arguments = schema.parse_arguments(kind, options, path, ["eight_bits"])
    with _named(path):
        return kind(**arguments)


@contextmanager
def _named(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
