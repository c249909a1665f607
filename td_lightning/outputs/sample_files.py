"""Answers per cell as a file for each sample, such as a NIfTI mask that lies on its scan."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from data_modules import FolderSource, LatticeDataModule
from data_modules.utils import listed
from td_lightning.outputs.console import log


def serves(task: object, data: LatticeDataModule) -> bool:
    """Whether the task answers per cell, and the samples are files."""
    return hasattr(task, "sample_arrays") and isinstance(_sources(data)[-1], FolderSource)


def _sources(data: Any) -> list[Any]:
    found = (getattr(data, name, None) for name in ("source", "test_source"))
    return [source for source in found if source is not None] or [None]


def check(task: object, data: LatticeDataModule, output: str | os.PathLike[str] | None) -> None:
    """Refuse, before any work, a folder in which the answers would replace or join other files."""
    if not serves(task, data):
        raise ValueError("A file for each sample needs a FolderSource, and answers per cell.")
    if output is None:
        return
    folder = Path(output).expanduser().resolve()
    for source in _sources(data):
        if isinstance(source, FolderSource) and folder.is_relative_to(source.path.resolve()):
            raise ValueError(f"{output} lies in the data, {source.path}. Choose another folder.")
    # The answers have the samples' names, as the user's own labels do.
    if taken := [name for name in _sources(data)[-1].listing.names if (folder / name).exists()]:
        raise ValueError(f"{output} already has {listed(taken)}. Choose another folder.")
    if folder.is_file():
        raise ValueError(f"{output} is a file. Give a folder for the predictions.")


def write(answers: Tensor, rows: Tensor, data: LatticeDataModule, folder: Path) -> None:
    """Write the packed ``(n, N, K)`` answers to the source's samples at ``rows``."""
    reader = data.reader_of("predict")
    source: Any = reader.source
    order = list(map(reader.lattice.names.index, source.lattice.names))
    for row, answer in zip(rows.tolist(), answers, strict=True):
        dense = reader.lattice.scatter(answer).permute(*order, -1)
        own = dense[tuple(map(slice, source.sizes[row].tolist()))]
        source.write_like(row, (own.float() if own.is_floating_point() else own).numpy(), folder)
    log.info(f"Predictions: {folder} ({len(rows):,} files)")
