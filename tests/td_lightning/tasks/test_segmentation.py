"""Dice, losses and metrics of whole samples, and masks for scans of any size."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchmetrics.segmentation import DiceScore

import td_core as td
from data_modules import ArraySource, FolderSource, SampleDataModule
from td_lightning import CellRegressor, Classifier, Run, Segmenter
from tests.data_modules.sources.folders.test_source import scan
from tests.td_lightning.tasks.small import GRU, fitted, scores, table

RANDOM = np.random.default_rng(0)
IMAGES = [RANDOM.normal(size=(3 + i % 3, 4 + i % 4)) for i in range(24)]
MASKS = [np.digitize(x, [-0.3, 0.6]) for x in IMAGES]


def ragged(targets=MASKS, batch_size=5):
    source = ArraySource(IMAGES, axes=["y", "x"], sample_targets=targets)
    return SampleDataModule(source, split=[16, 2, 6], shuffle=False, batch_size=batch_size)


def alone(task):
    """The test samples' logits, ``(1, classes, *shape)``, and their masks."""
    for x, mask in zip(IMAGES[18:], MASKS[18:], strict=True):
        logits = task.model.eval()(torch.tensor(x).float()[None, ..., None]).detach()
        yield logits.movedim(-1, 1), torch.tensor(mask)[None]


def test_dice_is_a_mean_over_samples_and_foreground_classes():
    metric = DiceScore(3, include_background=False, input_format="index", average="macro")
    task = Segmenter(GRU, loss="dice_ce", metrics={"theirs": metric}, lr=0.05)
    fitted(task, ragged(), max_epochs=3, limit_val_batches=0)
    dice, losses, cells = [], [], []
    for logits, mask in alone(task):
        ours, true = logits.softmax(1)[0, 1:], torch.stack([mask[0] == k for k in (1, 2)])
        found = torch.stack([logits.argmax(1)[0] == k for k in (1, 2)])
        dice += (2 * (found & true).sum((1, 2)) / (found.int() + true).sum((1, 2))).tolist()
        soft = (2 * (ours * true).sum((1, 2)) + 1) / ((ours + true).sum((1, 2)) + 1)
        losses.append(F.cross_entropy(logits, mask) + 1 - soft.mean())
        cells.append(mask.numel())
    for size in (1, 4):
        got = scores(task, ragged(batch_size=size))
        assert got["test/dice"] == pytest.approx(np.mean(dice)) == got["test/theirs"]
        assert got["test/loss"] == pytest.approx(np.average(losses, weights=cells), rel=1e-5)
    assert len(table(task, ragged())) == sum(cells) and np.mean(dice) > 0.5


def worst_row(logits, mask):
    return F.cross_entropy(logits, mask, reduction="none").mean(2).max()


def test_a_loss_may_take_whole_samples():
    task = Segmenter(GRU, loss={"class_path": f"{__name__}.worst_row", "whole_samples": True})
    fitted(task, ragged(), max_steps=1, limit_val_batches=0)
    want = np.average(
        [worst_row(*pair) for pair in alone(task)], weights=[m.size for m in MASKS[18:]]
    )
    assert scores(task, ragged())["test/loss"] == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    "kind, targets, metric",
    [(Segmenter, MASKS, "torchmetrics.R2Score"), (Classifier, [0, 1] * 12, DiceScore(2))],
)
def test_a_metric_that_cannot_work_fails_before_the_first_step(kind, targets, metric):
    task = kind(GRU, metrics=[metric])
    with pytest.raises(ValueError, match=r"model\.metrics: \w+ fails on this data"):
        fitted(task, ragged(targets))
    assert task.global_step == 0


def test_a_regressor_scores_samples_of_any_size_alike_in_any_batch():
    task, targets = CellRegressor(GRU), [3 * x for x in IMAGES]
    fitted(task, ragged(targets), max_steps=1, limit_val_batches=0)
    assert scores(task, ragged(targets, 1)) == pytest.approx(
        scores(task, ragged(targets)), rel=1e-5
    )


def test_a_longer_test_sequence_is_classified_as_it_would_be_alone():
    x, labels = RANDOM.normal(size=(8, 9)), [0, 1] * 4
    longer = x.copy()
    x[:, 6:] = x[::2, 4:] = longer[1:, 5:] = np.nan
    train, test = (ArraySource(each, axes=["step"], sample_targets=labels) for each in (x, longer))
    task, data = (
        Classifier({"kind": "gru", "d_model": 4}),
        SampleDataModule(train, test_source=test),
    )
    fitted(task, data, max_steps=1, limit_val_batches=0)
    want = [
        task.model.eval()(torch.tensor(row[row == row])[None, :, None].float())
        .softmax(-1)[0, 1]
        .item()
        for row in longer
    ]
    assert table(task, data)["p_1"].tolist() == pytest.approx(want, abs=1e-6)


@pytest.mark.parametrize("features", [{}, {"crop": {"x": 4, "z": 4}}])
def test_from_a_folder_of_scans_to_masks_that_lie_on_new_ones(features):
    for i in range(6):
        volume = RANDOM.normal(size=(4 + i % 3, 5, 6)).astype(np.float32)
        scan(Path(f"scans/images/{i}.nii.gz"), 10**i * volume)
        scan(Path(f"scans/labels/{i}.nii.gz"), 4 * (volume > 0.5).astype(np.uint8))
    larger = RANDOM.normal(size=(9, 4, 7)).astype(np.float32)
    scan(Path("new/larger.nii.gz"), larger, codes="SLP")
    backbone = {"kind": "s4_nd", "d_model": 8, "d_state": 2, "n_layers": 1, "stages": 2}
    data = SampleDataModule(FolderSource("scans"), split=[4, 1, 1], batch_size=2)
    with Run(
        Segmenter(backbone, features=features, lr=0.05), data, trainer={"max_epochs": 6}
    ) as run:
        assert run.fit().test()["test/dice"] > 0.7
    assert (run.folder / "predictions.png").is_file()
    with Run(Segmenter(), SampleDataModule(FolderSource("new"))) as later:
        later.predict(run.best, "masks")
        for taken, message in (("masks", "already has"), ("new/masks", "lies in the data")):
            with pytest.raises(ValueError, match=message):
                later.predict(run.best, taken)
    mask, image = (nibabel.load(f"{folder}/larger.nii.gz") for folder in ("masks", "new"))
    assert (mask.affine == image.affine).all()
    logits = td.load(run.folder).eval()(torch.from_numpy(larger)[None, ..., None])
    assert (
        nibabel.as_closest_canonical(mask).get_fdata() == 4 * logits[0].argmax(-1).numpy()
    ).all()
