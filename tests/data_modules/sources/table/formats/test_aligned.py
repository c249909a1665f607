"""Text whose columns are set apart by spaces."""

import pandas as pd
import pytest

from tests.data_modules.sources.table.samples import (
    SALES,
    assert_is_sales,
    assert_refused,
    csv_source,
    listed,
    sales,
)

RIGHT = sales().to_string(index=False) + "\n"
LEFT = "".join(
    "{:11} {:9} {:12} {}\n".format(*row) for row in [sales().columns, *sales().to_numpy()]
)
TEXTS = {
    "right": RIGHT,
    "left": LEFT,
    "with an index": sales().to_string(),
    "a title with the names": "Sales, 2024\nunits by store product date\n\n" + LEFT,
    "a rule and blank lines": LEFT.replace("\n", "\n------ ------\n\n", 1),
    "a commented header": "#" + RIGHT[1:],
    "a header on each page": LEFT.replace("2.5\n", "2.5\n\n" + LEFT.splitlines(True)[0]),
    "decimal commas": LEFT.replace(".", ","),
    "windows line ends": RIGHT.replace("\n", "\r\n"),
}
STATION = """Hilltown
Location 1000E 2000N, Lat 50.100 Lon -2.000, 12m amsl
An estimate has a *, and a gap has ---.
   yyyy  mm   tmax    rain     sun
              degC      mm   hours
   2021  11   -1.5    ---     10.0
  2021   12    2.5*  100.5    11.0#
   2022   1           60.0    12.0  Provisional
   2022   2    4.5    70.0    13.0  Moved to 2 Mill Lane
   2022   3    5.5
Site closed in 2022
"""
MONTHLY = {"axes": [], "time": ["yyyy", "mm"], "missing_marks": "---", "number_flags": ["*", "#"]}


@pytest.mark.parametrize("name", TEXTS)
def test_aligned_text_equals_the_csv(tmp_path, name):
    source = csv_source(tmp_path, TEXTS[name], **SALES)
    assert_is_sales(source)
    assert source.describe()["layout"].startswith("separated by spaces")


def test_units_blanks_flags_remarks_and_a_footer(tmp_path):
    source = csv_source(tmp_path, STATION, targets=[], **MONTHLY)
    assert source.info.targets == ("tmax", "rain", "sun")
    assert listed(source[:]) == [
        *(-1.5, None, 10),
        *(2.5, 100.5, 11),
        *(None, 60, 12),
        *(4.5, 70, 13),
        *(5.5, None, None),
    ]
    assert "row 11 on ('Site closed in 2022')" in source.info.notes[0]


def test_a_remark_does_not_stand_in_for_a_blank(tmp_path):
    text = "t    y    z\n0    1    2\n1         4  Provisional\n2    5    6\n"
    assert listed(csv_source(tmp_path, text, axes=[])[:]) == [1, None, 5]


@pytest.mark.parametrize(
    "text",
    [
        "t x y z\n100000 5 6 7\n100001 55 66 77\n",
        "t  x  y  z\n100000   5   6   7\n100001  55  66  77\n",
        "t      x      y      z\n1      5     6     7\n2      55    66    77\n",
        "t    x    y    z\n   1    5    6    7\n   2   55   66   77\n",
    ],
)
def test_values_that_do_not_line_up_go_by_their_order(tmp_path, text):
    assert listed(csv_source(tmp_path, text, axes=[], targets=["y", "z"])[:]) == [6, 7, 66, 77]


def test_names_and_times_with_spaces(tmp_path):
    times = pd.date_range("2024-01-01 22:00", periods=3, freq="h")
    text = pd.DataFrame({"t": times, "y": [1, 2, 3], "Max temp": [4, 5, 6]}).to_string(index=False)
    for targets in ([], ["y", "max temp"]):
        source = csv_source(tmp_path, text, axes=[], targets=targets)
        assert (listed(source[:]), source.info.timeline.step) == ([1, 4, 2, 5, 3, 6], "hour")


def test_names_that_differ_in_case_alone_over_commented_units(tmp_path):
    text = "#YY  MM DD hh mm WSPD\n#yr  mo dy hr mn  m/s\n"
    text += "2024 01 02 03 10  5.0\n2024 01 02 03 00 14.0\n"
    source = csv_source(tmp_path, text, axes=[], time=["YY", "MM", "DD", "hh", "mm"], targets=[])
    assert (listed(source[:]), source.info.timeline.step) == ([14, 5], "10 minutes")


def test_a_column_per_date(tmp_path):
    text = "s      Jan 2024  Feb 2024\na             1         2\nb c                     4\n"
    assert listed(csv_source(tmp_path, text)[:]) == [1, None, 2, 4]


@pytest.mark.parametrize(
    "text, phrases",
    [
        ("t x y\n100 1 2\n101 3\n102 5 6\n", ["row 3", "2 value(s) between spaces", "'101 3'"]),
        ("t      y      z\n0      1      2\n1   3         4\n2      5\n", ["do not line up"]),
        ("A title, 2024\n1  2  3\n2  3  4\n", ["3 columns", "spaces", "above row 2"]),
        ("A title, 2024\nt  x  yy\n1  2  3\n2  3  4\n", ["no column 'y'", "from: t, x, yy."]),
        ("t  y\n1  2\n2  ?\n3  4\n4  5\n", ["row 3, column 'y'", "'2  ?'"]),
    ],
)
def test_what_is_unclear_is_refused_by_name(tmp_path, text, phrases):
    assert_refused(csv_source(tmp_path, text, axes=[]), *phrases)


def test_a_csv_with_spaces_in_its_fields_keeps_its_own_message(tmp_path):
    source = csv_source(tmp_path, "when,value\n2024 01,5\n2024 02,6\n", axes=[])
    assert_refused(source, "Choose from: when, value.")
