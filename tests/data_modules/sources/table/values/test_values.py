"""Labels, numbers, covariates and duplicates."""

import numpy as np
import pandas as pd
import pytest
import torch

from data_modules import TableSource
from tests.data_modules.sources.table.samples import assert_refused, csv_source, listed


def labelled(folder, labels, **options):
    rows = "".join(f"{label},0,{i}\n" for i, label in enumerate(labels))
    return csv_source(folder, "s,t,y\n" + rows, **options)


def column(folder, values, separator=",", **options):
    rows = [("s", "t", "y"), *(("a", str(t), f'"{value}"') for t, value in enumerate(values))]
    return csv_source(folder, "\n".join(map(separator.join, rows)), **options)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx"])
def test_labels_stay_as_typed(tmp_path, suffix):
    frame = pd.DataFrame({"s": ["None", "7", "NA", "007"], "t": 0, "y": [3, 1, 2, 0]})
    path = tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}".replace("xlsx", "excel"))(path, index=False)
    source = TableSource(path, "s", "t", "y")
    assert source.lattice.labels == {"s": ("007", "7", "NA", "None")}
    assert listed(source[:]) == [0, 1, 2, 3]


def test_natural_order_whatever_the_rows_order(tmp_path):
    ordered = ["-3", "0.25", "0.5", "1", "2", "10", "a", "a2", "A10", "a10b", "b"]
    for seed in range(3):
        shuffled = np.random.default_rng(seed).permutation(ordered).tolist()
        source = labelled(tmp_path, shuffled)
        assert list(source.lattice.labels["s"]) == ordered
        assert listed(source[:]) == [shuffled.index(label) for label in ordered]


def test_numeric_labels_are_the_same_text_in_a_frame():
    for labels in ([10, 2], [10.0, 2.0], pd.Series([10, 2.0], dtype=object)):
        frame = pd.DataFrame({"s": labels, "t": 0, "y": 1})
        assert TableSource(frame, "s", "t").lattice.labels == {"s": ("2", "10")}


def test_order_sets_an_axis_and_must_cover_it(tmp_path):
    source = labelled(tmp_path, ["L", "S"], order={"s": ["S", "M", "L"]})
    assert source.lattice.labels == {"s": ("S", "M", "L")}
    assert (source.lattice.coords.tolist(), listed(source[:])) == ([[0], [2]], [1, 0])
    assert_refused(labelled(tmp_path, ["S", "XL"], order={"s": ["S"]}), "row 3", "'XL'", "`order`")


def test_labels_that_look_alike_are_kept_and_reported(tmp_path):
    source = labelled(tmp_path, ["Tea", "TEA"])
    assert source.info.notes == ("On 's', 'TEA' and 'Tea' are kept as different labels.",)


@pytest.mark.parametrize(
    "row, phrases",
    [
        (" ,2024-01-03,5", ["column 's'", "empty"]),
        ("a,,5", ["column 't'", "empty"]),
        ("Total,,5", ["column 's'", "sum of other rows"]),
        ("Grand total,2024-01-02,5", ["column 's'", "`order`"]),
        ("a,Total,5", ["column 't'", "not a date"]),
        ("a,2024-01-03,5 kg", ["column 'y'", "not a number"]),
        ("a,2024-01-03,-", ["column 'y'", "not a number"]),
        ("a,2024-01-03,$5", ["column 'y'", "the number alone"]),
        ("a,2024-01-03,inf", ["column 'y'", "infinite"]),
        ("a,2024-01-03,1e39", ["column 'y'", "too large"]),
    ],
)
def test_a_bad_row_is_refused_and_quoted(tmp_path, row, phrases):
    source = csv_source(tmp_path, f"s,t,y\na,2024-01-01,1\na,2024-01-02,2\n{row}\n")
    assert_refused(source, "table.csv, row 4", row.strip(), *phrases)


def test_a_real_label_total_is_allowed_through_order(tmp_path):
    source = labelled(tmp_path, ["Total", "Shell"], order={"s": ["Shell", "Total"]})
    assert listed(source[:]) == [1, 0]


@pytest.mark.parametrize("missing_rows", ["unobserved", "zero"])
@pytest.mark.parametrize("separator", ",;")
def test_missing_values_are_unobserved_and_never_zero(tmp_path, separator, missing_rows):
    values = ["NA", "NaN", "", " ", "#N/A", "null", 0]
    source = column(tmp_path, values, separator, missing_rows=missing_rows)
    assert listed(source[:]) == [None] * 6 + [0]


