"""Blank labels, excluded labels, and labels that a file stores as floats."""

import re

import numpy as np
import pandas as pd
import pytest

from data_modules import SeriesDataModule, TableSource
from tests.data_modules.sources.table.samples import advised, assert_refused, csv_source, listed

PLACES = "province,country,1/13/24,1/14/24\n,Alandia,1,2\nNorth,Borea,3,4\n ,Borea,5,6\n"
AXES = ["country", "province"]


def test_a_blank_label_is_named_by_the_option_that_its_refusal_gives(tmp_path):
    assert_refused(csv_source(tmp_path, PLACES, axes=AXES), "row 2", "`blank_label: none`")
    source = csv_source(tmp_path, PLACES, axes=AXES, blank_label="none")
    assert source.lattice.labels == {"country": ("Alandia", "Borea"), "province": ("none", "North")}
    assert (listed(source[:]), source.info.notes[1:]) == ([1, 5, 3, 2, 6, 4], ())


def test_a_blank_label_that_joins_another_is_reported(tmp_path):
    source = csv_source(tmp_path, "s,t,y\n,0,1\nother,1,2\n", blank_label="other")
    assert listed(source[:]) == [1, 2] and "joins the label 'other'" in source.info.notes[0]


@pytest.mark.parametrize(
    "options", [{"exclude": {"province": [""]}}, {"exclude": {"province": "x"}, "blank_label": "x"}]
)
def test_blank_labels_can_be_excluded(tmp_path, options):
    source = csv_source(tmp_path, PLACES, axes=AXES, **options)
    assert (listed(source[:]), source.info.notes[1:]) == ([3, 4], ())


def test_excluded_rows_are_dropped_before_anything_is_checked(tmp_path):
    text = "s,k,t,y\nTotal,,,lots\na,x,0,1\nSumme,x,9999,2\nSumme,x,9999,2\na,x,1,2\n"
    options = {"axes": ["s", "k"], "order": {"s": ["Summe", "a"]}}
    source = csv_source(tmp_path, text, exclude={"s": ["Total", "Summe"]}, **options)
    assert source.lattice.labels == {"s": ("a",), "k": ("x",)}
    assert (listed(source[:]), source.info.notes) == ([1, 2], ())
    source = csv_source(tmp_path, text + "a,x,2,?\n", exclude={"s": ["Total", "Summe"]}, **options)
    assert_refused(source, "row 7", "a,x,2,?")


def test_the_refusal_of_a_total_gives_the_line_that_drops_it(tmp_path):
    text = "s,t,y\na,0,1\nb,0,7\nSubtotal,0,1\nGrand Total,0,1\n"
    with pytest.raises(ValueError, match="sum of other rows") as caught:
        len(csv_source(tmp_path, text, exclude={"s": ["b"]}))
    assert listed(csv_source(tmp_path, text, **advised(caught.value, "exclude"))[:]) == [1]


def test_a_column_that_is_a_label_can_be_excluded(tmp_path):
    options = {"axes": [], "targets": [], "targets_axis": "k", "exclude": {"k": ["All"]}}
    source = csv_source(tmp_path, "t,a,b,All\n0,1,2,n/k\n", **options)
    assert source.lattice.labels == {"k": ("a", "b")} and "exclude" not in str(source.info.notes)
    assert_refused(csv_source(tmp_path, "t,All\n0,1\n", **options), "every label of 'k'")


def test_an_exclusion_that_matches_nothing_is_reported_and_one_of_everything_refused(tmp_path):
    text = "s,t,y\n00,0,1\n"
    assert re.match(
        "`exclude` lists '0'", csv_source(tmp_path, text, exclude={"s": [0]}).info.notes[0]
    )
    assert_refused(csv_source(tmp_path, text, exclude={"s": ["00"]}), "no rows", "`exclude`")


IDS = [7, 20000000001, 30000000000]


@pytest.mark.parametrize("kind", ["frame", "objects", "category", "parquet", "jsonl", "xlsx"])
def test_whole_numbers_in_a_float_column_are_the_labels_of_a_csv_file(tmp_path, kind):
    frame = pd.DataFrame({"s": [0.5, *IDS], "t": 202401131200.0, "y": range(4)})
    frame.to_parquet(tmp_path / "parquet.parquet")
    frame.to_json(tmp_path / "jsonl.jsonl", orient="records", lines=True)
    frame.to_excel(tmp_path / "xlsx.xlsx", index=False)
    frames = {"frame": frame, "objects": frame.astype(object), "category": frame.astype("category")}
    source = TableSource(frames.get(kind, tmp_path / f"{kind}.{kind}"), "s", "t", "y")
    assert source.lattice.labels == {"s": ("0.5", *map(str, IDS))}
    assert source.info.timeline.label(0) == "2024-01-13 12:00:00"


def test_text_that_looks_like_a_float_stays_as_typed():
    frame = pd.DataFrame({"s": pd.Series(["1.0", "2e10", 3.0], dtype=object), "t": 0, "y": 1})
    assert TableSource(frame, "s", "t").lattice.labels == {"s": ("1.0", "3", "2e10")}


def test_stored_labels_in_a_float_s_spelling_still_match_their_data():
    stored = ["7.0", "2.0000000001e+10", "3e+10"]

    def module(labels, **options):
        frame = pd.DataFrame({"s": labels, "w": labels, "t": 0, "y": [1, 2, 4]})
        source = TableSource(frame, "s", "t", "y", "w", **options)
        return SeriesDataModule(source, 1, 0)

    order = {"s": stored, "w": stored}
    signature = module(stored, order=order).signature()
    for new_order in (order, {"w": IDS[::-1]}):
        data = module(np.array(IDS, float), order=new_order)
        data.align_to(signature)
        assert data.lattice.labels == {"s": tuple(stored)}
        assert listed(data.rows[:]) == [1, 0, 2, 1, 4, 2]
