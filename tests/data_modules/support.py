"""Small sources and comparisons for the data modules' tests."""

import numpy as np
import torch

from data_modules import SourceInfo, Timeline
from td_core import Lattice
from td_core.data import TensorSource

DAYS = Timeline.infer(np.array(["2024-01-01", "2024-01-02"], dtype="datetime64[D]"))


def source_of(values, lattice=None, **info):
    source = TensorSource(values, lattice)
    if info:
        source.info = SourceInfo(**info)
    return source


def steps(n, cells=2):
    """A series whose every value is its step number."""
    return torch.arange(float(n)).view(n, 1, 1).repeat(1, cells, 1)


def joined(loader):
    batches = list(loader)
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


class Waves:
    """A user's own source: it has no annotations, base class or info, and answers in NumPy."""

    def __init__(self, length, sensors=2):
        self.lattice = Lattice((sensors,), ("sensor",), time=True)
        self.values = np.sin(np.arange(length * sensors)).reshape(length, sensors, 1)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        return self.values[rows]
