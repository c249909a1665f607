"""The bytes of text files, as tokens."""

from __future__ import annotations

import bz2
import codecs
import glob
import gzip
import lzma
import os
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.sources.grids import names_of
from data_modules.sources.info import SourceInfo
from data_modules.sources.paths import absolute, expand
from td_core.lattice import Lattice

BYTE = "byte"  # The feature's name, by which a trained model says that its tokens are bytes.
_UNPACKERS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_HEAD = 2**16  # The bytes of each file that are looked at on opening it.


class TextSource:
    """Text files, end to end, with one token for each byte of their UTF-8.

    A plain file is memory-mapped. A compressed one, or one not in UTF-8, is held in memory.

    Args:
        path: A file, a folder or a glob, or a list of those. Names may end in .gz, .bz2 or .xz.
        encoding: That of the files.
    """

    n_tokens = 256
    lattice = Lattice((), time=True)

    def __init__(self, path: str | Path | list[str], encoding: str = "utf-8") -> None:
        self.path, self.encoding = path, encoding

    @cached_property
    def _files(self) -> list[_File]:
        names = names_of(os.fspath(self.path) if isinstance(self.path, Path) else self.path)
        files = [_File.open(path, self.encoding) for name in names for path in _paths(name)]
        if not any(file.size for file in files):
            raise ValueError(f"There is no text in {self.path}. Check the path.")
        return [file for file in files if file.size]

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(file.size for file in self._files)])

    @cached_property
    def info(self) -> SourceInfo:
        """One feature, and a note on the first file whose lines end as on Windows."""
        odd = [file.path for file in self._files if file.has_returns][:1]
        notes = (f"{path} ends its lines with \\r\\n, so prompts should too." for path in odd)
        return SourceInfo(targets=(BYTE,), notes=tuple(notes))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        return self.take(torch.arange(start, max(start, stop)))

    def take(self, rows: Tensor) -> Tensor:
        """The given rows, with one read of each file that they touch."""
        places, values = rows.numpy(), np.empty(len(rows), np.float32)
        owners = np.searchsorted(self._starts, places, side="right") - 1
        for i in np.unique(owners):
            values[owners == i] = self._files[i].bytes[places[owners == i] - self._starts[i]]
        return torch.from_numpy(values)[:, None, None]


@dataclass
class _File:
    """A file's text: ``held``, or else the ``size`` bytes after ``offset``."""

    path: Path
    offset: int
    size: int
    held: bytes | None
    has_returns: bool

    @classmethod
    def open(cls, path: Path, encoding: str) -> _File:
        unpacker, held = _UNPACKERS.get(path.suffix.lower()), None
        try:
            with open(path, "rb") if unpacker is None else unpacker.open(path) as file:
                if unpacker or codecs.lookup(encoding).name != "utf-8":
                    held = file.read().decode(encoding).encode()
                head = file.read(_HEAD) if held is None else held[:_HEAD]
            codecs.getincrementaldecoder("utf-8")().decode(head)
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"Could not read {path}: {error}. Set `encoding`.") from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"Could not read {path}: {error}.") from None
        if b"\0" in head:
            raise ValueError(f"{path} has zero bytes. If it is text, set `encoding`, as to utf-16.")
        offset = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        size = path.stat().st_size if held is None else len(held)
        return cls(path, offset, size - offset, held, b"\r\n" in head)

    @property
    def bytes(self) -> np.ndarray:
        """Mapped anew for each read, so that the source pickles as little more than its paths."""
        if self.held is not None:
            return np.frombuffer(self.held, np.uint8, offset=self.offset)
        return np.memmap(self.path, np.uint8, "r", self.offset, (self.size,))


def _paths(name: str) -> list[Path]:
    """The files that ``name`` stands for, sorted. A folder's hidden files are left out."""
    path = absolute(name)
    found = expand(path, lambda folder: expand(os.path.join(glob.escape(str(folder)), "**")))
    found = sorted(filter(Path.is_file, found))
    if not found:
        raise FileNotFoundError(f"There is no text file at {path}. Check the path.")
    return found
