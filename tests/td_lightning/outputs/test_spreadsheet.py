import csv

import openpyxl
import pandas as pd
import pytest

from data_modules import TableSource
from td_lightning.outputs.spreadsheet import write_table

LABELS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "#N/A", "007", "-5", "-", 'a,"b"']
FRAME = pd.DataFrame({"=s": LABELS, "t": pd.Timestamp("2024-01-01 12:00Z"), "y": -1.5})


def test_a_workbook_holds_text_and_no_formula(tmp_path):
    write_table(FRAME, tmp_path / "a.xlsx")
    labels, _, numbers = openpyxl.load_workbook(tmp_path / "a.xlsx").active.columns
    assert [(cell.value, cell.data_type) for cell in labels] == [(s, "s") for s in ["=s", *LABELS]]
    assert numbers[1].value == -1.5


def test_csv_guards_what_a_spreadsheet_would_run_and_nothing_else(tmp_path):
    write_table(FRAME, tmp_path / "a.csv")
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    guarded = ["'" + label for label in ["=s", *LABELS[:4]]]
    assert [row[0] for row in rows] == guarded + LABELS[4:]
    assert rows[1][2] == "-1.5" and list(FRAME["=s"]) == LABELS


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.parquet", "new/a.xlsx"])
def test_what_we_write_reads_back(tmp_path, name):
    write_table(FRAME.astype({"=s": "category"}), tmp_path / name)
    source, expected = (TableSource(path, "=s", "t") for path in (tmp_path / name, FRAME))
    assert (source.lattice, source.info) == (expected.lattice, expected.info)
    assert sorted(source.lattice.labels["=s"]) == sorted(LABELS)


@pytest.mark.parametrize(
    "frame, name, phrase",
    [
        (FRAME, "a.xls", "End the name in"),
        (pd.DataFrame({"s": ["\x1b"]}), "a.xlsx", "control character"),
        (pd.DataFrame({"y": range(2**20)}), "a.xlsx", "a sheet holds"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, frame, name, phrase):
    with pytest.raises(ValueError, match=phrase):
        write_table(frame, tmp_path / name)
    assert not (tmp_path / name).exists()
