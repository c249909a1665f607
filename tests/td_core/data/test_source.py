import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from td_core import Lattice
from td_core.data import LatticeSource, MemmapSource, TensorSource, check_source
from td_core.data.source import take

SPARSE = Lattice((2, 3), ("row", "column"), valid=[[1, 0, 1], [0, 1, 1]], time=True)


class SlicesOnly:
    lattice = SPARSE

    def __init__(self, values):
        self.values, self.reads = values, []

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        self.reads.append((rows.start, rows.stop))
        return self.values[rows]


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_both_sources_pack_either_form(tmp_path, form):
    dense = torch.randn(9, 2, 3, 2)
    want = dense[:, SPARSE.valid]
    given = dense if form == "dense" else want
    np.save(tmp_path / "x.npy", given.numpy())
    rows = torch.tensor([[7, 2], [2, 0]])
    for source in TensorSource(given, SPARSE), MemmapSource(tmp_path / "x.npy", SPARSE):
        assert isinstance(source, LatticeSource) and len(source) == 9
        assert source[2:5].equal(want[2:5])
        assert take(source, rows).equal(want[rows])


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 2)])
def test_the_default_lattice_is_the_middle_axes(shape):
    assert TensorSource(torch.zeros(4, *shape, 2)).lattice == Lattice(shape, time=True)


def test_a_mapped_source_pickles_without_its_data(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(100_000.0).reshape(-1, 10, 1))
    stored = pickle.dumps(MemmapSource(tmp_path / "x.npy"))
    assert len(stored) < 2000
    assert pickle.loads(stored)[1:2][0, 0, 0] == 10


def test_arrays_that_torch_would_refuse_are_read():
    plain = np.arange(6.0).reshape(3, 2, 1)
    for array in plain.astype(">f8"), plain[::-1].copy()[::-1], plain.astype(np.uint16):
        assert TensorSource(array)[:].flatten().tolist() == [0, 1, 2, 3, 4, 5]


def test_masked_entries_are_unobserved_and_not_their_fill_value():
    source = TensorSource(np.ma.masked_equal([[1], [-999], [3]], -999))
    assert_close(source[:].flatten().float(), torch.tensor([1, torch.nan, 3]), equal_nan=True)


def test_take_reads_each_run_of_rows_once():
    source = SlicesOnly(torch.randn(20, 2, 3, 1))
    rows = torch.tensor([[10, 11, 12], [0, 1, 2], [11, 12, 13]])
    assert take(source, rows).equal(SPARSE.gather(source.values)[rows])
    assert source.reads == [(0, 3), (10, 14)]


@pytest.mark.parametrize(
    ("values", "lattice", "message"),
    [
        (torch.zeros(5, 3, 2, 1), SPARSE, r"\(5, 3, 2, 1\).*row=2, column=3"),
        (torch.zeros(5, 2, 3), SPARSE, "single feature"),
        (torch.zeros(5), None, "single feature"),
        (np.array([["a"]]), None, "real numbers"),
        (torch.zeros(5, 1, dtype=torch.cfloat), None, "real numbers"),
    ],
)
def test_wrong_data_is_refused(values, lattice, message):
    with pytest.raises(ValueError, match=message):
        TensorSource(values, lattice)


def test_wrong_files_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"x\.npy"):
        MemmapSource(tmp_path / "x.npy")
    (tmp_path / "x.npy").write_text("a,b\n1,2\n3,4\n")
    with pytest.raises(ValueError, match=r"numpy\.save"):
        MemmapSource(tmp_path / "x.npy")


def test_check_source_says_what_is_wrong():
    class OneRow(SlicesOnly):
        def __getitem__(self, rows):
            return self.values[:1]

    class Shaped(SlicesOnly):
        lattice = (2, 3)

    values = torch.zeros(5, 4, 3)
    assert check_source(SlicesOnly(values)) == 3
    for source, message in [
        (values, "Tensor has no lattice"),
        (object(), "no __len__ or __getitem__"),
        (Shaped(values), "not a tuple"),
        (SlicesOnly(values[:0]), "empty"),
        (OneRow(values), "gave 1 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_source(source)
