"""A plain torch Dataset as a source, and sources that augment."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, Dataset, TensorDataset

from data_modules import DatasetSource, HubSource, SampleDataModule, SeriesDataModule
from td_core.data import TensorSource

X = torch.randn(20, 3, 5, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(20) % 2


class Items(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return self.item(row)


class Noisy(TensorSource):
    """Each feature is drawn by another generator."""

    def __getitem__(self, rows):
        noise = torch.tensor([torch.rand(()), np.random.rand(), random.random()])
        return super().__getitem__(rows) + noise.float()


def noisy(**options):
    source = Noisy(torch.zeros(20, 2, 3))
    return SampleDataModule(source, LABELS.numpy(), batch_size=8, **options)


def values(loader):
    return torch.cat([batch["values"] for batch in loader])


def test_a_source_that_augments_draws_anew_in_each_epoch_and_alike_after_a_resume():
    loader = noisy().train_dataloader()
    first, state, second = values(loader), loader.state_dict(), values(loader)
    assert not torch.isin(first, second).any()
    resumed = noisy(num_workers=1).train_dataloader()
    resumed.load_state_dict(state)
    assert values(resumed).equal(second)


def test_evaluations_see_the_same_draws_and_leave_the_generators_alone():
    data = noisy()
    data.setup()
    before = torch.get_rng_state()
    assert values(data.val_dataloader()).equal(values(data.val_dataloader()))
    assert data.batch("val", [0])["values"].equal(data.batch("val", [0])["values"])
    assert torch.get_rng_state().equal(before)


def test_a_series_is_not_held_either_unless_its_source_says_that_it_never_changes():
    source = Noisy(torch.zeros(60, 2, 3))
    loader = SeriesDataModule(source, 4, 2).train_dataloader()
    assert not torch.isin(values(loader), values(loader)).all()
    source.deterministic = True
    assert type(SeriesDataModule(source, 4, 2).rows) is TensorSource


@pytest.mark.parametrize(
    "source",
    [
        TensorDataset(X, LABELS),
        TensorDataset(X.movedim(1, -1), LABELS),
        Items(lambda row: (X[row].numpy(), str(row % 2))),
    ],
)
def test_a_dataset_is_served_with_its_channels_last(source):
    data = SampleDataModule(source, test_source=source)
    batch = data.batch("test", range(20))
    assert data.lattice.names == ("height", "width") and data.classes == ("0", "1")
    assert batch["values"].equal(X.movedim(1, -1).flatten(1, 2)) and batch["targets"].equal(LABELS)


def test_images_named_classes_and_inputs_alone():
    images = Items(lambda row: (Image.new("L", (3, 2), row), row % 2))
    images.classes = ["dog", "cat"]
    data = SampleDataModule(images)
    assert data.lattice.shape == (2, 3) and data.classes == ("dog", "cat")
    volumes = SampleDataModule(DatasetSource(TensorDataset(X), axes=["z", "y", "x"]))
    assert volumes.batch("predict", [3])["values"].equal(X[3].view(1, -1, 1))


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_an_input_and_its_target_come_from_one_draw(kind):
    def item(row):
        x = X[row].roll(random.randrange(6), -1)
        return x, (x[0] > 0).long() if kind == "classes" else 2 * x

    loader = SampleDataModule(Items(item), batch_size=8).train_dataloader()
    for batch in (*loader, *loader):
        x = batch["values"]
        assert batch["targets"].equal((x[..., 0] > 0).long() if kind == "classes" else 2 * x)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ChainDataset([]), "map-style"),
        (TensorDataset(X[:, 0], LABELS), "where their channels"),
        (TensorDataset(X, LABELS, LABELS), "tuple of 3"),
        (Items(lambda row: {"x": X[row]}), "dict of 1"),
        (Items(lambda row: (X[row, :, : 5 - (row > 9)], row % 2)), "to one shape"),
        (Items(lambda row: (X[row], random.randrange(1000))), "not its class"),
        (Items(lambda row: (X[row], torch.randint(10**6, (5, 6)))), "classes were counted"),
    ],
)
def test_what_cannot_be_served_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        values(SampleDataModule(source).train_dataloader())


def test_a_transform_that_a_hub_source_would_skip_is_refused():
    import datasets

    rows = datasets.Dataset.from_dict({"x": [1.0], "label": [0]}).with_transform(dict)
    with pytest.raises(ValueError, match="has a transform"):
        len(HubSource(rows))
