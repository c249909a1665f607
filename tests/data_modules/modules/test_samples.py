import numpy as np
import pytest
import torch
from torch.testing import assert_close

from data_modules import SampleDataModule
from data_modules.reading import reader as reading
from td_core import Lattice
from tests.data_modules.support import assert_same, joined, source_of, steps

SPARSE = Lattice((2, 2), ("y", "x"), valid=[[1, 0], [1, 1]], labels={"x": ["left", "right"]})


def labelled(values, targets, lattice=None, **attributes):
    source = source_of(values, lattice)
    vars(source).update(targets=targets, **attributes)
    return source


def everything(data):
    """All three splits, in the order of the rows."""
    whole = joined([*data.train_dataloader(), *data.val_dataloader(), *data.test_dataloader()])
    return {key: value[whole["index"].argsort()] for key, value in whole.items()}


def test_splits_are_disjoint_mixed_and_alike_for_any_seed(monkeypatch):
    def split(seed, **options):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
        return SampleDataModule(source_of(steps(100)), torch.arange(100) // 50, **options)

    whole = everything(split(0))
    assert whole["index"].tolist() == whole["values"][:, 0, 0].tolist() == list(range(100))
    assert whole["targets"].equal(torch.arange(100) // 50) and not split(0).lattice.time
    test = joined(split(1).test_dataloader())
    assert test["targets"].unique().tolist() == [0, 1]
    assert_same(test, joined(split(2).predict_dataloader()))
    in_order = split(0, shuffle=False, split=(60, 10, 5))
    assert joined(in_order.test_dataloader())["index"].tolist() == [70, 71, 72, 73, 74]


def test_appending_samples_moves_no_training_sample_to_the_test_split():
    old, new = (SampleDataModule(source_of(steps(n)), [0, 1] * (n // 2)) for n in (200, 210))
    trained, tested = joined(old.train_dataloader()), joined(new.test_dataloader())
    assert not torch.isin(tested["index"], trained["index"]).any()


@pytest.mark.parametrize(
    ("targets", "options", "classes", "numbers"),
    [
        (["c10", "c2", None, "c2"], {}, ("c2", "c10"), [1, 0, -1, 0]),
        (["b", "a", np.nan, ""], {}, ("a", "b"), [1, 0, -1, -1]),
        ([10, 2, -1, 2], {}, ("2", "10"), [1, 0, -1, 0]),
        ([1.0, 0.0, np.nan, 0.0], {}, ("0", "1"), [1, 0, -1, 0]),
        ([1, -1, 1, -2], {"unlabelled": None}, ("-2", "-1", "1"), [2, 1, 2, 0]),
        (
            [2, 0, 9, 0],
            {"classes": ["x", "y", "z"], "unlabelled": 9},
            ("x", "y", "z"),
            [2, 0, -1, 0],
        ),
        (["a", "b", "a", "b"], {"classes": ["b", "a"]}, ("b", "a"), [1, 0, 1, 0]),
    ],
)
def test_labels_become_class_numbers(targets, options, classes, numbers):
    data = SampleDataModule(source_of(steps(4)), targets, split=(1, 0, 0), **options)
    assert data.classes == classes
    assert data.batch("train", range(4))["targets"].tolist() == numbers


def test_targets_given_to_the_module_do_not_take_the_sources_names():
    source = labelled(steps(4), [0, 1, 0, 1], classes=("cat", "dog"), target_names=("pet",))
    assert SampleDataModule(source).classes == ("cat", "dog")
    assert SampleDataModule(source, [1, 1, 0, 0]).classes == ("0", "1")
    assert SampleDataModule(source, torch.rand(4, 2)).target_names == ("target",)


def test_taking_a_target_for_no_class_is_reported():
    data = SampleDataModule(source_of(steps(30)), torch.arange(30) % 4 - 1)
    assert "-1 counts as no class" in data.info.notes[0]


@pytest.mark.parametrize("held", [0, reading.HELD_VALUES])
def test_per_cell_targets_are_packed_like_the_values(tmp_path, monkeypatch, held):
    monkeypatch.setattr(reading, "HELD_VALUES", held)
    source, masks = source_of(torch.randn(20, 2, 2, 1), SPARSE), torch.randint(-1, 2, (20, 2, 2))
    stored = masks.where(masks < 1, 255)
    stored[:, 0, 1] = 77
    np.save(tmp_path / "masks.npy", stored.numpy())
    data = SampleDataModule(source, str(tmp_path / "masks.npy"))
    assert data.classes == ("0", "255")
    assert_same(everything(data)["targets"], masks[:, SPARSE.valid])

    numbers = torch.randn(20, 2, 2, 2).masked_fill(masks[..., None] < 0, torch.nan)
    for targets in numbers, source_of(numbers, SPARSE):
        data = SampleDataModule(source, targets)
        assert data.classes is None and data.target_names == ("target0", "target1")
        assert_same(everything(data)["targets"], numbers[:, SPARSE.valid])


def test_scales_are_fitted_on_the_training_samples():
    data = SampleDataModule(source_of(torch.randn(30, 3, 2)), 5 + torch.randn(30, 3))
    train = joined(data.train_dataloader())
    for scaling, key in (data.scaling, "values"), (data.target_scaling, "targets"):
        assert_close(scaling.mean[0], train[key].mean((0, 1)))
        assert_close(scaling.std[2], train[key].std((0, 1), correction=0))


def test_a_test_source_shares_the_classes_and_the_cells():
    flipped = Lattice((2, 2), ("y", "x"), valid=[[0, 1], [1, 1]], labels={"x": ["right", "left"]})
    values = torch.randn(3, 2, 2, 1)
    data = SampleDataModule(
        labelled(torch.randn(20, 3, 1), ["b", "c"] * 10, SPARSE),
        test_source=labelled(values.flip(2), ["c", "a", "c"], flipped),
    )
    assert [data.size(split) for split in ("train", "val", "test")] == [18, 2, 3]
    test = joined(data.test_dataloader())
    assert data.classes == ("a", "b", "c") and test["targets"].tolist() == [2, 0, 2]
    assert_same(test["values"], SPARSE.gather(values))


def test_new_samples_take_the_checkpoints_class_numbers():
    trained = SampleDataModule(source_of(steps(30)), ["a", "b", "c"] * 10).signature()
    data = SampleDataModule(source_of(steps(2)), ["c", "b"], split=(0, 0, 1))
    data.align_to(trained)
    assert joined(data.test_dataloader())["targets"].tolist() == [2, 1]
    for targets, message in (["c", "d"], r"class\(es\) 'd'"), (torch.rand(2, 2), "on classes"):
        with pytest.raises(ValueError, match=message):
            SampleDataModule(source_of(steps(2)), targets).align_to(trained)


def test_regressed_targets_follow_the_checkpoints_cells_and_order():
    values, numbers = torch.randn(20, 2, 2, 1), torch.randn(20, 2, 2, 2)
    trained = SampleDataModule(labelled(values, numbers, SPARSE, target_names=("u", "v")))
    flipped = SPARSE.sliced(x=[1, 0])
    source = labelled(values.flip(2), numbers.flip(2, 3), flipped, target_names=("v", "u"))
    data = SampleDataModule(source)
    data.align_to(trained.signature())
    assert_same(everything(data), everything(trained))
    assert_same(vars(data.target_scaling), vars(trained.target_scaling))


def test_samples_without_targets_are_all_predicted_for():
    data = SampleDataModule(source_of(steps(7)), batch_size=3)
    data.align_to(SampleDataModule(source_of(steps(20)), [0, 1] * 10).signature())
    batch = joined(data.predict_dataloader())
    assert batch["index"].tolist() == list(range(7)) and "targets" not in batch
    assert data.classes == ("0", "1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": None}, "no targets"),
        ({"targets": [0, 1]}, "2 targets for 20 samples"),
        ({"targets": torch.rand(20)}, "whole number or a word"),
        ({"targets": torch.zeros(20, 5)}, r"shape \(5,\).*lattice's shape \(2,\)"),
        ({"targets": torch.zeros(20, 2, 3).long()}, "one class per cell"),
        ({"targets": [-1, 1] * 10}, "set data.unlabelled: null"),
        ({"targets": [None] * 20}, "No train sample has a target"),
        ({"classes": ["only"]}, "target 1 is none of the 1 classes"),
        ({"classes": ["a", "a"]}, "different names"),
        ({"split": (0.9, 0.01, 0.09)}, "leaves val none"),
        ({"split": (20, 5, 5)}, "asks for 30 samples"),
        ({"split": (0.8, 0.1, 0.1), "test_source": source_of(steps(3))}, "two fractions"),
        ({"test_source": source_of(steps(3, cells=4))}, "In test_source.*size 4"),
    ],
)
def test_mistakes_are_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        SampleDataModule(source_of(steps(20)), **{"targets": [0, 1] * 10} | options).setup()


def test_a_label_of_minus_one_that_may_be_a_sign_is_refused_until_it_is_explained():
    source, labels = source_of(steps(60)), np.arange(60) % 3 - 1
    with pytest.raises(ValueError, match="If -1 is a class"):
        SampleDataModule(source, labels).setup()
    assert SampleDataModule(source, labels, unlabelled=None).classes == ("-1", "0", "1")
    assert SampleDataModule(source, labels, classes=[0, 1]).classes == ("0", "1")
