"""A loss with class weights, a built backbone and a mixer's class, given to a task."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import td_core as td
from td_lightning import Classifier, Forecaster, Run, Segmenter
from td_lightning.frames.settings import _plain
from tests.td_lightning.tasks.small import DATA, GRID, GRU, fitted, scores

WEIGHT = torch.tensor([0.01, 0.07])  # so that a batch's sum is below 1


@pytest.mark.parametrize(
    ("kind", "loss", "options"),
    [
        (Classifier, nn.CrossEntropyLoss(WEIGHT), {"weight": WEIGHT}),
        (Classifier, nn.CrossEntropyLoss(ignore_index=0), {"ignore_index": 0}),
        (Classifier, partial(F.cross_entropy, weight=WEIGHT), {"weight": WEIGHT}),
        (
            Segmenter,
            {
                "class_path": "torch.nn.CrossEntropyLoss",
                "init_args": {"weight": [0.01, 0.07], "label_smoothing": 0.1},
            },
            {"weight": WEIGHT, "label_smoothing": 0.1},
        ),
    ],
)
def test_a_weighted_loss_is_torchs_over_the_whole_split(kind, loss, options):
    task = kind(GRU, loss=loss)
    found = [scores(task, data := DATA[kind](size))["test/loss"] for size in (3, 64)]
    batch = data.batch("test", range(data.size("test")))
    whole = F.cross_entropy(task(batch["values"]).movedim(-1, 1), batch["targets"], **options)
    assert found == pytest.approx([whole.item()] * 2, rel=1e-5)


def test_class_weights_give_torchs_gradient_however_a_step_is_cut():
    for size, batches in ((128, 1), (25, 4)):
        torch.manual_seed(0)
        task, data = Classifier(GRU, loss=nn.CrossEntropyLoss(WEIGHT)), DATA[Classifier](size)
        task.build(data)
        batch = data.batch("train", range(data.size("train")))
        loss = F.cross_entropy(task(batch["values"]), batch["targets"], WEIGHT)
        slopes = torch.autograd.grad(loss, weights := list(task.parameters()))
        expected = [weight.detach() - slope for weight, slope in zip(weights, slopes, strict=True)]
        task.configure_optimizers = lambda weights=weights: torch.optim.SGD(weights, 1.0)
        fitted(task, data, accumulate_grad_batches=batches, limit_val_batches=0)
        assert_close(weights, expected)


def test_a_loss_that_is_no_mean_is_scored_by_item_or_refused():
    def dice(logits, target):
        chance = logits.softmax(-1)[:, 1]
        return 1 - 2 * (chance * target).sum() / (chance.sum() + target.sum())

    task = Segmenter(GRU, loss=dice)
    found = [scores(task, DATA[Segmenter](size))["test/loss"] for size in (1, 64)]
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    with pytest.raises(ValueError, match="would change with the batch size"):
        fitted(Classifier(GRU, loss=nn.CrossEntropyLoss(reduction="sum")), DATA[Classifier]())


@pytest.mark.parametrize("where", [{"lattice": GRID}, {"dim": 2}, {}])
def test_a_task_starts_from_a_built_backbone(where):
    backbone, data = td.GRU(8, 4, **where), DATA[Classifier]()
    task = Classifier(backbone)
    task.build(data)
    assert_close(task.model.backbone.state_dict(), backbone.state_dict())
    assert task.model.backbone.plan == td.GRU(8, 4, GRID).plan


def test_its_plan_and_frozen_weights_hold_through_a_run_and_its_files(recwarn):
    data = DATA[Forecaster]()
    backbone = td.GRU(8, lattice=data.lattice, plan=["shop", "time", "time"])
    backbone.stack.branches[0].requires_grad_(False)
    before = {name: weight.clone() for name, weight in backbone.named_parameters()}
    with Run(Forecaster(backbone), data, trainer={"max_epochs": 1, "accelerator": "cpu"}) as run:
        run.fit()
    assert_close(dict(backbone.named_parameters()), before, rtol=0, atol=0)
    trained, loaded = td.load(run.folder).backbone, Forecaster.load_from_checkpoint(run.best)
    assert trained.plan == backbone.plan
    for name, weight in backbone.named_parameters():
        assert trained.get_parameter(name).equal(weight) != weight.requires_grad
        assert loaded.model.backbone.get_parameter(name).requires_grad == weight.requires_grad
    assert not [warning for warning in recwarn if "nn.Module" in str(warning.message)]


def test_a_saved_config_refuses_a_built_backbone():
    with pytest.raises(ValueError, match="give that file as weights"):
        _plain({"backbone": td.GRU(8, 2)})


class Unknown(nn.Linear):
    def __init__(self, d_model):
        super().__init__(d_model, d_model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: td.AxialScan(8, 2, GRID, mixer=Unknown), r"@td_core.register\('mixer'"),
        (lambda: {"kind": "axial_scan", "mixer": Unknown}, r'@td_core.register\("mixer"'),
        (lambda: {"kind": "axial_scan", "mixer": "unknown"}, r"td_core.register\('mixer'"),
        (lambda: Unknown(8), r"@td_core.register\('model'"),
        (lambda: td.GRU(8, dim=2, plan=["dim1", "dim1"]), "plan of its own"),
        (lambda: td.S4ND(4, 1, dim=2, d_state=2), "built for other axes"),
        (lambda: td.build({"model": {"kind": "gru"}, "encoder": "linear"}), "whole model"),
    ],
)
def test_a_backbone_that_a_checkpoint_could_not_hold_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        Classifier(make()).build(DATA[Classifier]())
