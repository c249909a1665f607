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
    """Replace each row of the tables in ``page`` that has a finished run under ``root``."""
    text = page.read_text(encoding="utf-8")
    for name, table in TABLES.items():
        folders = {
            label: [folder for seed in each.seeds if (folder := runs.find(each, seed, root))]
            for label, each in table.rows.items()
        }
        finished = {label: list(map(runs.read, found)) for label, found in folders.items() if found}
        if missing := len(table.rows) - len(finished):
            print(f"In the table {name!r}, {missing} row(s) have no run and are left as they are.")
        if not finished:
            continue
        place = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if place is None:
            raise ValueError(f"{page} has no `<!-- {name} -->` and `<!-- end -->` lines.")
        text = text[: place.start(1)] + markdown(table, finished, place[1]) + text[place.end(1) :]
    page.write_text(text, encoding="utf-8")


def markdown(table: Table, finished: dict[str, list[Run]], before: str) -> str:
    """The table of each row's runs, and their hardware. Other rows are taken from ``before``."""
    rows = {label: _row(label, table.rows[label], own, table) for label, own in finished.items()}
    header = list(next(iter(rows.values())))
    old = [line[2:-2].split(" | ") for line in before.splitlines() if line.startswith("| ")]
    cells = {label: [label, "Not run", *[""] * (len(header) - 2)] for label in table.rows}
    if old[:1] == [header]:
        cells |= {line[0]: line for line in old[2:] if line[0] in cells}
    cells |= {label: list(row.values()) for label, row in rows.items()}
    lines = [header, ["---"] * len(header), *cells.values()]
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
        named = ("last_value", "seasonal") if table.baselines is True else table.baselines
        columns = {name.replace("_", " ").capitalize(): f"{name}/" for name in named}
        for title, of in {"Model": "", **columns}.items():
            row[title] = "<br>".join(score(metric, of) for metric in metrics)
    else:
        row |= {f"`{metric}`": score(metric) for metric in metrics}
    row["Seeds"] = str(len(own))
    row["Parameters"] = f"{own[0].parameters:,}"
    row["CPU minutes"] = f"{statistics.mean(run.seconds for run in own) / 60:.1f}"
    if table.split == "test" and table.commands:
        path = "PATH" if experiment.config in DATA else None
        row["Command"] = f"`td {shlex.join(experiment.arguments(path))}`"
    return row
