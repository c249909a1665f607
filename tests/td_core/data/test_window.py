import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from td_core.data import LatticeWindow, TensorSource, collate_lattice

STEPS = TensorSource(torch.arange(12.0).view(12, 1, 1))


def test_a_window_is_its_inputs_and_then_its_targets():
    windows = LatticeWindow(STEPS, 3, 2, stride=2)
    assert len(windows) == len(list(windows)) == 4
    assert windows[-1]["values"].flatten().tolist() == [6, 7, 8]
    assert windows[-1]["targets"].flatten().tolist() == [9, 10]
    assert windows[-1]["start"] == 6


def test_within_keeps_exactly_the_windows_whose_targets_it_holds():
    for length, horizon, start, stop in itertools.product((1, 4), (0, 1, 3), (0, 2, 7), (7, 12)):
        want = [
            s
            for s in range(13 - length - horizon)
            if start <= (s + length if horizon else s) and s + length + horizon <= stop
        ]
        assert LatticeWindow(STEPS, length, horizon, within=(start, stop)).starts.tolist() == want


def test_one_gather_equals_collated_items():
    windows = LatticeWindow(TensorSource(torch.randn(12, 2, 3, 2)), 4, 2)
    loader = DataLoader(windows, batch_size=3, sampler=[5, 0, 3], collate_fn=collate_lattice)
    torch.testing.assert_close(windows.batch([5, 0, 3]), next(iter(loader)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((10, 3), "12 steps, and one window takes 13"),
        ((0, 1), "input_len"),
        ((2, -1), "horizon"),
        ((2, 1, 0), "stride"),
        ((2, 1, 1, (5, 13)), "within"),
    ],
)
def test_impossible_windows_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        LatticeWindow(STEPS, *arguments)


def test_unlike_items_are_refused():
    with pytest.raises(ValueError, match="Item 1"):
        collate_lattice([LatticeWindow(STEPS, 2)[0], LatticeWindow(STEPS, 3)[0]])
