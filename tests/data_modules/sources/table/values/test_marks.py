"""Agencies' marks for a missing value, and their flags after a number."""

import pandas as pd
import pytest

from data_modules import TableSource
from tests.data_modules.sources.table.samples import advised, assert_refused, csv_source, listed

AGENCY = "s\t2001 \t2002 \t2003 \nAA\t: \t20 e\t: c\nBB\t1.5bp\t0 \t61 p\n"


@pytest.mark.parametrize("missing_rows", ["unobserved", "zero"])
def test_following_the_refusals_reads_an_agency_s_table(tmp_path, missing_rows):
    options = {"missing_rows": missing_rows}
    for option in ("missing_marks", "number_flags"):
        with pytest.raises(ValueError, match="is not a number") as caught:
            len(csv_source(tmp_path, AGENCY, **options))
        options |= advised(caught.value, option)
    assert listed(csv_source(tmp_path, AGENCY, **options)[:]) == [None, 1.5, 20, 0, None, 61]


def test_flags_combine_and_only_those_listed_are_ignored(tmp_path):
    options = {"missing_marks": ":", "number_flags": list("bcep")}
    assert listed(csv_source(tmp_path, AGENCY, **options)[:]) == [None, 1.5, 20, 0, None, 61]
    assert_refused(csv_source(tmp_path, AGENCY + "CC\t1e3\t5k\t1\n", **options), "row 4", "'5k'")


@pytest.mark.parametrize("mark", [":", "..", ".", "-", "x", "#DIV/0!", "1e39"])
def test_a_mark_is_missing_in_targets_and_covariates_but_not_in_labels(tmp_path, mark):
    text = "s,t,y,p,w\n?,0,?,2,?\n?,1,-1,?,zone 1 b\n".replace("?", mark)
    source = csv_source(
        tmp_path, text, covariates=["p", "w"], missing_marks=[mark], number_flags="b"
    )
    assert (source.lattice.labels, source.info.categories) == ({"s": (mark,)}, {"w": ("zone 1 b",)})
    assert listed(source[:]) == [None, 2, None, -1, None, 0]


def test_a_numeric_mark_matches_every_spelling_and_type(tmp_path):
    frame = pd.DataFrame({"t": range(4), "y": [-999, -99.9, 99, 1.5]})
    frame.to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",", float_format="%.2f")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    for path in (frame, frame.astype("float32"), *tmp_path.glob("a.*")):
        source = TableSource(path, time="t", missing_marks=[-999, "-99.9"])
        assert listed(source[:]) == [None, None, 99, 1.5]


@pytest.mark.parametrize("mark", [-999, -99.9, -9999, -32768, 9999, 999.9, 1e20])
def test_a_mark_far_from_all_other_numbers_is_missing_unless_it_is_called_real(tmp_path, mark):
    text = f"s,t,y\na,0,{mark}\na,1,-3\na,2,5\n"
    source = csv_source(tmp_path, text)
    assert listed(source[:]) == [None, -3, 5]
    kept = csv_source(tmp_path, text, **advised(source.info.notes[0], "not_missing"))
    assert listed(kept[:]) == pytest.approx([mark, -3, 5])


@pytest.mark.parametrize("values", [[-999, -800, 5], [999, 120, 5], [999, 999, 999]])
def test_such_a_number_among_others_like_it_is_real(values):
    source = TableSource(pd.DataFrame({"t": range(3), "y": values}), time="t")
    assert listed(source[:]) == values and source.info.notes == ()
