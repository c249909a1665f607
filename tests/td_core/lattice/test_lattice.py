import copy
import json
import pickle

import numpy as np
import pytest
import torch

import td_core as td


def random_lattice(seed):
    generator = torch.Generator().manual_seed(seed)
    shape = torch.randint(1, 5, (seed % 5,), generator=generator).tolist()
    valid = torch.rand(shape, generator=generator) < 0.6
    valid.view(-1)[-1] = True
    return td.Lattice(shape, valid=valid, time=bool(seed % 2)), valid


@pytest.mark.parametrize("seed", range(15))
def test_packing_agrees_with_boolean_indexing(seed):
    lattice, valid = random_lattice(seed)
    x = torch.randn(2, *lattice.shape, 3)
    packed = lattice.gather(x)
    assert torch.equal(packed, x.reshape(2, -1, 3)[:, valid.flatten()])
    assert torch.equal(lattice.scatter(packed), torch.where(valid[..., None], x, 0))
    assert torch.equal(lattice.valid, valid)
    assert lattice.mask().shape == (*[1] * (1 + lattice.time), *lattice.shape, 1)
    assert torch.equal(lattice.coords, valid.nonzero())
    assert lattice.locate(lattice.coords).tolist() == list(range(lattice.n_valid))
    for i, name in enumerate(lattice.names):
        counts = valid.movedim(i, 0).reshape(lattice.shape[i], -1).sum(1)
        assert torch.equal(lattice.valid_counts(name), counts)


@pytest.mark.parametrize("seed", range(15))
def test_a_lattice_is_a_value(seed):
    lattice, _ = random_lattice(seed)
    shuffled = lattice.coords[torch.randperm(lattice.n_valid)].repeat(2, 1)
    for twin in (
        td.Lattice.from_coords(shuffled, lattice.shape, time=lattice.time),
        td.Lattice.from_dict(json.loads(json.dumps(lattice.to_dict()))),
        pickle.loads(pickle.dumps(lattice)),
        copy.deepcopy(lattice),
    ):
        assert twin == lattice and hash(twin) == hash(lattice)
    assert lattice.with_time(not lattice.time) != lattice


def test_mask_and_labels_count_in_equality():
    assert td.Lattice((2,), valid=[True, True]) == td.Lattice((2,))
    assert td.Lattice((2,), valid=[True, False]) != td.Lattice((2,), valid=[False, True])
    assert td.Lattice((2,), labels=[["a", "b"]]) != td.Lattice((2,), labels=[["b", "a"]])


def test_a_lattice_cannot_be_changed():
    valid = torch.tensor([True, False, True])
    lattice = td.Lattice((3,), ("a",), valid, labels={"a": list("xyz")})
    valid[0] = False
    lattice.valid.zero_(), lattice.cells.zero_(), lattice.labels.clear()
    with pytest.raises(AttributeError, match="immutable"):
        lattice.shape = (4,)
    assert lattice.cells.tolist() == [0, 2] and lattice.labels == {"a": ("x", "y", "z")}


def test_permutation_brings_an_axis_next_to_the_features():
    lattice = td.Lattice((3, 4), ("a", "b"), time=True)
    x = torch.randn(2, 5, 3, 4, 6)
    for axis, size in zip(lattice.axes, (5, 3, 4), strict=True):
        moved = x.permute(lattice.permutation(axis))
        assert moved.shape[-2:] == (size, 6)
        assert torch.equal(moved.permute(lattice.inverse_permutation(axis)), x)


def test_slices_keep_mask_and_labels_together():
    valid = torch.tensor([[1, 0, 1], [0, 1, 1]]).bool()
    lattice = td.Lattice((2, 3), ("s", "p"), valid, labels={"p": ["7", "007", "x"]})
    part = lattice.sliced(p=["x", "007"], s=slice(0, 2))
    assert part.labels == {"p": ("x", "007")}
    assert torch.equal(part.valid, valid[:, [2, 1]])
    assert lattice.sliced(s=-1).shape == (1, 3)
    assert lattice.locate([[0, 1], [1, 1]]).tolist() == [-1, 2]


def test_a_vast_sparse_lattice_runs_packed():
    coords = (torch.rand(50_000, 3) * torch.tensor([5000, 5000, 100])).long()
    lattice = td.Lattice.from_coords(coords, (5000, 5000, 100))
    assert lattice.valid_counts("dim2").sum() == lattice.n_valid > 49_990
    model = td.GRU(2, 6, lattice, absent="skip")
    assert model(torch.randn(1, lattice.n_valid, 2)).shape == (1, lattice.n_valid, 2)
    for refused in (
        lambda: td.S4ND(16, 1, lattice),
        lambda: td.Transformer(16, 1, lattice, nd_method=td.cafa),
        lambda: td.GRU(16, 6, lattice),
    ):
        with pytest.raises(ValueError, match="absent='skip'"):
            refused()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: td.Lattice((2, 0)), "at least 1"),
        (lambda: td.Lattice((2.5,)), "whole numbers"),
        (lambda: td.Lattice((2, 2), ("a", "a")), "different names"),
        (lambda: td.Lattice((2,), ("time",)), "reserved"),
        (lambda: td.Lattice((2, 3), valid=torch.ones(3, 2)), r"shape \(3, 2\)"),
        (lambda: td.Lattice((2,), valid=[0.5, 1.0]), "booleans"),
        (lambda: td.Lattice((2,), valid=[False, False]), "at least one valid"),
        (lambda: td.Lattice((2,), labels=[["a"]]), "as many labels"),
        (lambda: td.Lattice((2,), labels=[["a", "a"]]), "'a' 2 times"),
        (lambda: td.Lattice.from_coords([[0, 3]], (2, 3)), "'dim1' of size 3 has no position 3"),
        (lambda: td.Lattice.from_coords([[-1]]), "no position -1"),
        (lambda: td.Lattice((2, 3)).gather(torch.zeros(3, 2, 1)), "'dim0' has size 2"),
        (lambda: td.Lattice((2,), ("store",)).sliced(stor=0), "Did you mean 'store'"),
        (lambda: td.Lattice((2,)).sliced(dim0=[0, 0]), "only once"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_arrays_as_users_hold_them():
    land = np.array([[True, False], [True, True]])
    lattice = td.Lattice((2, 2), valid=land[::-1])
    assert lattice.cells.tolist() == [0, 1, 2]
    assert lattice.sliced(dim0=np.int64(1)) == lattice.sliced(dim0=torch.tensor([1]))
    with pytest.raises(ValueError, match="no position True"):
        lattice.sliced(dim0=torch.tensor([True, False]))
