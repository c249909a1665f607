"""Soft targets, augmentation, Muon and layer-wise rates, in a fit."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from data_modules import SampleDataModule
from td_core import Lattice
from td_core.data import TensorSource
from td_lightning import Classifier, Run, Segmenter
from tests.td_lightning.tasks.small import GRID, GRU, fitted, samples, scores

X = torch.randn(40, 3, 4, 1, generator=torch.Generator().manual_seed(0))
RECIPE = [{"kind": "flip", "axes": ["class"]}, "noise", "erase", "mixup", "cutmix"]


def two_classes(x):
    return torch.stack([x.sigmoid(), 1 - x.sigmoid()], -1)


@pytest.mark.parametrize("weight", [None, [1.0, 5.0]])
@pytest.mark.parametrize(
    "kind, soft",
    [
        (Classifier, lambda x: two_classes(x[:, 0, 0, 0])),
        (Segmenter, lambda x: two_classes(x[..., 0])),
    ],
)
def test_soft_targets_are_scored_by_their_cross_entropy(kind, soft, weight):
    loss = weight and torch.nn.CrossEntropyLoss(torch.tensor(weight))
    task, data = kind(GRU, loss=loss, label_smoothing=0.3), samples(soft, 5)
    fitted(task, data, max_steps=1, limit_val_batches=0)
    got, batch = scores(task, data), data.batch("test", range(13))
    logits, true = task.model.eval()(batch["values"]), batch["soft_targets"]
    weighted = true * torch.tensor(weight or 1.0)
    want = -(weighted * logits.log_softmax(-1)).sum() / weighted.sum()
    assert got["test/loss"] == pytest.approx(want.item())
    assert got["test/accuracy"] == pytest.approx(
        (logits.argmax(-1) == true.argmax(-1)).float().mean()
    )


def test_labels_that_are_no_probabilities_are_refused():
    with pytest.raises(ValueError, match=r"\[1, 1, 0\] are none"):
        fitted(Classifier(GRU), samples(lambda x: np.tile([1, 1, 0], (len(x), 1))))


def test_label_smoothing_is_torchs_in_training():
    task, data = Classifier(GRU, label_smoothing=0.2), samples(lambda x: (x[:, 0, 0, 0] > 0).long())
    task.build(data)
    batch = task.pose(data.batch("train", range(8)))
    logits = task.answer(batch)
    want = F.cross_entropy(logits, batch["targets"], label_smoothing=0.2)
    torch.testing.assert_close(task.losses(logits, batch).mean(), want)


def test_a_fit_with_a_whole_recipe_resumes_exactly_and_validates_on_plain_data():
    def run(steps, augment=RECIPE, checkpoint=None):
        torch.manual_seed(0)
        data = SampleDataModule(
            TensorSource(X, GRID), (X[:, 0, 0, 0] > 0).long(), batch_size=8, augment=augment
        )
        backbone = GRU | {"d_model": 16, "drop_path": 0.5}
        task = Classifier(backbone, optimizer="muon", layer_decay=0.8, warmup_steps=100)
        with Run(task, data, trainer={"max_steps": steps, "enable_progress_bar": False}) as fit:
            fit.fit(checkpoint)
        return task, fit.folder / "checkpoints/last.ckpt"

    whole, resumed, plain = run(7)[0], run(7, checkpoint=run(3)[1])[0], run(7, None)[0]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert not torch.equal(plain.model.readout.head.weight, whole.model.readout.head.weight)
    assert scores(whole, whole.data) == scores(whole, plain.data)


def test_rates_decay_from_the_readout_down_through_the_stages():
    task = Classifier(GRU | {"stages": 2}, lr=1.0, layer_decay=0.5)
    task.build(samples(lambda x: (x[:, 0, 0, 0] > 0).long()))
    rates = {w: g["lr"] for g in task.configure_optimizers().param_groups for w in g["params"]}
    first, stage, last = task.model.backbone.stack.layers
    parts = [
        task.model.readout,
        last,
        *stage.branch.backbone.stack.layers[::-1],
        first,
        task.model.encoder,
    ]
    assert [{rates[w] for w in part.parameters()} for part in parts] == [{0.5**n} for n in range(6)]


@pytest.mark.parametrize("augment", [None, [RECIPE[0] | {"negate": ["0"]}]])
def test_a_mirror_that_training_never_saw_is_refused(augment):
    def built(augment):
        labels = (X[:, 0, 0, 0] > 0).long()
        task = Classifier(GRU, features={"mirror": ["class"]})
        source = TensorSource(X, Lattice(GRID.shape, GRID.names))
        task.build(SampleDataModule(source, labels, augment=augment))
        return task.model.eval()

    model = built(RECIPE)
    torch.testing.assert_close(model(X), model(X.flip(1 + GRID.names.index("class"))))
    with pytest.raises(ValueError, match="must train on such mirror images"):
        built(augment)
