"""Every way of saving a table gives the same lattice, or a message that names the cause."""

import gzip

import pandas as pd
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser

from data_modules import TableSource
from tests.data_modules.sources.table.samples import (
    SALES,
    assert_is_sales,
    assert_refused,
    csv_source,
    listed,
    sales,
)

CLEAN = sales().to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
TEXTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 5),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n   \n", 3) + "\n\n",
    "separator-only rows": ",,,\n" + CLEAN.replace("\n", "\n,,,\n , ,\n", 3),
    "title rows": 'Sales by "store"; 2024\nstore,all\n\n' + CLEAN,
    "title with an open quote": '"Sales\n' + CLEAN,
    "header case and spaces": " STORE , Product,DATE,Units \n" + BODY,
    "spaces around values": CLEAN.replace(",", " , "),
    "all quoted": sales().to_csv(index=False, quoting=1),
    "spaces before quotes": sales().to_csv(index=False, quoting=1).replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "a remark in an unnamed column": CLEAN.replace("\n", ",\n").replace("5,\n", "5,check\n", 1),
    "a wide separator-only row": CLEAN + ",,,,,,,,,,,,,,\n",
    "shuffled": sales().sample(frac=1, random_state=0).to_csv(index=False),
    "extra columns": sales().assign(note='a "b",\nc').iloc[:, ::-1].to_csv(),
    "decimal commas": sales().to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": sales().to_csv(index=False, decimal=","),
    "decomposed accents": CLEAN.replace("é", "e\u0301", 3),
    "no-break spaces": CLEAN.replace("North Side", "North\u00a0Side", 3),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it(tmp_path, name):
    source = csv_source(tmp_path, TEXTS[name], **SALES)
    assert_is_sales(source)
    assert "fields" not in str(source.info.notes)


def typed():
    return sales().assign(date=lambda frame: pd.to_datetime(frame["date"]))


WRITERS = {
    "a.tsv": lambda path: sales().to_csv(path, index=False, sep="\t"),
    "a.csv.gz": lambda path: sales().to_csv(path, index=False),
    "[a] it's.CSV": lambda path: sales().to_csv(path, index=False),
    "a.parquet": lambda path: typed().astype({"store": "category"}).to_parquet(path),
    "days.parquet": lambda path: typed().assign(date=typed()["date"].dt.date).to_parquet(path),
    "periods.parquet": lambda path: (
        typed().assign(date=typed()["date"].dt.to_period("D")).to_parquet(path)
    ),
    "a.jsonl": lambda path: sales().to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda path: sales().to_json(path, orient="records", lines=True),
    "a.json": lambda path: sales().to_json(path, orient="records"),
    "a.xlsx": lambda path: typed().to_excel(path, index=False, startrow=2, startcol=1),
    "pivot.csv": lambda path: pivot().to_csv(path),
    "pivot.xlsx": lambda path: pivot().reset_index().to_excel(path, index=False),
}


def pivot():
    return typed().pivot(index=["store", "product"], columns="date", values="units")


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_is_sales(TableSource(str(tmp_path / name), **SALES))


def test_frames():
    assert_is_sales(TableSource(sales(), **SALES))
    assert_is_sales(TableSource(sales().astype(object), **SALES))
    assert_is_sales(TableSource(typed().set_index(["date", "store"]), **SALES))
    assert_is_sales(TableSource(typed().set_index("date").rename_axis(None), **SALES))
    assert_is_sales(TableSource(pivot(), **SALES))


def test_a_dataset_is_read_as_selected_with_its_class_names():
    from datasets import Dataset

    dataset = Dataset.from_pandas(sales(20)).class_encode_column("product")
    assert_is_sales(TableSource(dataset.select(range(41, -1, -1)), **SALES))


def test_globs_folders_and_lists(tmp_path):
    sales()[:20].to_csv(tmp_path / "1.csv", index=False)
    sales()[20:30].iloc[:, ::-1].to_csv(tmp_path / "2.csv", index=False, sep=";", decimal=",")
    typed()[30:].to_parquet(tmp_path / "3.parquet")
    (tmp_path / "4.csv").write_text(HEADER)
    (tmp_path / "~$5.xlsx").write_text("Excel's lock")
    assert_is_sales(TableSource(str(tmp_path / "*"), **SALES))
    assert_is_sales(TableSource([tmp_path / "*.csv", tmp_path / "[13].*"], **SALES))
    (tmp_path / "LICENSE").write_text("no table")
    assert_is_sales(TableSource(tmp_path, **SALES))
    (tmp_path / "2.csv").write_text(f"{HEADER}\n\n007,tea,2024-01-12,many\n")
    assert_refused(TableSource(tmp_path, **SALES), "2.csv, row 3, column 'units'", "'many'")


