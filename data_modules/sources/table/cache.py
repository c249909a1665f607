"""Parse a table once per machine: ranks, workers and later runs map the same two arrays.

An entry is a folder named ``<slot>-<content>``. The slot stands for the paths and options, and the
content for the files' bytes and the code that reads them, so a change to either is a new entry.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
from filelock import FileLock

from data_modules import rounding
from data_modules.sources.info import SourceInfo
from data_modules.sources.table.options import Options
from data_modules.sources.table.table import Table
from data_modules.timelines import timeline
from data_modules.timelines import units as time_units
from td_core.lattice import Lattice

VERSION = 1
_KEPT_SECONDS = 30 * 24 * 3600  # since an entry's last use
_READER = (
    *sorted(Path(__file__).parent.glob("*.py")),
    Path(rounding.__file__),
    Path(timeline.__file__),
    Path(time_units.__file__),
)


def entry_for(files: Sequence[Path], options: Options) -> Path:
    """Where these files, as they are now, are cached or will be."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "td-lightning"
    root = Path(os.environ.get("TD_CACHE") or home).absolute() / f"tables-v{VERSION}"
    # The folders above a link may name its partition.
    places = [(os.path.abspath(file), str(file.resolve())) for file in files]
    slot = hashlib.sha256(ascii((places, options)).encode())
    # Sizes and times miss a quick edit, or a copy that keeps its time; the bytes cannot.
    content = hashlib.sha256()
    for file in (*files, *_READER):
        with file.open("rb") as stream:
            content.update(hashlib.file_digest(stream, "sha256").digest())
    return root / f"{slot.hexdigest()[:24]}-{content.hexdigest()[:24]}"


def fetch(entry: Path, parse: Callable[[], Table]) -> Table:
    """The table at ``entry``. If it is not there, one process parses it while the others wait."""
    slot = entry.name.partition("-")[0]
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f"{slot}.lock")):
            try:
                return _load(entry)
            except (OSError, ValueError, EOFError):
                pass  # absent or damaged
            table = parse()
            for old in entry.parent.glob("*-*"):
                if old.name.startswith(slot) or _unused(old):
                    shutil.rmtree(old, ignore_errors=True)
            _store(table, entry)
            return _load(entry)
    except OSError as error:
        raise ValueError(
            f"Cannot cache the table in {entry.parent} ({error}). Set the environment variable "
            "TD_CACHE to a writable folder with room."
        ) from None


def _unused(entry: Path) -> bool:
    try:
        return time.time() - entry.stat().st_mtime > _KEPT_SECONDS
    except FileNotFoundError:  # another table's reader has just removed it
        return False


def _store(table: Table, entry: Path) -> None:
    """Write the entry under another name first, so that it exists whole or not at all."""
    draft = entry.with_suffix(".draft")
    draft.mkdir(mode=0o700)
    np.save(draft / "keys.npy", table.keys)
    np.save(draft / "values.npy", table.values)
    info = {field.name: getattr(table.info, field.name) for field in fields(table.info)}
    plain = {
        "lattice": table.lattice.to_dict(),
        "info": info | {"timeline": info["timeline"].to_dict()},
        "length": table.length,
        "first": table.first,
        "facts": table.facts,
    }
    (draft / "table.json").write_text(json.dumps(plain))
    draft.rename(entry)


def _load(entry: Path) -> Table:
    plain = json.loads((entry / "table.json").read_text())
    info = plain.pop("info")
    info |= {name: tuple(value) for name, value in info.items() if isinstance(value, list)}
    info["timeline"] = timeline.Timeline.from_dict(info["timeline"])
    for key in ("categories", "static"):
        info[key] = {name: tuple(values) for name, values in info[key].items()}
    os.utime(entry)
    return Table(
        lattice=Lattice.from_dict(plain.pop("lattice")),
        info=SourceInfo(**info),
        keys=np.asarray(np.load(entry / "keys.npy", mmap_mode="r")),
        values=np.asarray(np.load(entry / "values.npy", mmap_mode="r")),
        **plain,
    )
