"""Data modules and models match labels by one rule."""

import numpy as np
import pytest
import torch

import td_core as td
from data_modules import SeriesDataModule
from td_core.data import TensorSource
from td_core.lattice.matching import find_cells

FINE = np.arange(3) * 0.1 + 40


@pytest.mark.parametrize(
    ("known", "new", "found"),
    [
        (["7.0", "8.0"], ["8", "7"], [1, 0]),
        (["7.0", "8"], ["7", "7.0", 8], [-1, 0, 1]),
        (["007", "8"], ["7", "8"], [-1, 1]),
        (FINE.tolist(), FINE.astype("float32")[::-1].tolist(), [2, 1, 0]),
        ([2**30, 5], [2**30 + 1, 5], [-1, 1]),
    ],
)
def test_a_model_and_its_data_module_find_the_same_cells(known, new, found):
    ours, theirs = (td.Lattice((len(x),), ["x"], labels={"x": x}, time=True) for x in (known, new))
    assert find_cells(ours, theirs).tolist() == found
    trained, given = (
        SeriesDataModule(TensorSource(torch.rand(40, x.n_valid, 1), x), 4, 1, new_cells="drop")
        for x in (ours, theirs)
    )
    given.align_to(trained.signature())
    expected = [found.index(at) if at in found else -1 for at in range(len(known))]
    assert given.reader_of("test").own_cells.tolist() == expected