@pytest.mark.parametrize(
    "values, expected",
    [
        (["1,234", "2.5"], [1234, 2.5]),
        (["1,234", "2,5"], [1.234, 2.5]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1,234,567", "1,234", "12,34,567"], [1234567, 1234, 1234567]),
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["1 234,5", "1\u202f234", "1'234"], [1234.5, 1234, 1234]),
        (["1.234", "987"], [1.234, 987]),
        (["−2", "+3", "1E3", ".5", "TRUE", "false"], [-2, 3, 1000, 0.5, 1, 0]),
    ],
)
def test_number_spellings(tmp_path, values, expected):
    assert listed(column(tmp_path, values)[:]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "value, separator, point, comma", [("1,234", ",", 1234, 1.234), ("1.234", ";", 1.234, 1234)]
)
def test_an_ambiguous_number_names_the_option(tmp_path, value, separator, point, comma):
    values = ["987", value]
    assert_refused(column(tmp_path, values, separator), "row 3", value, "two ways", "`decimal`")
    for mark, expected in {".": point, ",": comma}.items():
        source = column(tmp_path, values, separator, decimal=mark)
        assert listed(source[:]) == pytest.approx([987, expected])


def test_another_column_settles_the_mark_and_that_is_reported(tmp_path):
    source = csv_source(tmp_path, "s;t;y;p\na;0;1,234;2,5\n", covariates="p")
    assert listed(source[:]) == pytest.approx([1.234, 2.5])
    assert "decimal mark" in source.info.notes[0]


def test_two_marks_in_one_column_are_refused(tmp_path):
    assert_refused(column(tmp_path, ["1.5", "2.5", "3,5"]), "row 4", "'3,5'", "`decimal`")


def test_a_stored_number_is_not_reread_under_a_decimal_comma(tmp_path):
    frame = pd.DataFrame({"t": [0, 1], "y": [1.234, "2,5"]})
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for path in (frame, tmp_path / "a.xlsx", tmp_path / "a.jsonl"):
        assert listed(TableSource(path, time="t")[:]) == pytest.approx([1.234, 2.5])


def test_the_quick_number_path_equals_the_general_one(tmp_path):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=200) * 10.0 ** rng.integers(-12, 12, 200)
    values = ["NA", "", "+4", "5.", *(f"{x:{rng.choice(['g', 'E', '.2f', ''])}}" for x in numbers)]
    quick, general = (listed(column(tmp_path, values, separator)[:]) for separator in ",;")
    assert quick == general == [None, None, *np.float32(values[2:]).tolist()]


def test_covariates_are_numbers_or_text_and_rows_may_run_ahead(tmp_path):
    text = "s,t,y,w,p,h\na,0,1,rain,2.5,None\na,1,2,NA,3,Easter\na,2,,,4,None\n"
    source = csv_source(
        tmp_path, text, covariates="w", known_covariates=["p", "h"], missing_rows="zero"
    )
    assert (source.info.past, source.info.known) == (("w",), ("p", "h"))
    assert source.info.categories == {"w": ("rain",), "h": ("Easter", "None")}
    assert listed(source[:]) == [1, 0, 2.5, 1, 2, None, 3, 0]
    assert listed(source.ahead(2)) == [None, None, 4, 1] + [None] * 4
    assert "up to 2, give the covariates known ahead" in source.info.notes[-1]


def test_rows_past_the_last_target_are_counted_and_reported(tmp_path):
    assert column(tmp_path, [1, "", 2]).n_ahead == 0
    source = csv_source(tmp_path, "s,t,y\na,0,1\na,1,2\na,2,\nb,4,\n")
    assert (len(source), source.n_ahead) == (2, 3)
    assert source.info.notes[-1] == "The targets end at 1. The later rows, up to 4, have no target."


@pytest.mark.parametrize("values", [["1", "2", "oops"], ["$1.50", "$2", "$3"], ["5%", "6%", "7%"]])
def test_a_number_covariate_never_turns_into_categories_unasked(tmp_path, values):
    text = "s,t,y,p\n" + "".join(f"a,{t},1,{value}\n" for t, value in enumerate(values))
    assert_refused(csv_source(tmp_path, text, covariates="p"), "column 'p'", "`order`")
    source = csv_source(tmp_path, text, covariates="p", order={"p": values[::-1]})
    assert listed(source[:][..., 1]) == [2, 1, 0]


