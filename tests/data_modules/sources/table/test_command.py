"""What a user of `td` sees of a table."""

from pathlib import Path

import openpyxl
import pytest

from tests.td_lightning.cli.support import td, write_project


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    return tmp_path / "sales.csv"


def test_a_gap_is_reported_before_training_and_a_formula_label_stays_text(table):
    lines = table.read_text().replace("north", "=1+1").splitlines(keepends=True)
    table.write_text("".join(line for line in lines if "2024-01-03" not in line))
    fit = td("fit --config sales.yaml --trainer.max_epochs 1").ok()
    assert fit.out.index("unobserved in every cell: 2024-01-03") < fit.out.index("Training")

    (best,) = Path().glob("*/version_0/checkpoints/best.ckpt")
    td("predict --config sales.yaml --output forecast.xlsx --ckpt_path", best).ok()
    label = openpyxl.load_workbook("forecast.xlsx").active["A2"]
    assert (label.value, label.data_type) == ("=1+1", "s")


@pytest.mark.parametrize("command", ["fit", "inspect"])
def test_a_bad_row_is_one_message(table, command):
    header, rows = table.read_text().split("\n", 1)
    table.write_text(f"{header}\nnorth,tea,2023-12-31,[/bold]\n{rows}")
    outcome = td(f"{command} --config sales.yaml")
    assert outcome.status != 0 and "Traceback" not in outcome.err
    assert "sales.csv, row 2, column 'units': '[/bold]' is not a number" in outcome.err
