"""The tasks on independent samples."""

import numpy as np
import pytest
import torch

from td_lightning import CellRegressor, Classifier, Segmenter
from tests.td_lightning.tasks.small import GRID, GRU, SHOPS, fitted, samples, scores, table, trainer


def trained(task, data, epochs=8):
    fitted(task, data, max_epochs=epochs, limit_val_batches=0).save_checkpoint("last.ckpt")
    return scores(task, data), table(task, data)


def inputs_of(rows):
    """The standardised input at each row of a table of cells."""
    x = GRID.scatter((samples(None).source[:] - 50) / 5)[..., 0].numpy()
    return x[rows["sample"], rows["row"].map(SHOPS.index), rows["class"]]


@pytest.mark.parametrize("readout", ["pool", "cross_attention"])
def test_a_classifier_learns_and_predicts_words_for_unlabelled_data(readout):
    def label(x):
        return np.where(GRID.gather(x).mean((1, 2)) > 0, "warm", "cold")

    got, rows = trained(Classifier(GRU, readout=readout, lr=0.02), samples(label), 20)
    truth = label(GRID.scatter(samples(None).source[:] - 50))
    assert list(rows) == ["sample", "class", "p_cold", "p_warm"]
    assert got["test/accuracy"] == pytest.approx((rows["class"] == truth[rows["sample"]]).mean())
    assert got["test/samples"] == len(rows) == 13

    fresh, unlabelled = Classifier(GRU, readout=readout), samples(None, 200)
    (outputs,) = trainer().predict(fresh, unlabelled, ckpt_path="last.ckpt")
    rows = fresh.predictions_table(outputs, unlabelled)
    assert (rows["class"] == truth).mean() > 0.85
    assert rows["class"].eq("warm").equals(rows["p_warm"] > 0.5)


def test_a_segmenter_learns_and_scores_labelled_cells_alone():
    def label(x):
        return torch.where(x.abs() < 0.3, -1, (x > 0).long())[..., 0]

    got, rows = trained(Segmenter(GRU, lr=0.02), samples(label), 3)
    assert list(rows) == ["sample", "row", "class", "class_", "probability"]
    x = inputs_of(rows)
    guess, truth = (rows["class_"] == "1")[abs(x) >= 0.3], x[abs(x) >= 0.3] > 0
    overlap = np.mean(
        [((guess == c) & (truth == c)).sum() / ((guess == c) | (truth == c)).sum() for c in (0, 1)]
    )
    assert got["test/accuracy"] == pytest.approx((guess == truth).mean())
    assert got["test/mean_iou"] == pytest.approx(overlap) and overlap > 0.9


def test_a_regressor_learns_in_the_units_of_its_targets():
    def targets(x):
        return torch.cat([1e6 + 1e4 * x, (-1e-3 * x).where(x < 1, torch.nan)], -1)

    got, rows = trained(CellRegressor(GRU, lr=0.02), samples(targets))
    assert got["test/scaled_mse"] < 0.1 * got["test/mean/scaled_mse"]
    large, small = (rows[name] for name in rows.columns[3:])
    assert np.abs((large - 1e6) / 1e4 - inputs_of(rows)).mean() < 0.2
    assert np.abs(small / -1e-3 - inputs_of(rows))[inputs_of(rows) < 1].mean() < 0.2
