"""Sharding in a group of one rank, which gathers and frees as a larger one does."""

import copy
import os
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from td_core.models.stack import Stack
from td_lightning import Forecaster, Run, ShardedStrategy
from td_lightning.training.distributed.fsdp import Shards, whole
from tests.td_lightning.tasks.small import DATA, GRU


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


class MovesItsWeights(nn.Linear):
    """Does at its first call what cuDNN's RNNs do."""

    moved = False

    def forward(self, x):
        if not self.moved:
            self.moved, self.weight.data = True, self.weight.data.clone()
        return super().forward(x)


def stack():
    tied, also_tied = nn.Linear(3, 3), nn.Linear(3, 3)
    also_tied.weight = tied.weight
    return Stack([tied, MovesItsWeights(3, 3), also_tied], 3, mlp_ratio=1)


def test_training_equals_the_plain_model_and_leaves_the_same_objects(mesh):
    plain, x = stack(), torch.randn(4, 3)
    model = copy.deepcopy(plain)
    before = list(model.parameters())
    shards = Shards(model, mesh)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    assert not any(weight.numel() for weight in before)
    for module, call in ((plain, lambda f: f(x)), (model, lambda f: shards.run(f, x))):
        optimiser = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            call(module).square().mean().backward()
            optimiser.step()
    assert_close([whole(weight) for weight in model.parameters()], list(plain.parameters()))
    shards.undo(together=True)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert_close(copy.deepcopy(model)(x), plain(x))


def test_only_the_running_sublayer_is_gathered(mesh):
    model, gathered = Stack([nn.Linear(3, 3) for _ in range(3)], 3), []
    for branch in model.branches:
        branch.register_forward_pre_hook(
            lambda *_: gathered.append([type(b.weight) is nn.Parameter for b in model.branches])
        )
    Shards(model, mesh).run(model, torch.randn(2, 3))
    assert gathered == torch.eye(3).bool().tolist()


def test_weights_that_could_not_be_gathered_are_nan(mesh):
    model = stack()
    shapes = [weight.shape for weight in model.parameters()]
    Shards(model, mesh).undo(together=False)
    assert [weight.shape for weight in model.parameters()] == shapes
    assert all(weight.isnan().all() for weight in model.parameters())


@mock.patch.dict(os.environ)  # Lightning's launcher leaves its variables there.
def test_one_run_fits_twice_with_one_strategy_object(tmp_path):
    def fitted_twice(strategy):
        torch.manual_seed(0)
        trainer = {"max_steps": 2, "default_root_dir": tmp_path, "accelerator": "cpu"}
        with Run(Forecaster(GRU), DATA[Forecaster](), trainer=trainer | strategy) as run:
            return run.fit().fit().task.state_dict()

    assert_close(fitted_twice({"strategy": ShardedStrategy()}), fitted_twice({}))
