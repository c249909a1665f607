"""Samples of unequal size as one lazy array, padded with NaN, and the times of their steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from data_modules.sources.grids import Grid, Rows
from td_core.data.source import as_tensor

GAP = "(gap)"  # the feature that holds the time since a sequence's step before


def stacked(arrays: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """``(n, *shape)``. Arrays that are smaller are padded with NaN at the ends of their axes."""
    if all(np.shape(array) == tuple(shape) and not np.ma.is_masked(array) for array in arrays):
        return np.stack(arrays)
    dtype = np.result_type(np.float32, *(np.asarray(array).dtype for array in arrays))
    padded = np.full((len(arrays), *shape), np.nan, dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[tuple(map(slice, np.shape(array)))] = as_tensor(array).detach().numpy()
    return padded


def numbers_of(rows: Rows, length: int) -> list[int]:
    """The row numbers that a slice or an array stands for."""
    return list(range(*rows.indices(length))) if isinstance(rows, slice) else rows.tolist()


@dataclass
class Ragged:
    """The samples that ``load`` gives by number, whose ``shapes`` are known."""

    load: Callable[[int], Any]
    shapes: np.ndarray

    @classmethod
    def of(cls, arrays: Sequence[Any], what: str) -> "Ragged":
        """Those in a list. ``what`` names it in a message."""
        shapes = list(map(np.shape, arrays))
        for number, shape in enumerate(shapes):
            if len(shape) != len(shapes[0]) or not all(shape):
                raise ValueError(
                    f"Array {number} of {what} has the shape {shape}, and the first {shapes[0]}. "
                    "Each needs as many dimensions, and none of them empty."
                )
        return cls(arrays.__getitem__, np.array(shapes))

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole array's."""
        return (len(self), *self.shapes.max(0).tolist())

    @property
    def unpadded(self) -> np.ndarray:
        """The first sample in its own type, which padding would change."""
        return np.asarray(self.load(0))

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        return stacked(list(map(self.load, numbers_of(rows, len(self)))), self.shape[1:])


def is_ragged(arrays: Any) -> bool:
    """Whether this is a list of arrays that differ in shape."""
    listed = isinstance(arrays, list | tuple) or getattr(arrays, "dtype", None) == np.dtype(object)
    return listed and len(set(map(np.shape, arrays))) > 1


def of_any_size(grid: Grid, shapes: np.ndarray, target_shapes: np.ndarray | None = None) -> Grid:
    """``grid``, whose samples have these shapes. Features and targets must agree with them."""
    sizes, features = np.hsplit(shapes, [len(grid.shape)])
    if (odd := (features != features[0]).any(1)).any():
        raise ValueError(
            f"Sample {odd.argmax()} has the shape {tuple(shapes[odd.argmax()].tolist())}, and the "
            f"first {tuple(shapes[0].tolist())}, so they differ in their number of features. If "
            "that dimension is an axis, name all in axes."
        )
    if target_shapes is not None and len(target_shapes) == len(sizes):
        for row, (ours, theirs) in enumerate(
            zip(sizes.tolist(), target_shapes.tolist(), strict=True)
        ):
            if ours != theirs[: len(ours)]:
                raise ValueError(f"Sample {row} has the size {ours}, and its targets {theirs}.")
    return replace(grid, sizes=torch.from_numpy(sizes), info=replace(grid.info, any_size=True))


def gaps_of(times: Any, row: int, length: int) -> np.ndarray:
    """The time since the step before, in seconds for dates. The first step has none."""
    times = np.asarray(times)
    times = times.astype("datetime64[us]") if times.dtype.kind in "OU" else times
    gaps = np.diff(times) if times.dtype.kind in "mM" else np.diff(times.astype(float))
    gaps = gaps / np.timedelta64(1, "s") if gaps.dtype.kind == "m" else gaps
    if times.shape != (length,) or not (gaps > 0).all():
        raise ValueError(
            f"Sample {row} has {length} steps, and needs as many times, each after the one before."
        )
    return np.concatenate([[np.nan], gaps])


def with_times(grid: Grid, times: Sequence[Any]) -> Grid:
    """``grid``, whose sequences' steps have these ``times``, with their gaps as a last feature."""
    if len(grid.shape) != 1 or len(times) != grid.length:
        raise ValueError("Times are for sequences, which have one axis. Give a list for each.")
    lengths = [grid.shape[0]] * grid.length if grid.sizes is None else grid.sizes[:, 0].tolist()
    gaps = [gaps_of(own, row, n) for row, (own, n) in enumerate(zip(times, lengths, strict=True))]
    info = replace(grid.info, targets=(*grid.info.targets, GAP))
    info = replace(info, time_axis=grid.names[0] if grid.names else None)
    return replace(grid, read=_WithGaps(grid.read, Ragged.of(gaps, "times")), info=info)


@dataclass
class _WithGaps:
    read: Callable[[Rows], Any]
    gaps: Ragged

    def __call__(self, rows: Rows) -> np.ndarray:
        gaps = self.gaps[rows][..., None]
        return np.concatenate([np.reshape(self.read(rows), (*gaps.shape[:2], -1)), gaps], -1)
