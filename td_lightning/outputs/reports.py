"""The files and printed lines in which a run gives its scores and predictions."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from td_core.files import replacing
from td_lightning.outputs.arrays import write_dataset
from td_lightning.outputs.console import log, score_report
from td_lightning.outputs.spreadsheet import write_table

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset


def report_scores(run: Path, split: str, scores: Mapping[str, float]) -> None:
    """Print a split's scores, and store them in the run folder."""
    # JSON has no NaN.
    stored = {key: value if math.isfinite(value) else None for key, value in scores.items()}
    (run / f"{split}_metrics.json").write_text(json.dumps(stored, indent=2) + "\n")
    log.info(f"\n{score_report(scores)}\n")


def report_breakdown(run: Path, split: str, tables: Any) -> None:
    """Write the ``by_lead``, ``by_label`` and ``by_series`` of ``tables`` to the run folder."""
    for name in ("by_lead", "by_label", "by_series", "by_variable"):
        if (table := getattr(tables, name, None)) is not None:
            write_table(table, run / f"{split}_{name}.csv")
    log.info(f"Scores by lead, label and series: {run / split}_by_*.csv")


def report_table(title: str, table: "DataFrame", path: Path, output: Path | None) -> None:
    """Write ``table`` to ``path`` in the run folder, and a copy to ``output``, in its format."""
    if output is not None:
        path = path.with_suffix(".csv.gz" if output.suffix == ".gz" else output.suffix)
    write_table(table, path)
    if output is not None:
        with replacing(output) as partial:
            shutil.copyfile(path, partial)
    log.info(f"{title}: {output or path} ({len(table):,} rows)")


def report_dataset(title: str, dataset: "Dataset", path: Path, output: Path | None) -> None:
    """Write ``dataset`` beside ``path`` in the run folder, and to ``output``, in its format."""
    path = path.with_suffix(".nc" if output is None else output.suffix)
    for each in filter(None, (path, output)):
        write_dataset(dataset, each)
    sizes = next(iter(dataset.data_vars.values())).sizes
    log.info(
        f"{title}: {output or path} ({' x '.join(f'{n:,} {dim}' for dim, n in sizes.items())})"
    )
