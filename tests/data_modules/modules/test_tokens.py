import bz2
import codecs
import gzip
import pickle

import datasets
import numpy as np
import pytest
import torch

from data_modules import HubTokenSource, TextSource, TokenDataModule
from td_core.data import TensorSource

TEXT = "Café, s'il vous plaît.\nÇa va?\n"


@pytest.fixture(autouse=True)
def own_cache_and_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def ids_of(source):
    return source[0 : len(source)].flatten().long().tolist()


def counting(n, **options):
    return TokenDataModule(TensorSource(torch.arange(n)[:, None]), **options)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", TEXT.encode(), "utf-8"),
        ("a[1].txt", codecs.BOM_UTF8 + TEXT.encode(), "utf-8"),
        ("a.txt", TEXT.encode("utf-16"), "utf-16"),
        ("a.txt", TEXT.encode("cp1252"), "cp1252"),
        ("a.txt.gz", gzip.compress(codecs.BOM_UTF8 + TEXT.encode(), mtime=0), "utf-8"),
        ("a.bz2", bz2.compress(TEXT.encode("utf-16")), "utf-16"),
    ],
    ids=range(6),
)
def test_a_text_gives_its_utf8_bytes_however_it_was_saved(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    source = TextSource(tmp_path / name, encoding)
    assert bytes(ids_of(source)) == TEXT.encode() and not source.info.notes


def test_files_are_joined_in_order_and_stay_on_disk(tmp_path):
    for name, text in {"b.txt": "B" * 9000, "a.txt": "aa", "empty.txt": "", ".hidden": "x"}.items():
        (tmp_path / name).write_text(text)
    for path in (tmp_path, f"{tmp_path}/*.txt", [f"{tmp_path}/a.txt", f"{tmp_path}/b.txt"]):
        source = TextSource(path)
        assert bytes(ids_of(source)) == b"aa" + b"B" * 9000
        assert len(pickle.dumps(source)) < 4000


def test_a_file_that_is_odd_or_no_text_is_named(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode())
    notes = " ".join(TextSource(path).info.notes)
    assert "a.txt ends its lines with \\r\\n" in notes
    cases = {"b.txt": (b"PK\0\0", "zero bytes"), "c.txt": (b"", "no text")}
    cases |= {f"{name}.txt": (TEXT.encode(name), "Set `encoding`") for name in ("utf-16", "cp1252")}
    cases["d.gz"] = (gzip.compress(TEXT.encode())[:-9], "Could not read")
    for name, (content, message) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            len(TextSource(tmp_path / name))
    with pytest.raises(FileNotFoundError, match="no text file"):
        len(TextSource(tmp_path / "e.txt"))


def test_a_columns_rows_are_joined_whatever_their_lengths_and_order():
    rows = [[1, 2, 3], [], None, [4], [5, 6, 7, 8], [9, 70_000]]
    data = datasets.Dataset.from_dict({"input_ids": rows})
    for order in ([0, 1, 2, 3, 4, 5], [5, 2, 0, 4]):
        source, want = HubTokenSource(data.select(order)), [t for i in order for t in rows[i] or ()]
        for start in range(len(want)):
            for stop in (start, start + 1, start + 5):
                assert source[start:stop].flatten().tolist() == want[start:stop]
    assert ids_of(HubTokenSource(datasets.Dataset.from_dict({"id": [3, 1]}), "id")) == [3, 1]


@pytest.mark.parametrize("saved", ["to_parquet", "save_to_disk"])
def test_a_saved_column_is_mapped_and_not_held(tmp_path, saved):
    ids, path = np.arange(40_000).reshape(40, -1), tmp_path / "train.parquet"
    getattr(datasets.Dataset.from_dict({"input_ids": ids}), saved)(str(path))
    source = HubTokenSource(str(path))
    assert ids_of(source) == ids.flatten().tolist()
    assert len(pickled := pickle.dumps(source)) < 10_000
    assert pickle.loads(pickled)[999:1001].flatten().tolist() == [999, 1000]


def test_a_tokenisers_padding_is_left_out_and_its_ignored_labels_are_no_targets():
    rows = {
        "input_ids": [[5, 6, 7, 0], [0, 0, 8, 9], [0, 0, 0, 0], [1, 2, 3, 4]],
        "attention_mask": [[1, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]],
        "labels": [[-100, -100, 7, -100], [-100, -100, 8, 9], [-100] * 4, [-100, 2, 3, 4]],
    }

    def windows(rows, column="input_ids"):
        source = HubTokenSource(datasets.Dataset.from_dict(rows), column)
        batch = TokenDataModule(source, 3, [9, 0, 0]).batch("train", range(3))
        return [batch[key].flatten().tolist()[:8] for key in ("values", "targets")]

    assert windows(rows) == [[5, 6, 7, 8, 9, 1, 2, 3], [-1, 7, 8, 9, -1, 2, 3, 4]]
    assert windows(rows, "labels")[1] == [-1, 7, 8, 9, -1, 2, 3, 4]
    for other_labels in ([0, 1, 0, 1], [[-100, 1, 1, 1]] * 4):  # of a text, and tags of its words
        assert windows(rows | {"labels": other_labels})[1] == [6, 7, 8, 9, 1, 2, 3, 4]


def test_grids_of_tokens_lie_on_a_lattice():
    clips = np.arange(2 * 5 * 6).reshape(2, 5, 2, 3)
    source = HubTokenSource(datasets.Dataset.from_dict({"input_ids": clips}), axes=["y", "x"])
    data = TokenDataModule(source, 4, [10, 0, 0], prompt=clips[0, :2].tolist())
    assert data.lattice.axes == ("time", "y", "x") and data.n_tokens == 60
    assert data.batch("train", [1])["targets"].flatten().tolist() == list(range(30, 54))
    assert data.batch("predict", [0])["values"].flatten().tolist() == list(range(12))


@pytest.mark.parametrize(
    ("rows", "message"),
    [(["some text"], "holds string"), ([[]], "no tokens"), ([[[1, 2]], [[3]]], "differ in shape")],
)
def test_a_column_of_something_else_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        ids_of(HubTokenSource(datasets.Dataset.from_dict({"input_ids": rows})))


@pytest.mark.parametrize("input_len", [1, 4, 7, 100])
def test_each_token_is_the_target_of_the_one_before_once_and_in_its_own_split(input_len):
    data = counting(30, input_len=input_len, split=[17, 6, 7])
    for split, want in {"train": range(1, 17), "val": range(17, 23), "test": range(23, 30)}.items():
        batch = data.batch(split, range(data.size(split)))
        seen = batch["targets"] >= 0
        assert batch["targets"][seen].tolist() == list(want)
        assert torch.equal(batch["values"][seen] + 1, batch["targets"][seen])
        assert batch["values"].max() < want.stop


def test_prompts_are_text_or_ids_and_by_default_come_from_the_test_split(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    data = TokenDataModule(TextSource(tmp_path / "a.txt"), prompt=["é", "a"])
    assert data.batch("predict", [0, 1])["values"][..., 0].tolist() == [[195, 169], [-1, 97]]
    assert counting(9, prompt=[1, 2]).size("predict") == 1
    assert counting(9, prompt=[[1], [2, 3]]).size("predict") == 2
    default = counting(30, input_len=4, split=[17, 6, 7]).batch("predict", [0, 1])
    assert default["values"][..., 0].tolist() == [[22, 23], [26, 27]]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([0, 1.5, 2], {}, "Step 1 of the data has the token 1.5"),
        ([0, -2, 2], {}, "the token -2"),
        ([0, 1, 5], {"n_tokens": 5}, "Step 2 .* from 0 to 4"),
        ([0, 1, 2**24], {}, "A vocabulary may have"),
        ([[0, 1]] * 3, {}, "has one feature"),
        ([0, 1, 2], {"prompt": "abc"}, "must be a list of ids"),
        ([0, 1, 2], {"prompt": []}, "at least one step"),
        ([0, 1, 2], {"prompt": [3]}, "data.prompt has the token 3"),
        ([0, 1], {}, "asks for 3 steps"),
    ],
)
def test_refusals(values, options, message):
    source = TensorSource(torch.tensor(values).view(len(values), -1))
    data = TokenDataModule(source, split=[3, 0, 0], **options)
    with pytest.raises(ValueError, match=message):
        data.setup("fit")
        data.setup("predict")
        data.batch("train", [0])
