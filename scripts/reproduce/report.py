"""The tables of docs/results.md. Each stands between `<!-- NAME -->` and `<!-- end -->`."""

import re
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path

from scripts.reproduce import runs
from scripts.reproduce.experiments import DATA, TABLES, Experiment, Table
from scripts.reproduce.runs import Run

PAGE = Path(__file__).parents[2] / "docs" / "results.md"


def rewrite(page: Path, root: Path) -> None:
    """Replace each table of ``page`` whose runs under ``root`` have all finished."""
    text = page.read_text(encoding="utf-8")
    for name, table in TABLES.items():
        folders = {
            label: [runs.find(each, seed, root) for seed in each.seeds]
            for label, each in table.rows.items()
        }
        if missing := sum(found.count(None) for found in folders.values()):
            print(f"The table {name!r} lacks {missing} runs, and is left as it is.")
            continue
        finished = {label: [runs.read(f) for f in found if f] for label, found in folders.items()}
        place = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if place is None:
            raise ValueError(f"{page} has no `<!-- {name} -->` and `<!-- end -->` lines.")
        text = text[: place.start(1)] + markdown(table, finished) + text[place.end(1) :]
    page.write_text(text, encoding="utf-8")


def markdown(table: Table, finished: dict[str, list[Run]]) -> str:
    """The table of each row's runs, and the hardware that they ran on."""
    rows = [_row(label, table.rows[label], own, table) for label, own in finished.items()]
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    hardware = sorted({run.hardware for own in finished.values() for run in own})
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"\n{body}\nHardware: {'; '.join(hardware)}.\n\n"


def spread(values: Sequence[float], metric: str) -> str:
    """The mean and, of several values, their sample standard deviation."""
    scale, digits, unit = (100, 2, "%") if metric == "accuracy" else (1, 4, "")
    parts = [statistics.mean(values), *([statistics.stdev(values)] if len(values) > 1 else [])]
    return " ± ".join(f"{scale * part:.{digits}f}" for part in parts) + unit


def _row(label: str, experiment: Experiment, own: list[Run], table: Table) -> dict[str, str]:
    metrics = experiment.metrics

    def score(metric: str, of: str = "") -> str:
        key = f"{table.split}/{of}{metric}"
        scored = own[:1] if of else own  # A baseline has no seed.
        return spread([run.scores[key] for run in scored], metric) if key in own[0].scores else ""

    row = {table.heading: label}
    if table.baselines:
        row["Score"] = "<br>".join(f"`{metric}`" for metric in metrics)
        for title, of in {
            "Model": "",
            "Last value": "last_value/",
            "Seasonal": "seasonal/",
        }.items():
            row[title] = "<br>".join(score(metric, of) for metric in metrics)
    else:
        row |= {f"`{metric}`": score(metric) for metric in metrics}
    row["Parameters"] = f"{own[0].parameters:,}"
    row["CPU minutes"] = f"{statistics.mean(run.seconds for run in own) / 60:.1f}"
    if table.split == "test":
        path = "PATH" if experiment.config in DATA else None
        row["Command"] = f"`td {shlex.join(experiment.arguments(path))}`"
    return row
