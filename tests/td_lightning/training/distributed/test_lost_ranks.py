"""Gloo's own errors, from ranks that are threads on loopback, are known as the loss of a rank."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import HashStore, ProcessGroupGloo

from td_lightning.training.distributed.ranks import noticing_losses
from td_lightning.training.stopping import RankLost

TRAINER = SimpleNamespace(global_rank=0, world_size=2, strategy=None)
BRIEF = timedelta(milliseconds=20)


def join(store, rank, timeout=timedelta(seconds=60)):
    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return ProcessGroupGloo(store, rank, 2, options)


@pytest.fixture
def groups():
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(join, [HashStore()] * 2, [0, 1]))


def test_every_exchange_with_a_silent_rank_names_the_loss(groups):
    first, second = (groups[0].recv([torch.zeros(1)], 1, tag) for tag in (0, 1))
    with pytest.raises(RankLost, match="Timed out"), noticing_losses(lambda: TRAINER):
        first.wait(BRIEF)
    with pytest.raises(RankLost, match="pair closure"), noticing_losses(lambda: TRAINER):
        second.wait(BRIEF)
    with pytest.raises(RankLost, match="pair closure"), noticing_losses(lambda: TRAINER):
        groups[0].broadcast(torch.zeros(1), 0).wait()


def test_a_rank_that_left_is_lost(groups):
    del groups[1]
    with pytest.raises(RankLost, match="by peer"), noticing_losses(lambda: TRAINER):
        groups[0].broadcast(torch.zeros(1), 1).wait()


def test_a_rank_that_never_joins_is_lost():
    with pytest.raises(RankLost, match="never started"), noticing_losses(lambda: TRAINER):
        join(HashStore(), 0, BRIEF)


def test_a_mistake_in_an_exchange_is_no_loss(groups):
    with pytest.raises(RuntimeError, match="root") as raised, noticing_losses(lambda: TRAINER):
        groups[0].broadcast(torch.zeros(1), 2)
    assert not isinstance(raised.value, RankLost)
