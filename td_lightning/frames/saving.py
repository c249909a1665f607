"""A ``TableForecaster``'s folder, which is a run folder with the table beside it.

A save is written to a hidden folder inside it, and counts from the rename that ends the writing.
The steps after that can be repeated, so whoever next opens the folder finishes them.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from data_modules.sources.table.formats.frames import flat_pandas, is_frame
from data_modules.sources.table.options import Options
from data_modules.sources.table.raw_columns import find_columns
from td_core.config import read_yaml
from td_core.files import replacing
from td_lightning.outputs import folder
from td_lightning.outputs.config_file import flatten

BEST, CONFIG, TABLE = "checkpoints/best.ckpt", "config.yaml", "table.parquet"
_MARK = b"td_lightning"  # in the metadata of a table that a save wrote
_WRITING, _WRITTEN, _PLACING = _STAGES = (".td-writing", ".td-written", ".td-placing")


def _kept(run: Path) -> list[Path]:
    models = [run / name for name in (BEST, folder.MODEL, "metrics.csv")]
    return [*filter(Path.is_file, models), *folder.files_of_test(run)]


def read_files(run: Path) -> dict[str, bytes]:
    """The model and the scores in a run folder, by their paths within it."""
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in _kept(run)}


@contextmanager
def saving_to(run: Path) -> Iterator[Path]:
    """A folder to fill, whose files then replace those of any earlier save in ``run``."""
    if run.exists() and not run.is_dir():
        raise ValueError(f"{run} is a file, and a forecaster is saved as a folder.")
    finish_saving(run)
    saved_before = (run / BEST).is_file() and not folder.checkpoint(run, "last").exists()
    if not saved_before and any(path.name not in _STAGES for path in run.glob("*")):
        raise ValueError(f"{run} holds other files, or a training run. Choose another folder.")
    draft = run / _WRITING
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        if (draft / TABLE).exists() and (run / TABLE).exists() and not has_own_table(run):
            raise ValueError(f"{run / TABLE} is not from a save, and would be lost. Move it.")
        draft.rename(run / _WRITTEN)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    finish_saving(run)


def finish_saving(run: Path) -> None:
    """Put a save that is written in place. Until that is done, ``run`` has no config."""
    if (written := run / _WRITTEN).is_dir():
        # A table that the new config does not read would be taken for its own.
        stale = _is_marked(run / TABLE) and str(run.absolute()) not in str(_table_named_in(written))
        for path in [run / TABLE] * stale + [run / CONFIG, *_kept(run)]:
            path.unlink(missing_ok=True)
        written.rename(run / _PLACING)
    if (placing := run / _PLACING).is_dir():
        names = [path.relative_to(placing) for path in placing.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: (name == Path(CONFIG), name == Path(BEST))):
            (run / name).parent.mkdir(exist_ok=True)
            (placing / name).replace(run / name)
        shutil.rmtree(placing)


def has_own_table(run: Path) -> bool:
    """Whether ``run`` holds the table that its config names, wherever it has been moved to."""
    if not all((run / name).is_file() for name in (TABLE, CONFIG)):
        return False
    named = Path(str(_table_named_in(run)))
    # Before version 3 a table had no mark, but the config named it in a saved folder.
    in_a_save = not named.exists() or (named.parent / BEST).is_file()
    return named.name == TABLE and (_is_marked(run / TABLE) or in_a_save)


def _is_marked(table: Path) -> bool:
    with suppress(OSError, pa.ArrowInvalid):
        return _MARK in (pq.read_schema(table).metadata or {})
    return False


def _table_named_in(run: Path) -> object:
    return dict(flatten(read_yaml(run / CONFIG))).get("data.source.path")


def path_of(table: Any) -> Any:
    """A path, or a list of them, as a config holds it; a frame has none yet."""
    if table is None or is_frame(table):
        return TABLE
    if isinstance(table, list | tuple):
        return list(map(path_of, table))
    path = os.fspath(table)
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def write_frame(frame: Any, options: Options, path: Path) -> None:
    """Write the columns of ``frame`` that ``options`` uses as Parquet, and no others."""
    if isinstance(frame, pd.DataFrame):
        frame = flat_pandas(frame, options).rename(columns=str)
        frame = frame.iloc[:, _used(list(frame.columns), options)]
        mixed = [
            name for name in frame if pd.api.types.infer_dtype(frame[name]).startswith("mixed")
        ]
        table = pa.Table.from_pandas(
            frame.astype(dict.fromkeys(mixed, "str")), preserve_index=False
        )
    else:
        table = pa.table(frame) if hasattr(frame, "__arrow_c_stream__") else frame.data.table
        table = table.select(_used(table.column_names, options))
    with replacing(path) as partial:
        pq.write_table(
            table.replace_schema_metadata({**(table.schema.metadata or {}), _MARK: b""}), partial
        )


def _used(header: list[str], options: Options) -> list[int]:
    return sorted(find_columns("The DataFrame", header, options).values())
