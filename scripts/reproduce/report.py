"""The tables of docs/results.md. Each stands between `<!-- NAME -->` and `<!-- end -->`."""

import re
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path

from scripts.reproduce import runs
from scripts.reproduce.experiments import DATA, Comparison, Experiment, Table
from scripts.reproduce.runs import Run
from scripts.reproduce.tables import ALL_TABLES

PAGE = Path(__file__).parents[2] / "docs" / "results.md"
Cells = dict[str, dict[str, str]]  # By row, then by column.


def rewrite(page: Path, root: Path) -> None:
    """Replace each figure of the tables in ``page`` that has a finished run under ``root``."""
    text = page.read_text(encoding="utf-8")
    for name, table in ALL_TABLES.items():
        finished = {
            each: [runs.read(folder) for folder in found]
            for each in table.experiments
            if (found := [f for seed in each.seeds if (f := runs.find(each, seed, root))])
        }
        if missing := len(set(table.experiments) - finished.keys()):
            print(
                f"In the table {name!r}, {missing} experiment(s) have no run, and stay as they are."
            )
        if not finished:
            continue
        place = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if place is None:
            raise ValueError(f"{page} has no `<!-- {name} -->` and `<!-- end -->` lines.")
        text = text[: place.start(1)] + markdown(table, finished, place[1]) + text[place.end(1) :]
    page.write_text(text, encoding="utf-8")


def markdown(table: Table | Comparison, finished: dict[Experiment, list[Run]], before: str) -> str:
    """The table of the experiments' runs, and their hardware. The rest is taken from ``before``."""
    if isinstance(table, Table):
        new = {
            label: _row(label, each, finished[each], table)
            for label, each in table.rows.items()
            if each in finished
        }
        header = list(next(iter(new.values())))
    else:
        new = _compared(table, finished)
        header = [table.heading, *next(iter(table.rows.values()))]
    old = [line[2:-2].split(" | ") for line in before.splitlines() if line.startswith("| ")]
    kept = {line[0]: dict(zip(header, line, strict=True)) for line in old if old[0] == header}
    lines = [header, ["---"] * len(header)]
    for label in table.rows:
        planned = header[1:2] if isinstance(table, Table) else table.rows[label]
        cells = {header[0]: label} | dict.fromkeys(planned, "Not run")
        cells |= kept.get(label, {}) | new.get(label, {})
        lines.append([cells.get(column, "") for column in header])
    hardware = sorted({run.hardware for own in finished.values() for run in own})
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"\n{body}\nHardware: {'; '.join(hardware)}.\n\n"


def _compared(table: Comparison, finished: dict[Experiment, list[Run]]) -> Cells:
    def score(each: Experiment) -> str:
        (metric,) = each.metrics
        return spread([run.scores[f"val/{metric}"] for run in finished[each]], metric)

    return {
        label: {column: score(each) for column, each in row.items() if each in finished}
        for label, row in table.rows.items()
    }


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
