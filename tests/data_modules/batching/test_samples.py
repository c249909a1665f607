"""Random splits by class, and the splits of checkpoints that had none."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from data_modules import SampleDataModule
from data_modules.batching.samples import stratified
from data_modules.batching.splits import SPLITS
from tests.data_modules.support import source_of, steps

STORED = Path(__file__).parents[1] / "stored"
LABELS = ["fault"] * 3 + ["ok"] * 97


def rows(data):
    return {split: data.batch(split, range(data.size(split)))["index"].tolist() for split in SPLITS}


@pytest.mark.parametrize("seed", range(20))
def test_parts_have_their_sizes_and_their_share_of_each_class(seed):
    random = np.random.default_rng(seed)
    counts = random.integers(40, 200, random.integers(2, 6))
    labels = random.permutation(np.arange(-1, len(counts) - 1).repeat(counts))
    sizes = random.multinomial(len(labels), [0.5, 0.15, 0.25, 0.1])
    parts = stratified(random.random(len(labels)), labels, sizes)
    got = np.stack([np.bincount(parts[labels == c - 1], minlength=4) for c in range(len(counts))])
    assert got.sum(0).tolist() == sizes.tolist()
    assert np.abs(got - np.outer(counts, sizes) / len(labels)).max() < 2


@pytest.mark.parametrize("sizes", [(80, 10, 10, 0), (10, 10, 80, 0), (10, 5, 5, 80)])
def test_a_rare_class_goes_to_training_then_test_then_validation(sizes):
    labels = np.arange(4).repeat([1, 2, 3, 94])
    parts = stratified(np.random.default_rng(0).random(100), labels, sizes)
    assert [sorted(parts[labels == c].tolist()) for c in range(3)] == [[0], [0, 2], [0, 1, 2]]


def test_a_new_run_has_a_rare_class_in_every_split_whatever_its_number():
    with warnings.catch_warnings(action="error"):
        got = rows(SampleDataModule(source_of(steps(100)), LABELS))
    assert [sum(row < 3 for row in got[split]) for split in SPLITS] == [1, 1, 1]
    assert got == rows(SampleDataModule(source_of(steps(100)), LABELS, classes=["ok", "fault"]))


def test_each_stored_signature_keeps_its_own_split():
    new = SampleDataModule(source_of(steps(100)), LABELS)
    first, second = (json.loads((STORED / f"samples-{n}.json").read_text()) for n in (1, 2))
    assert new.signature() == second
    data = SampleDataModule(source_of(steps(100)), LABELS)
    data.setup()
    with pytest.warns(UserWarning, match="No val or test sample .* 'fault'"):
        data.align_to(first)
    order = np.random.default_rng(0).random(100).argsort()
    assert list(rows(data).values()) == [sorted(part) for part in np.split(order, [80, 90])]
    assert data.signature() == first and rows(data) != rows(new)
    data.align_to(second)
    assert rows(data) == rows(new)
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        data.align_to(second | {"version": 4})


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (LABELS[1:], {}, "No val sample has the class.es. 'fault', so the scores"),
        (LABELS[::-1], {"shuffle": False}, "No train or val sample .* 'fault', so training cannot"),
        (LABELS, {"classes": ["ok", "fault", "worn"]}, "No train or val or test .* 'worn'"),
        (torch.arange(200).view(100, 2).clamp(max=1), {"shuffle": False}, "val or test .* '0'"),
    ],
)
def test_a_class_that_a_split_lacks_is_named(targets, options, message):
    data = SampleDataModule(source_of(steps(len(targets))), targets, **options)
    with pytest.warns(UserWarning, match=message) as caught:
        data.setup()
    assert data.info.notes == (str(caught[0].message),)