@pytest.mark.parametrize("keys", [["store"], ["product", "store"], ["date"]], ids=str)
def test_partitioned_parquet(tmp_path, keys):
    folder = tmp_path / "run=3" / "sales.parquet"
    sales().sample(frac=1, random_state=0).to_parquet(folder, partition_cols=keys)
    (folder / "_temporary").mkdir()
    sales().to_parquet(folder / "_temporary" / "unfinished.parquet")
    for path in (folder, folder / "*", folder / "*=*" / "**" / "*.parquet"):
        assert_is_sales(TableSource(path, SALES["axes"], "date"))


def test_partitions_keep_their_text_and_a_null_one_is_a_blank_label(tmp_path):
    frame = pd.DataFrame({"s": ["a/b=c", None], "year": 2024, "month": 3, "y": [1, 2]})
    frame.to_parquet(tmp_path / "a", partition_cols=["s", "year", "month"])
    source = TableSource(tmp_path / "a", "s", ["year", "month"], blank_label="none")
    assert (source.lattice.labels, listed(source[:])) == ({"s": ("a/b=c", "none")}, [1, 2])
    assert source.info.timeline.label(0) == "2024-03-01"


def test_a_wide_table_equals_the_long_one(tmp_path):
    wide = sales().pivot(index=["store", "date"], columns="product", values="units")
    wide.to_csv(tmp_path / "wide.csv")
    source = TableSource(tmp_path / "wide.csv", ["store"], "date", targets_axis="product")
    assert_is_sales(source)
    assert (source.info.targets, source.info.targets_axis) == (("value",), "product")


def test_wide_targets_keep_their_order_and_share_the_covariates(tmp_path):
    text = "t,a,b,p\n0,1,2,7\n1,3,,8\n"
    source = csv_source(tmp_path, text, axes=[], targets=["b", "a"], covariates="p")
    assert listed(source[:]) == [2, 1, 7, None, 3, 8]
    source = csv_source(
        tmp_path, text, axes=[], targets=["b", "a"], covariates="p", targets_axis="k"
    )
    assert source.lattice.labels == {"k": ("b", "a")}
    assert listed(source[:]) == [2, 7, 1, 7, None, 8, 3, 8]


def test_an_empty_cell_of_a_pivot_table_is_a_missing_row(tmp_path):
    text = "s,2024-01,2024-02,2024-03,Total\na,1,,3,4\nb,,5,6,11\n"
    source = csv_source(tmp_path, text, missing_rows="zero")
    assert listed(source[:]) == [1, 0, 0, 5, 3, 6]
    assert source.describe()["columns not used"] == "Total"
    assert_refused(csv_source(tmp_path, text + "\nc,1,x,2,3\n"), "row 5", "'x'", "c,1,x,2,3")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_an_option_that_the_error_names(tmp_path, encoding):
    assert_refused(csv_source(tmp_path, CLEAN.encode(encoding), **SALES), "table.csv", "`encoding`")
    assert_is_sales(csv_source(tmp_path, CLEAN.encode(encoding), encoding=encoding, **SALES))


def test_the_sheet_with_the_columns_is_found_and_two_are_refused(tmp_path):
    def write(**sheets):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
            for name, frame in sheets.items():
                frame.to_excel(book, sheet_name=name, index=False)
        return tmp_path / "book.xlsx"

    assert_is_sales(TableSource(write(About=pd.DataFrame({"a": [1]}), Data=sales()), **SALES))
    path = write(Old=sales(3), New=sales())
    assert_refused(TableSource(path, **SALES), "'Old', 'New'", "`sheet`")
    assert_refused(TableSource(path, sheet="Neu", **SALES), "Did you mean 'New'")
    assert_is_sales(TableSource(path, sheet="New", **SALES))


@pytest.mark.parametrize(
    "text, phrases",
    [
        ("", ["is empty"]),
        ("s,t,y\n", ["no rows"]),
        ("title\ns;t;yy\na;1;2\n", ["no column 'y'", "Did you mean 'yy'"]),
        ("s,t,y,y\na,1,2,3\n", ["2 columns 'y'"]),
        ("s,t,y\na,1,2\n\na,2,1,234\n", ["row 4", "more than the header's 3", "a,2,1,234"]),
        ("T\ns,t,y\na,1,2\na,2,1,2,3,4,5,6,7\n", ["row 4", "too many fields", "a,2,1,2"]),
        ('s,t,y\na,1,2\n"a,2,3\na,3,4\n', ["row 3", "not closed", "a,2,3"]),
        ('s,t,y\na,1,"2\n"a",2,3\n', ["row 2", "not closed"]),
        pytest.param('s,t,y\na,1,"2\n' + "a,2,3\n" * 30_000, ["row 2", "not closed"], id="long"),
        pytest.param(f"s,t,y,n\na,1,2,{'x' * 200_000}\na,2,?,", ["row 3", "'?'"], id="long field"),
        ('T\n\ns,t,y,n\na,1,2,"x\ny"\n\n,,\n \na,2,oops,\n', ["row 9", "'a,2,oops,'"]),
        ("s,t,y\na,1,NA\n", ["'y'", "no value"]),
    ],
)
def test_a_broken_file_is_refused_by_name(tmp_path, text, phrases):
    assert_refused(csv_source(tmp_path, text), "table.csv", *phrases)


