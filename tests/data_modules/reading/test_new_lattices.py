import pytest
import torch

from data_modules.batching import histories
from data_modules.reading.new_lattices import grown
from td_core import Lattice
from td_core.data import TensorSource
from td_core.transforms.scalers import History


@pytest.mark.parametrize(
    ("given", "keep_all", "expected"),
    [
        ("abcde", True, "abcde"),
        ("dcb", True, "bdc"),
        ("e", True, "ebd"),
        ("db", False, "bd"),
        ("abc", False, "abc"),
    ],
)
def test_new_labels_take_their_place_among_the_known(given, keep_all, expected):
    stored, new = (Lattice((len(s),), ["x"], labels=[list(s)]) for s in ("bd", given))
    found = {"x": torch.tensor(["bd".find(label) for label in given])}
    assert grown(stored, new, found, keep_all) == Lattice(
        (len(expected),), ["x"], labels=[list(expected)]
    )


@pytest.mark.parametrize("marks", [1, 3, 512])
def test_a_windows_history_is_the_summary_of_all_the_steps_before_it(marks, monkeypatch):
    monkeypatch.setattr(histories, "_MOST_MARKS", marks)
    values = torch.randn(41, 5, 2).where(torch.rand(41, 5, 2) < 0.4, torch.nan)
    rows, starts = TensorSource(values), torch.tensor([0, 1, 8, 23, 41])
    found = histories.Histories(rows, 10).before(starts, rows, slice(None), training=False)
    for start, summary in zip(starts.tolist(), found, strict=True):
        torch.testing.assert_close(summary, torch.cat(History.of(values[None, :start])))
