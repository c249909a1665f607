"""The script behind docs/results.md, on a tiny table."""

import re
import statistics
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripts.reproduce import __main__ as script
from scripts.reproduce import budget, report, runs, studies
from scripts.reproduce.experiments import Comparison, Experiment, Table
from scripts.reproduce.tables import ALL_TABLES
from td_lightning.training.optim.optimiser import Optimisation
from tests.td_lightning.cli.conftest import project  # noqa: F401  (a fixture)
from tests.td_lightning.cli.support import FIRST, REPO, logged, read_wandb, scores, td

PAGE = "Before.\n<!-- tested -->\nold\n<!-- end -->\n<!-- study -->\n<!-- end -->\nAfter.\n"
SALES = Experiment("sales", "sales.yaml", ("--test_after_fit", "true"), ("mse",), seeds=(0, 1))


@pytest.fixture
def reproduce(monkeypatch):
    def reproduce(experiment, *flags):
        rows = {"Sales": experiment}
        tables = {"tested": Table("Config", "test", rows, True), "study": Table("Row", "val", rows)}
        for module in (script, report):
            monkeypatch.setattr(module, "ALL_TABLES", tables)
        monkeypatch.setattr(sys, "argv", ["reproduce", "--root=all", "--page=page.md", *flags])
        return script.main()

    monkeypatch.setenv("PYTHONPATH", str(REPO))
    Path("page.md").write_text(PAGE)
    return reproduce


@pytest.mark.full
def test_tables_come_from_the_runs_own_files_and_no_run_is_repeated(reproduce):
    assert reproduce(SALES, "--seeds=1") == 0
    assert re.search(r"^\| Sales \| [\d.]+ \| 1 \|", Path("page.md").read_text(), re.MULTILINE)
    assert reproduce(SALES) == 0
    folders = sorted(Path("all").glob("sales/seed_*/version_*"))
    assert [read_wandb(run).config["seed_everything"] for run in folders] == [0, 1]

    tested = [scores(run)["test/mse"] for run in folders]
    losses = [logged(run, "val/loss") for run in folders]
    best = [
        logged(run, "val/mse")[min(loss, key=loss.get)]
        for run, loss in zip(folders, losses, strict=True)
    ]
    page = Path("page.md").read_text()
    first, second = re.findall(r"^\| Sales .*", page, re.MULTILINE)
    for row, values in ((first, tested), (second, best)):
        assert f"| {statistics.mean(values):.4f} ± {statistics.stdev(values):.4f} |" in row
    assert f"| {scores(folders[0])['test/seasonal/mse']:.4f} |" in first
    assert first.endswith("| `td fit --config sales.yaml --test_after_fit true` |")
    assert page.startswith("Before.\n") and page.endswith("After.\n") and "old" not in page

    assert reproduce(SALES) == 0
    assert sorted(Path("all").glob("sales/seed_*/version_*")) == folders
    with open("sales.yaml", "a") as config:
        config.write("patience: 1\n")
    assert runs.find(SALES, 0, Path("all")) is None


@pytest.mark.full
def test_a_failed_run_leaves_its_tables_alone(reproduce):
    assert reproduce(replace(SALES, flags=("--model.lr", "-1"), seeds=(0,))) == 1
    assert "lr must be a positive" in Path("all/sales/seed_0/output.txt").read_text()
    assert Path("page.md").read_text() == PAGE


def test_a_row_with_no_run_keeps_its_figures():
    a, b, c = (replace(SALES, name=name) for name in "abc")
    first, second = ([runs.Run({"val/mse": mse}, 10, 60, "a CPU")] for mse in (1, 2))

    def rewritten(table):
        return report.markdown(table, {b: second}, report.markdown(table, {a: first, b: first}, ""))

    after = rewritten(Table("Row", "val", {"a": a, "b": b, "c": c}))
    found = re.findall(r"^\| ([abc]) \| (.*?) \|", after, re.MULTILINE)
    assert found == [("a", "1.0000"), ("b", "2.0000"), ("c", "Not run")]
    compared = Comparison("Row", {"both": {"x": a, "y": b}, "one": {"x": c, "y": a}})
    assert "| both | 1.0000 | 2.0000 |\n| one | Not run | 1.0000 |" in rewritten(compared)
    compared.rows["last"] = {"y": c}
    assert "| last |  | Not run |" in rewritten(compared)


def test_a_budget_ends_the_schedule_and_validates_when_the_time_is_up(monkeypatch):
    ticks = count(step=0.25)  # The clock is read once a step.
    monkeypatch.setattr(budget, "time", SimpleNamespace(process_time=lambda: next(ticks)))
    flags = replace(studies.TASKS[0], seconds=10).run("gru", {"kind": "gru"}).flags
    rates = []
    monkeypatch.setattr(Optimisation, "apply", lambda self, optimiser, share: rates.append(share))
    td("fit --config sales.yaml", *flags).ok()
    assert list(logged(FIRST, "val/loss")) == [42]  # 3 untimed steps and 40, counted from 0
    assert rates[-1] < 0.01 < rates[-10]


@pytest.mark.parametrize("name", ALL_TABLES)
def test_the_manual_has_a_row_for_each_experiment(name):
    table = re.search(rf"<!-- {name} -->(.*?)<!-- end -->", report.PAGE.read_text(), re.DOTALL)
    assert re.findall(r"^\| (.*?) \|", table[1], re.MULTILINE)[2:] == list(ALL_TABLES[name].rows)
