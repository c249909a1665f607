"""Which images of a folder are read, in which split, and with which class."""

import numpy as np
import pytest
from PIL import Image

from data_modules import HubSource, SampleDataModule

pytestmark = pytest.mark.usefixtures("offline_datasets")


@pytest.fixture
def folder(tmp_path):
    """Makes images whose one pixel is their position among the given names."""

    def make(names):
        root = tmp_path / "test [1]"
        for i, name in enumerate(names.split()):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (1, 1), i).save(root / f"{name}.png")
        return root

    return make


def read(source):
    """Each image's class, by its position."""
    pixels = source[:].flatten().long().tolist()
    labels = [np.nan] * len(pixels) if source.targets is None else source.targets[:].tolist()
    names = [source.classes[int(label)] if label == label else "-" for label in labels]
    return dict(zip(pixels, names, strict=True))


@pytest.mark.parametrize(
    ("names", "classes", "note"),
    [
        ("cat/1 cat/test_2 dog/val-3 dog/train", "cat cat dog dog", None),
        ("bus/1 train/2 test_tube/3", "bus train test_tube", None),
        ("train_station/1 test_tube/2", "train_station test_tube", None),
        ("dev/1 test/2", "dev test", None),
        ("1 test_2 train_3", "- - -", None),
        ("pets/cat/1 pets/dog/2", "cat dog", None),
        ("bright/1 dim/2 dim/old/3", "bright dim dim", "outermost"),
        ("bus/1 train/2 train/old/3", "bus train train", "outermost"),
        ("cat/images/1 dog/images/2", "cat dog", "outermost"),
        ("cat/train/1 cat/test/2 dog/train/3", "cat cat dog", "outermost"),
        ("animal/cat/1 animal/dog/2 plant/oak/3", "cat dog oak", "innermost"),
        ("train/cat/1 test/dog/2 extra/cat/3", "cat dog cat", "innermost"),
        ("cat/1 dog/2 cover", "cat dog -", "no class's folder: 'cover.png'"),
    ],
)
def test_no_image_is_lost_and_each_has_its_folders_class(folder, names, classes, note):
    source = HubSource(folder(names))
    assert read(source) == dict(enumerate(classes.split()))
    assert [note in said for said in source.info.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("Training", "Testing"), ("x/seg_train/seg_train", "x/seg_test/seg_test")],
)
def test_folders_that_are_all_named_for_splits_are_splits(folder, train, test):
    root = folder(f"{train}/cat/test_0 {train}/dog/1 {train}/dog/old/2 {test}/dog/train_3")
    assert read(HubSource(root)) == {0: "cat", 1: "dog", 2: "dog"}
    assert read(HubSource(root, "test")) == {3: "dog"}
    assert list(read(HubSource(root, "test+train[:2]"))) == [3, 0, 1]
    assert "train (3 images)" in HubSource(root).info.notes[0]
    with pytest.raises(ValueError, match=r"split 'val'.*'train'.*every top-level folder"):
        len(HubSource(root, "val"))


@pytest.mark.parametrize("test", ["test", "test/unknown"])
def test_an_unlabelled_test_folder_is_predicted_for(folder, test):
    root = folder(f"train/cat/0 train/dog/1 {test}/2 {test}/3 cover")
    data = SampleDataModule(HubSource(root), test_split="test", split=(1, 0))
    data.setup("fit")
    assert data.classes == ("cat", "dog") and "'cover.png'" in data.info.notes[1]
    assert data.batch("predict", [0, 1])["values"].flatten().tolist() == [2, 3]
    with pytest.raises(ValueError, match="test samples have no targets"):
        data.setup("test")


def test_a_training_folder_is_not_taken_for_a_class(folder):
    with pytest.raises(ValueError, match=r"'train' holds classes.*'new', 'train'"):
        len(HubSource(folder("train/cat/0 train/dog/1 new/2")))


def test_clutter_is_not_read(folder):
    root = folder("cat/0 dog/1 cat/.hidden __MACOSX/cat/3 .trash/4")
    (root / "cat" / "loop").symlink_to(root)
    for name in "notes.txt", "sizes.csv", "README.md", "pets.zip":
        (root / name).write_text("")
    source = HubSource(root)
    assert read(source) == {0: "cat", 1: "dog"} and "'pets.zip'" in source.info.notes[0]


def test_a_metadata_file_keeps_all_its_rows(folder):
    root = folder("a_test b_train c")
    (root / "metadata.csv").write_text("file_name,label\nc.png,7\na_test.png,8\nb_train.png,9\n")
    source = HubSource(root)
    assert source[:].flatten().tolist() == [2, 0, 1] and source.targets[:].tolist() == [7, 8, 9]


def test_metadata_may_lie_in_a_split_or_above_all(folder):
    root = folder("train/0 train/1 test/2")
    (root / "train" / "metadata.csv").write_text("file_name,kind\n0.png,7\n1.png,8\n")
    source = HubSource(root, target="kind")
    assert source.targets[:].tolist() == [7, 8] and source.with_split("test").targets is None
    (root / "train" / "metadata.csv").unlink()
    (root / "metadata.csv").write_text("file_name,kind\ntest/2.png,5\ntrain/1.png,6\n")
    source = HubSource(root, target="kind")
    assert source.targets[:].tolist() == [6] and source.with_split("test").targets[:] == 5


def test_a_card_that_lists_the_files_is_followed(folder):
    root = folder("a/cat/0 a/dog/1 b/cat/2")
    card = "configs:\n- config_name: default\n  data_files:\n  - {split: train, path: a/**}"
    root = root.rename(root.with_name("carded"))
    (root / "README.md").write_text(f"---\n{card}\n---\n")
    assert read(HubSource(root)) == {0: "cat", 1: "dog"}
