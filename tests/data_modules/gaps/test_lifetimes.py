"""When a series has begun and ended, against a plain reading of the rule."""

import math

import numpy as np
import pytest
import torch

from data_modules.gaps.lifetimes import Lifetimes

LEAST = 5


def has_ended(observed, alive, cell, origin):
    signs = np.flatnonzero(alive[:origin, cell])
    if not len(signs):
        return False
    silence, longest = origin - 1 - signs[-1], max(np.diff(signs) - 1, default=0)
    is_open = alive[:origin].any(1)
    lived, silent = is_open[observed[:, cell].argmax() :].sum(), is_open[signs[-1] + 1 :].sum()
    chance = math.comb(lived - silent, len(signs)) / math.comb(lived, len(signs))
    return silence >= LEAST and silence > 1.5 * longest and chance < 1e-3


@pytest.mark.parametrize("seed", range(8))
def test_any_chunks_give_what_the_steps_before_each_origin_imply(seed):
    random, steps = np.random.default_rng(seed), np.arange(90)[:, None]
    begins, ends = random.integers(0, 20, 6) * (seed % 2), random.integers(30, 110, 6)
    observed = (steps >= begins) & (steps % 7 < 6 + seed % 3)
    rates = random.choice([0.1, 0.6, 1], 6) if seed < 6 else 1
    alive = observed & (steps < ends) & (random.random((90, 6)) < rates)
    chunks = zip(*(torch.tensor(x).split(1 + 3 * seed) for x in (observed, alive)), strict=True)
    lives, origins = Lifetimes(chunks, 6, LEAST, True), torch.arange(91)
    expected = [[has_ended(observed, alive, cell, t) for cell in range(6)] for t in range(91)]
    assert lives.ended(origins).tolist() == expected and np.any(expected)
    assert lives.begun(origins).tolist() == [observed[:t].any(0).tolist() for t in range(91)]


def test_slow_sellers_are_seldom_taken_for_ended():
    alive = torch.rand(400, 2000) < 0.05
    lives = Lifetimes([(torch.ones_like(alive), alive)], 2000, 14, True)
    assert lives.ended(torch.tensor([400])).float().mean() < 0.005
