"""A ``TableForecaster``'s folder, which is a run folder with the table beside it."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from data_modules.sources.table.frames import flat_pandas, is_frame
from data_modules.sources.table.options import Options
from data_modules.sources.table.part import find_columns
from td_lightning.outputs import folder

BEST, TABLE = "checkpoints/best.ckpt", "table.parquet"
_KEPT = (BEST, "model.safetensors", "metrics.csv", "test_*", "forecast.png", "worst.png")


def read_files(run: Path) -> dict[str, bytes]:
    """The model and the scores in a run folder, by their paths within it."""
    paths = (path for pattern in _KEPT for path in sorted(run.glob(pattern)))
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in paths}


def write_files(files: dict[str, bytes], run: Path) -> None:
    """Write them to a folder that is new, is empty, or holds an earlier ``save``."""
    if run.exists() and not run.is_dir():
        raise ValueError(f"{run} is a file, and a forecaster is saved as a folder.")
    saved_before = (run / BEST).is_file() and not folder.checkpoint(run, "last").exists()
    if any(run.glob("*")) and not saved_before:
        raise ValueError(f"{run} holds other files, or a training run. Choose another folder.")
    for name, content in files.items():
        with folder.replacing(run / name) as partial:
            partial.write_bytes(content)
    for stale in read_files(run).keys() - files.keys():
        (run / stale).unlink()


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
    with folder.replacing(path) as partial:
        pq.write_table(table, partial)


def _used(header: list[str], options: Options) -> list[int]:
    return sorted(find_columns("The DataFrame", header, options).values())
