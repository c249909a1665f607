"""Workbooks with merged cells and with formulas."""

import re
import zipfile

import openpyxl
import pandas as pd
import pytest

from data_modules import TableSource
from tests.data_modules.sources.table.samples import (
    SALES,
    assert_is_sales,
    assert_refused,
    listed,
    sales,
)


def workbook(folder, rows, merged=(), results=None, calculated=True, **options):
    """A source over these rows. ``results`` are stored for the formulas, in their order."""
    book, path = openpyxl.Workbook(), folder / "a.xlsx"
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.calculation.fullCalcOnLoad = not calculated
    book.save(path)
    if results:
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name).decode() for name in archive.namelist()}
        stored = iter(results)

        def with_result(formula):
            result = next(stored)
            return ' t="str"' * isinstance(result, str) + f">{formula[1]}<v>{result}</v>"

        with zipfile.ZipFile(path, "w") as archive:
            for name, xml in files.items():
                archive.writestr(name, re.sub(r">(<f>.*?</f>)<v ?(/>|></v>)", with_result, xml))
    return TableSource(path, **{"axes": "s", "time": "t", "targets": "y"} | options)


FORMULAS = [["s", "t", "y"], ["a", 0, 4], ["a", 1, "=C2-4"], ["a", 2, "=C2+1"], ["a", 3, 1]]


@pytest.mark.parametrize("merged", [(), ["A2:A5"]])
@pytest.mark.parametrize("results", [None, [0, 0]], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_without_a_result_is_refused(tmp_path, results, merged):
    source = workbook(tmp_path, FORMULAS, merged, results, calculated=False)
    assert_refused(source, "row 3, column 'y'", "recalculate it and save it", "a,1,=C2-4")


@pytest.mark.parametrize(
    "results, calculated", [([0, 5], False), ([0, 0], True), (["", 5], True)], ids=str
)
def test_stored_results_are_read(tmp_path, results, calculated):
    source = workbook(tmp_path, FORMULAS, (), results, calculated)
    assert listed(source[:]) == [4, *(None if r == "" else r for r in results), 1]


def test_formulas_as_labels_times_and_headers_are_refused_too(tmp_path):
    assert_refused(workbook(tmp_path, [*FORMULAS[:2], ["=A2", "=B2+1", "=C2"]]), "row 3", "stored")
    wide = [["s", 2021, 2022, "=C1+1"], ["a", 1, 2, 3]]
    assert_refused(workbook(tmp_path, wide), "row 1", "=C1+1", "recalculate")


def test_formulas_that_are_not_read_do_no_harm(tmp_path):
    rows = [["=1"], ["s", "t", "y", "=2"], ["a", 0, 4, "=C3"], ["Total", None, "=SUM(C3)"]]
    assert listed(workbook(tmp_path, rows, exclude={"s": ["Total"]})[:]) == [4]


@pytest.mark.parametrize("index", [["store", "product", "date"], ["date", "store", "product"]])
def test_merged_labels_and_times_as_pandas_writes_them(tmp_path, index):
    sales().set_index(index).sort_index().to_excel(tmp_path / "a.xlsx")
    assert_is_sales(TableSource(tmp_path / "a.xlsx", **SALES))


def test_a_merged_covariate_repeats_and_a_merged_target_does_not(tmp_path):
    rows = [["s", "t", "y", "p"], ["a", 0, 10, 2], [None, 1], [None, 2, 3]]
    source = workbook(tmp_path, rows, ["A2:A4", "C2:C3", "D2:D3"], covariates="p")
    assert listed(source[:]) == [None, 2, None, 2, 3, None]
    assert "1 target(s) in merged cells, first in row 2" in source.info.notes[0]


def test_a_blank_below_a_merged_range_is_still_blank(tmp_path):
    rows = [["s", "t", "y"], ["a", 0, 1], [None, 1, 2], [None, 2, 3]]
    assert_refused(workbook(tmp_path, rows, ["A2:A3"]), "row 4", "the label is empty")


def test_a_header_of_two_rows(tmp_path):
    months = pd.date_range("2024", periods=2, freq="MS")
    rows = [["Report"], ["s", "Sales"], [None, *months], ["a", 1, 2]]
    source = workbook(tmp_path, rows, ["A1:C1", "A2:A3", "B2:C2"])
    assert (listed(source[:]), source.info.timeline.label(2)) == ([1, 2], "2024-03-01")
