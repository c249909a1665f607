"""Which files of a folder are samples, and what their targets are."""

from dataclasses import dataclass
from pathlib import Path

from data_modules.sources.paths import expand, files_below
from data_modules.utils import listed
from td_core.data.table import natural_key

KINDS = {
    "scans": (".nii", ".nii.gz"),
    "videos": (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".gif"),
    "arrays": (".npy",),
    "frames": (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"),
}
# The folders of the inputs and of their targets. The second pair is the Decathlon's.
_PAIRS = (("images", "labels"), ("imagestr", "labelstr"))


@dataclass
class Listing:
    """The samples under ``root``, in the order of their names.

    Args:
        kind: One of ``KINDS``. For ``frames``, a sample is a folder of them.
        masks: The file of each one's targets per cell, if they have any.
        labels: Or else the class of each, which is the name of its folder.
    """

    root: Path
    kind: str
    samples: list[Path]
    masks: list[Path] | None = None
    labels: list[str] | None = None

    @classmethod
    def of(cls, path: Path) -> "Listing":
        """Those of a folder, a glob or one file."""
        if not path.is_dir():
            if not (found := expand(path)):
                raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
            kind, samples = _samples_among(found, path)
            return cls(_common_folder(samples), kind, samples)
        folders = {child.name.lower(): child for child in path.iterdir() if child.is_dir()}
        for inputs, targets in _PAIRS:
            if inputs in folders:
                kind, samples = _samples_in(folders[inputs])
                masks = (
                    _masks_of(samples, folders[inputs], folders[targets])
                    if targets in folders
                    else None
                )
                return cls(folders[inputs], kind, samples, masks)
        kind, samples = _samples_in(path)
        if samples == [path]:
            return cls(path.parent, kind, samples)
        places = [sample.relative_to(path).parts for sample in samples]
        loose = [parts[0] for parts in places if len(parts) == 1]
        if loose and len(loose) < len(places):
            raise ValueError(
                f"In {path}, some samples lie in folders, which name their classes, and "
                f"{listed(loose)} in none. Move those into a class's folder, or out of this one."
            )
        labels = None if loose else [parts[0] for parts in places]
        if {"train", "test"} <= {label.lower() for label in labels or ()}:
            raise ValueError(
                f"{path} has the folders train and test, which are no classes. Give the first as "
                "the source's path, and the second as that of test_source."
            )
        return cls(path, kind, samples, labels=labels)

    @property
    def names(self) -> list[str]:
        """Each sample's path below the root."""
        return [sample.relative_to(self.root).as_posix() for sample in self.samples]


def kind_of(path: Path) -> str | None:
    """The kind of sample that a file holds, by its name."""
    return next((kind for kind, ends in KINDS.items() if path.name.lower().endswith(ends)), None)


def in_order(paths: list[Path]) -> list[Path]:
    """Sorted as a person would: ``frame2`` comes before ``frame10``."""
    return sorted(paths, key=lambda path: list(map(natural_key, path.parts)))


def _samples_in(folder: Path) -> tuple[str, list[Path]]:
    return _samples_among([folder.joinpath(*parts) for parts in files_below(folder)], folder)


def _samples_among(files: list[Path], where: Path) -> tuple[str, list[Path]]:
    kinds = {kind for kind in map(kind_of, files) if kind}
    kinds = kinds - {"frames"} or kinds  # Beside scans or videos, a picture is only a preview.
    if len(kinds) != 1:
        raise ValueError(
            f"{where} holds {' and '.join(sorted(kinds)) or 'no samples'}. It needs one kind: "
            "NIfTI scans, videos, .npy arrays, or a folder of frames for each clip."
        )
    (kind,) = kinds
    chosen = {file.parent if kind == "frames" else file for file in files if kind_of(file) == kind}
    return kind, in_order(list(chosen))


def _masks_of(samples: list[Path], inputs: Path, targets: Path) -> list[Path]:
    def key(path: Path, folder: Path) -> str:
        return path.relative_to(folder).as_posix().lower().removesuffix(".gz")

    masks = {key(mask, targets): mask for mask in _samples_in(targets)[1]}
    names = [key(sample, inputs) for sample in samples]
    for folder, lacking in (targets, set(names) - set(masks)), (inputs, set(masks) - set(names)):
        if lacking:
            raise ValueError(
                f"{folder} lacks {len(lacking):,} file(s): {listed(sorted(lacking))}. An image and "
                "its labels have the same name."
            )
    return [masks[name] for name in names]


def _common_folder(paths: list[Path]) -> Path:
    return next(
        folder for folder in paths[0].parents if all(p.is_relative_to(folder) for p in paths)
    )
