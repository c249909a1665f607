"""A folder in which each sample is a file, or a folder of frames."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from data_modules.sources.folders import clips, nifti
from data_modules.sources.folders.listing import Listing
from data_modules.sources.grids import Grid, GridSource, split_features
from data_modules.sources.info import SourceInfo, numbered
from data_modules.sources.paths import absolute
from data_modules.sources.ragged import Ragged, of_any_size
from td_core.checks import plain_arguments, positive
from td_core.data.source import open_npy
from td_core.files import replacing
from td_core.heads.patches import MAX_SLOTS

_FRAMES = 16
_AIR = -500  # In Hounsfield units air lies far below this, and in an MRI scan nothing does.
_SCANS_JUDGED = 16
_OPTIONS = {"spacing": ("scans",), "axes": ("arrays",)} | dict.fromkeys(
    ("frames", "image_size"), ("videos", "frames")
)


class FolderSource(GridSource):
    """NIfTI scans, videos, folders of frames or ``.npy`` arrays, as samples of any size.

    Args:
        path: A folder with ``images`` and ``labels``, or the Decathlon's ``imagesTr`` and
            ``labelsTr``, for targets per cell; or with a folder for each class. Samples to predict
            for may also be a plain folder, a glob or one file.
        spacing: For scans, the voxel's size in millimetres along ``x``, ``y`` and ``z``, to which
            all are resampled. By default as in training, and the median for a new fit.
        frames: For clips, how many frames to take, evenly spaced. By default 16.
        image_size: For clips, ``[height, width]`` to resize the frames to.
        axes: For arrays, their dimensions' names; a last one that is left unnamed holds features.
    """

    @plain_arguments()
    def __init__(
        self,
        path: str | Path,
        spacing: list[float] | None = None,
        frames: int | None = None,
        image_size: list[int] | None = None,
        axes: list[str] | None = None,
    ) -> None:
        if spacing is not None and not (len(spacing) == 3 and min(spacing) > 0):
            raise ValueError(f"spacing must be three lengths in millimetres, not {spacing!r}.")
        if image_size is not None:
            if len(image_size) != 2:
                raise ValueError(f"image_size must be [height, width], not {image_size!r}.")
            positive(height=image_size[0], width=image_size[1])
        if frames is not None:
            positive(frames=frames)
        self.path, self.spacing, self.axes = absolute(path), spacing, axes
        self.frames, self.image_size = frames, image_size

    def read_as(self, signature: Mapping[str, Any]) -> Self:
        """The scans at the spacing of a trained model's."""
        trained = signature.get("spacing")
        if not trained or self.listing.kind != "scans" or list(self.info.spacing) == trained:
            return self
        if self.spacing is not None:
            raise ValueError(f"spacing is {self.spacing}, and the model's is {trained}. Remove it.")
        other = self._unopened()
        other.spacing = trained
        return other

    @cached_property
    def listing(self) -> Listing:
        """The files."""
        return Listing.of(self.path)

    @cached_property
    def _scans(self) -> list[nifti.Scan]:
        return list(map(nifti.Scan.at, self.listing.samples))

    @cached_property
    def scaling(self) -> str | None:
        """``sample`` for scans other than CT, whose intensities have no fixed unit."""
        if self.listing.kind != "scans":
            return None
        some = self._scans[:: math.ceil(len(self._scans) / _SCANS_JUDGED)]
        has_air = any(np.nanmin(scan.read(scan.spacing.tolist())) < _AIR for scan in some)
        return None if has_air else "sample"

    def _open(self) -> Grid:
        listing = self.listing
        for option, kinds in _OPTIONS.items():
            if getattr(self, option) is not None and listing.kind not in kinds:
                raise ValueError(f"{option} is for {kinds[0]}, and {self.path} has {listing.kind}.")
        if listing.masks and listing.kind in _OPTIONS["frames"]:
            raise ValueError("A clip takes one class, the name of its folder, and no masks.")
        opener = {"scans": self._open_scans, "arrays": self._open_arrays}
        rows, masks, names, info = opener.get(listing.kind, self._open_clips)()
        shape = rows.shape[1 : 1 + len(names)]
        if math.prod(shape) > MAX_SLOTS:
            raise ValueError(
                f"The samples in {self.path} span {' x '.join(map(str, shape))} cells, and the "
                f"limit is {MAX_SLOTS:,}. Set a wider spacing, or a smaller image_size."
            )
        grid = Grid(read=rows.__getitem__, length=len(rows), shape=shape, info=info, names=names)
        grid.targets, grid.files = masks or listing.labels, listing.names.copy
        grid.classes = _decathlon_classes(self.path) if masks else None
        return of_any_size(grid, rows.shapes, masks.shapes if masks else None)

    def _open_scans(self) -> tuple[Ragged, Ragged | None, list[str], SourceInfo]:
        scans, masks = self._scans, list(map(nifti.Scan.at, self.listing.masks or ()))
        for scan, mask in zip(scans, masks, strict=False):
            scan.require_same_grid(mask)
        median = np.median([scan.spacing for scan in scans], 0)
        spacing = tuple(map(float, self.spacing or median.round(4)))
        notes = []
        if changed := sum(scan.size_at(spacing) != scan.size for scan in scans):
            size = " x ".join(f"{step:g}" for step in spacing)
            notes.append(f"{changed:,} of the {len(scans):,} scans are resampled to {size} mm.")
        features = numbered("intensity", scans[0].channels)
        info = SourceInfo(targets=features, spacing=spacing, notes=tuple(notes))

        def rows_of(files: list[nifti.Scan], nearest: bool) -> Ragged:
            shapes = np.array([(*file.size_at(spacing), file.channels) for file in files])
            read = partial(nifti.Scan.read, spacing=spacing, nearest=nearest)
            return Ragged(partial(_by_number, read, files), shapes)

        return (
            rows_of(scans, False),
            rows_of(masks, True) if masks else None,
            list(nifti.AXES),
            info,
        )

    def _open_clips(self) -> tuple[Ragged, None, list[str], SourceInfo]:
        reading = clips.Clips(self.frames or _FRAMES, self.image_size)
        paths = self.listing.samples
        rows = Ragged(
            partial(_by_number, reading.read, paths), np.array(list(map(reading.shape_of, paths)))
        )
        info = SourceInfo(targets=("red", "green", "blue"), time_axis=clips.AXES[0])
        return rows, None, list(clips.AXES), info

    def _open_arrays(self) -> tuple[Ragged, Ragged | None, list[str], SourceInfo]:
        def rows_of(paths: list[Path]) -> Ragged:
            shapes = Ragged.of(
                [np.broadcast_to(0, open_npy(path).shape) for path in paths], str(self.path)
            )
            return replace(shapes, load=partial(_by_number, open_npy, paths))

        rows, masks = rows_of(self.listing.samples), self.listing.masks
        shape, count, notes = split_features(rows.shape[1:], self.axes)
        info = SourceInfo(targets=numbered("value", count), notes=notes)
        names = self.axes or [f"dim{axis}" for axis in range(len(shape))]
        return rows, rows_of(masks) if masks else None, names, info

    def write_like(self, row: int, values: np.ndarray, folder: Path) -> None:
        """Write a sample's ``(*size, K)`` answers under its own name, and on its own grid."""
        path = folder / self.listing.names[row]
        if self.listing.kind == "scans":
            self._scans[row].write_like(values, path)
            return
        with replacing(path) as draft, draft.open("wb") as file:
            np.save(file, values[..., 0] if values.shape[-1] == 1 else values)


def _by_number(read: Callable[[Any], np.ndarray], files: list[Any], number: int) -> np.ndarray:
    return read(files[number])


def _decathlon_classes(folder: Path) -> tuple[str, ...] | None:
    """The names in its ``dataset.json``, if that has one for each number from 0."""
    if not (card := folder / "dataset.json").is_file():
        return None
    try:
        named = json.loads(card.read_bytes()).get("labels", {})
    except ValueError as error:
        raise ValueError(f"{card} is not valid JSON: {error}.") from None
    names = tuple(named.get(str(number)) for number in range(len(named)))
    return names if all(isinstance(name, str) for name in names) and names else None
