"""What a path that a user gives stands for: a file, a folder's files, or a glob's matches."""

import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path


def absolute(name: str | os.PathLike[str]) -> Path:
    """The path that ``name`` means now, whatever the working folder is later."""
    return Path(name).expanduser().absolute()


def expand(
    name: str | os.PathLike[str], in_folder: Callable[[Path], list[Path]] | None = None
) -> list[Path]:
    """The path itself, the files that ``in_folder`` picks from a folder, or the sorted matches.

    A name that exists is no glob, even if it has brackets.
    """
    path = Path(name).expanduser()
    if path.exists():
        return in_folder(path) if in_folder and path.is_dir() else [path]
    return list(map(Path, sorted(glob.glob(str(path), recursive=True))))


def files_below(root: Path) -> Iterator[tuple[str, ...]]:
    """Every file but the hidden ones and those in folders such as ``__MACOSX``."""
    for folder, folders, files in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        # A link to a folder above it would list the same images without end.
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__")) and not real.is_relative_to((real / name).resolve())
        ]
        parts = Path(folder).relative_to(root).parts
        yield from ((*parts, name) for name in files if not name.startswith("."))
