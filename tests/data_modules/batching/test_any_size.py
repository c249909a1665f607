"""Samples of unequal size, from each source, and how they are batched."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from data_modules import ArraySource, HubSource, SampleDataModule, TsSource
from data_modules.batching.any_size import grouped
from data_modules.batching.loaders import Shards
from data_modules.batching.spec import DataSpec
from tests.data_modules.support import assert_same

NAN = float("nan")
SEQUENCES = [[[1, 2], [3, NAN], [5, 6]], [[7, 8]], [[9, 10], [11, 12]]]
LABELS, TIMES = list("aba"), [[0, 1, 5], [2], [1, 3]]
HEADER = "# note\r\n@problemName x\n@TimeStamps {}\n@classLabel true a b\n@data\n\n"
PLAIN = "1,3,5:2,?,6:a\n7:8:b\n9,11:10,12:a\n"
STAMPED = "(0,1),(1,3),(5,5):(0,2),(5,6):a\n(2,7):(2,8):b\n(1,9),(3,11):(1,10),(3,12):a\n"


def from_list(timed, _):
    return ArraySource(
        list(map(np.array, SEQUENCES)), sample_targets=LABELS, sample_times=TIMES if timed else None
    )


def from_hub(timed, _):
    columns = {"x": SEQUENCES, "label": LABELS} | ({"at": TIMES} if timed else {})
    return HubSource(datasets.Dataset.from_dict(columns), times="at" if timed else None)


def from_ts(timed, folder):
    (folder / "x.ts").write_text(HEADER.format(timed) + (STAMPED if timed else PLAIN))
    return TsSource(folder / "x.ts")


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("source", [from_list, from_hub, from_ts])
def test_a_batch_is_padded_to_its_largest_sample(source, timed, tmp_path):
    data = SampleDataModule(source(timed, tmp_path), split=[3, 0, 0])
    batch = data.items("train", [1, 2])
    want = torch.tensor([[[7, 8, NAN], [NAN] * 3], [[9, 10, NAN], [11, 12, 2]]])
    assert_same(batch["values"], want[..., : 2 + timed])
    assert batch["sizes"].tolist() == [[1], [2]] and batch["targets"].tolist() == [1, 0]
    assert data.lattice.names == ("step",) and data.usual_gap == (2 if timed else None)
    assert data.items("train", [0])["values"][0, 1, 1].isnan()


def test_stamps_may_be_dates(tmp_path):
    line = "(2020-01-01 00:00:00,1),(2020-01-01 00:01:30,2):a"
    (tmp_path / "x.ts").write_text(HEADER.format(True) + line)
    assert TsSource(tmp_path / "x.ts")[0:1][0, 1].tolist() == [2, 90]


@pytest.mark.parametrize(
    "line, message",
    [("1,x:a", "line 7, is no sample"), ("1:c", "class 'c'"), ("1:a\n1:2:a", "features")],
)
def test_a_faulty_ts_file_is_refused(tmp_path, line, message):
    (tmp_path / "x.ts").write_text(HEADER.format(False) + line)
    with pytest.raises(ValueError, match=message):
        len(TsSource(tmp_path / "x.ts"))


def test_images_and_masks_may_keep_their_own_sizes():
    sizes = [(3, 2), (1, 4)]
    columns = {
        "image": [Image.new("RGB", size, (9, 9, 9)) for size in sizes],
        "mask": [Image.new("L", size, level) for level, size in enumerate(sizes)],
    }
    data = SampleDataModule(
        HubSource(datasets.Dataset.from_dict(columns), target="mask", image_size="own"),
        split=[2, 0, 0],
    )
    data.read_targets_as("classes")
    batch = data.items("train", [0, 1])
    assert batch["sizes"].tolist() == [[2, 3], [4, 1]]
    assert [(batch["targets"] == k).sum() for k in (0, 1)] == [6, 4]
    assert (batch["targets"] < 0).equal(batch["values"][..., 0].isnan())


def test_padding_is_told_from_holes_and_from_targets_with_no_input():
    x, labels = np.ones((4, 6, 1)), [0, 1, 0, 1]
    x[0, 3:] = x[:, 5] = np.nan

    def any_size(x, targets):
        return SampleDataModule(ArraySource(x, axes=["step"]), targets).info.any_size

    assert any_size(x, labels) and any_size(x, x)
    assert not any_size(x, np.ones_like(x))
    x[:, 1] = np.nan
    assert not any_size(x, labels)


def test_batches_group_like_sizes_and_give_ranks_equal_work():
    volumes, order = torch.randint(1, 1000, (203,)), torch.randperm(203)
    shards = [Shards(203, 4, rank, 2) for rank in (0, 1)]
    arranged = grouped(volumes, order, shards[0], (0, 1))
    assert arranged.sort().values.equal(torch.arange(203))
    work = torch.tensor(
        [[4 * volumes[s.part(arranged, i)].max() for i in range(25)] for s in shards]
    )
    assert work.sum() < 1.2 * volumes.sum() and (work[0] - work[1]).abs().sum() < 0.02 * work.sum()
    assert not arranged.equal(grouped(volumes, order, shards[0], (0, 2)))


@pytest.mark.parametrize("foreground, least, most", [(0, 0, 0.15), (0.5, 0.35, 0.7), (1, 1, 1)])
def test_crops_favour_the_foreground(foreground, least, most):
    x = np.arange(900.0).reshape(1, 30, 30).repeat(60, 0)
    data = SampleDataModule(
        ArraySource(x, axes=["y", "x"]),
        (x == 61).astype(int),
        split=[60, 0, 0],
        foreground=foreground,
        batch_size=60,
    )
    data.serve(DataSpec(tiling={"crop": {"y": 4, "x": 5}, "overlap": 0.25, "patch": {}}))
    (batch,), (again,) = data.train_dataloader(), data.train_dataloader()
    assert batch["targets"].equal((batch["values"][..., 0] == 61).long())
    assert least <= batch["targets"].any(1).float().mean() <= most
    assert batch["values"].shape == (60, 20, 1) and batch["values"].equal(again["values"])