TWICE = """s,t,y,p,w
a,1/13/2024,1,2,x
a,1/14/2024,NA,1,x
a,2024-01-13,5,4,y
a,1/14/2024,NA,1,x
a,1/15/2024,7,1,x
a,1/15/2024,,3,
"""


def test_duplicates_are_refused_with_their_count_and_iso_dates(tmp_path):
    keys = "(s='a', 2024-01-13), (s='a', 2024-01-14), (s='a', 2024-01-15)"
    assert_refused(csv_source(tmp_path, TWICE), "row 4", "3 duplicate rows", keys, "`duplicates`")


@pytest.mark.parametrize(
    "how, expected",
    [
        ("sum", [6, 3, 1, None, 1, 0, 7, 2, 0]),
        ("mean", [3, 3, 1, None, 1, 0, 7, 2, 0]),
        ("last", [5, 4, 1]),
    ],
)
def test_duplicates_merge(tmp_path, how, expected):
    source = csv_source(tmp_path, TWICE, covariates=["p", "w"], duplicates=how)
    assert listed(source[:]) == expected
    assert f"3 duplicate rows were merged ({how})." in source.info.notes


@pytest.mark.parametrize("seed", range(5))
def test_random_tables_equal_a_dense_array_filled_row_by_row(seed):
    rng = np.random.default_rng(seed)
    shape = (9, *rng.integers(1, 13, seed % 4))
    at = rng.integers(0, shape, (60, len(shape)))
    at[:9, 0] = range(9)
    axes = [f"a{i}" for i in range(len(shape) - 1)]
    frame = pd.DataFrame(at, columns=["t", *axes]).assign(y=rng.integers(1, 99, 60))
    dense = np.zeros(shape, np.float32)
    for *index, y in frame.to_numpy():
        dense[tuple(index)] += y
    dense = dense[np.ix_(*(np.unique(labels) for labels in at.T))]
    for missing_rows, fill in (("zero", 0), ("unobserved", np.nan)):
        source = TableSource(frame, axes, "t", duplicates="sum", missing_rows=missing_rows)
        assert source.lattice.valid.tolist() == dense.any(0).tolist()
        expected = torch.tensor(np.where(dense > 0, dense, fill))[..., None]
        for rows in (slice(None), slice(2, 5), slice(-2, 99), slice(5, 2)):
            assert listed(source[rows]) == listed(source.lattice.gather(expected)[rows])


def test_a_lattice_past_the_limit_is_refused_before_it_is_allocated():
    frame = pd.DataFrame({"s": range(70_000), "t": range(70_000), "y": 1.0})
    assert_refused(TableSource(frame, "s", "t"), "70,000 steps", "limit is 4,000,000,000")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("data_modules.sources.table.options.MAX_FIELDS", 20)
    frame = pd.DataFrame({"t": range(11), "y": "not a number"})
    getattr(frame, f"to_{suffix}")(tmp_path / f"a.{suffix}", index=False)
    assert_refused(TableSource(tmp_path / f"a.{suffix}", time="t"), "limit of 20 fields")


@pytest.mark.parametrize("n_steps", [30, 110_000], ids=["whole", "sampled"])
def test_changes_too_small_for_float32_are_reported_by_series(n_steps):
    rises = np.random.default_rng(0).integers(5, 15, n_steps).cumsum()
    meters = {"big": 3_000_000_000 + rises, "small": rises + 0.1}
    frame = pd.DataFrame(meters).reset_index(names="t").melt("t", var_name="s", value_name="y")
    note = TableSource(frame, "s", "t").info.notes[-1]
    assert "1 series" in note and "'y' of (s='big')" in note and "steps of 256" in note


def test_changes_that_float32_holds_are_not_reported():
    columns = {"exact": 2**24 - np.arange(20), "large": 1e12 * np.exp(np.arange(20) / 99)}
    frame = pd.DataFrame(columns | {"still": [0.3, 0.1 + 0.2] * 10, "t": range(20)})
    assert TableSource(frame, time="t", targets=[*columns, "still"]).info.notes == ()
