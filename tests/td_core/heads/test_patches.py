import itertools

import pytest
import torch

from td_core.heads.patches import Patches
from td_core.lattice import Lattice
from tests.td_core.pipeline.whole import SPARSE


@pytest.mark.parametrize("seed", range(12))
def test_patches_are_the_blocks_of_the_padded_dense_grid(seed):
    torch.manual_seed(seed)
    shape = torch.randint(1, 6, (2,)).tolist()
    valid = torch.rand(shape) < (0.5 if seed % 2 else 1)
    valid[0, 0] = True
    lattice = Lattice(shape, ("a", "b"), valid, time=True)
    t, a, b = (int(torch.randint(1, n + 1, ())) for n in (4, *shape))
    patches = Patches(lattice, {"time": t, "a": a, "b": b})
    x = torch.randn(2, 5, lattice.n_valid, 3)

    joined = patches.join(x)
    padded = torch.nn.functional.pad(lattice.scatter(x), (0, 0, 0, b, 0, a, -5 % t, 0))
    tokens = enumerate(patches.tokens.coords.tolist())
    for step, (n, (i, j)) in itertools.product(range(joined.shape[1]), tokens):
        block = padded[:, step * t :, i * a :, j * b :][:, :t, :a, :b]
        assert torch.equal(joined[:, step, n], block.flatten(1))
    assert torch.equal(patches.split(joined, 5), x)


def test_only_patches_with_a_cell_exist_and_whole_axes_keep_their_labels():
    tokens = Patches(SPARSE, {"item": 2}).tokens
    assert tokens.valid.int().tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]
    assert tokens.labels == SPARSE.labels


@pytest.mark.parametrize(
    ("size", "message"),
    [({"items": 2}, "Did you mean 'item'"), ({"item": 0}, "size.item"), ({"shop": 4}, "only 3")],
)
def test_bad_sizes_are_refused(size, message):
    with pytest.raises(ValueError, match=message):
        Patches(SPARSE, size)


def test_a_huge_sparse_lattice_is_patched_without_its_grid_or_refused():
    coords = torch.randint(5000, (2000, 3))
    lattice = Lattice.from_coords(coords, (5000, 5000, 5000), ("a", "b", "c"))
    assert Patches(lattice, {"a": 2, "b": 2}).join(torch.ones(1, lattice.n_valid, 1)).sum() == 2000
    with pytest.raises(ValueError, match="too large to hold"):
        Patches(lattice, {"a": 100, "b": 100, "c": 100})