def test_json_keys_that_change_their_case_are_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"t": 1, "y": 1}\n{"t": 2, "Y": 2}\n')
    assert_refused(TableSource(tmp_path / "a.jsonl", [], "t", "y"), "'Y'", "in one way")


def test_a_number_that_its_comma_may_have_split_is_refused(tmp_path):
    source = csv_source(tmp_path, "s,t,y,note\na,1,2,\na,2,1,234,\na,3,,x\n")
    assert_refused(source, "row 3", "1,234 may be one number")


@pytest.mark.parametrize("row, value", [("a,2", None), ("a,2,1,,", 1)])
def test_a_row_that_may_have_shifted_is_reported(tmp_path, row, value):
    source = csv_source(tmp_path, f"s,t,y,note\na,1,2,\n{row}\na,3,,x\na,4,5,\n")
    assert listed(source[:]) == [2, value, None, 5]
    assert "1 row(s) with fewer or more fields than the others, first row 3" in source.info.notes[0]


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.jsonl", "a.csv.gz", "cut.csv.gz"])
def test_a_damaged_file_is_refused_by_name(tmp_path, name):
    content = gzip.compress(CLEAN.encode())[:-30] if "cut" in name else CLEAN.encode()
    (tmp_path / name).write_bytes(content)
    assert_refused(TableSource(tmp_path / name, **SALES), name, "damaged")


def test_nothing_is_read_until_needed(tmp_path):
    source = TableSource(tmp_path / "absent*.csv", **SALES)
    with pytest.raises(FileNotFoundError, match="absent"):
        len(source)


@pytest.mark.parametrize(
    "options, phrase",
    [
        ({"time": []}, "needs `time`"),
        ({"duplicates": "summ"}, "Did you mean 'sum'"),
        ({"missing_rows": "zeros"}, "Did you mean 'zero'"),
        ({"covariates": ["units"]}, "one role"),
        ({"targets_axis": "time"}, "No axis can be called"),
        ({"order": {"stor": ["a"]}}, "Did you mean 'store'"),
        ({"order": {"store": [7, 7]}}, "twice"),
        ({"exclude": {"stor": ["a"]}}, "Did you mean 'store'"),
        ({"weeks": "cdcs"}, "Did you mean 'cdc'"),
        ({"partial_steps": "kept"}, "Did you mean 'keep'"),
        ({"blank_label": " "}, "must be some text"),
        ({"number_flags": ["p", 1]}, "no digit"),
        ({"step": "fortnight"}, "Unknown step"),
        ({"decimal": "comma"}, "decimal must be"),
        ({"encoding": "ansi-ish"}, "Unknown encoding"),
        ({"date_format": "dd/mm/yyyy"}, "strftime"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, phrase):
    with pytest.raises(ValueError, match=phrase):
        TableSource("never read.csv", **SALES | options)


def test_names_are_never_sql(tmp_path):
    names = ['s"); DROP TABLE t; --', "t'?", "$y.[0]"]
    frame = pd.DataFrame([["'; --", 1, 2.5]], columns=names)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for file in ("a.csv", "a.jsonl"):
        source = TableSource(tmp_path / file, *names)
        assert (source.lattice.labels, listed(source[:])) == ({names[0]: ("'; --",)}, [2.5])


def test_from_yaml(tmp_path):
    (tmp_path / "a.csv").write_text("s;t;2024;p\n007;01/02/2024;1,234*;x\n7;01/02/2024;2;y\n8;;;\n")
    config = f"""
    path: [{tmp_path / "a.csv"}]
    axes: [s]
    time: t
    targets: [2024]
    known_covariates: [p]
    order: {{s: [7, "007"]}}
    step: 2 days
    date_format: "%d/%m/%Y"
    decimal: ","
    exclude: {{s: [8, "008"]}}
    blank_label: none
    missing_marks: [":", "-", ., -999, -99.9]
    number_flags: [p, "*"]
    """
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(TableSource, "source")
    parsed = parser.parse_object({"source": yaml.safe_load(config)})
    source = parser.instantiate(parser.parse_string(parser.dump(parsed))).source
    assert source.lattice.labels == {"s": ("7", "007")}
    assert (source.info.timeline.label(1), source.info.features) == ("2024-02-03", ("2024", "p"))
    assert torch.equal(source[:], torch.tensor([[[2, 1], [1.234, 0]]]))


def test_the_flights_table():
    axes = ["origin", "carrier", "dest"]
    source = TableSource("example://flights", axes, "date", ["flights"], missing_rows="zero")
    assert (source.lattice.shape, source.lattice.n_valid) == ((3, 16, 105), 439)
    assert (len(source), source[:].sum(), source[:].count_nonzero()) == (365, 336_776, 103_075)
    assert_refused(TableSource("example://flight", axes, "date"), "Did you mean 'flights'")
