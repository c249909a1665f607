"""Gridded data in ``.npy``, NetCDF and zarr, read a few rows at a time."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from td_core.data.source import open_npy


@dataclass
class NpyRows:
    """The array in a ``.npy`` file, mapped for each read. It pickles as a path."""

    path: Path

    @classmethod
    def if_path(cls, array: Any) -> Any:
        """The rows of the file that ``array`` names, or ``array`` itself if it is no path."""
        if not isinstance(array, str | os.PathLike):
            return array
        return cls(Path(array).expanduser().absolute())

    def __len__(self) -> int:
        return len(open_npy(self.path))

    def __getitem__(self, rows: Any) -> np.ndarray:
        return open_npy(self.path)[rows]
