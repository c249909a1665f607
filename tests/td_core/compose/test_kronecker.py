"""``td.cafa`` and ``S4ND`` against the matrices that they factorise."""

from functools import reduce

import pytest
import torch

import td_core as td
from td_core.compose.kernel import contract_axes


def kronecker(matrices):
    return reduce(torch.kron, [m.contiguous() for m in matrices])


@pytest.mark.parametrize("shape", [(5,), (3, 4), (2, 1, 3, 2)])
def test_cafa_is_a_kronecker_product(shape):
    lattice = td.Lattice(shape)
    (branch,) = td.cafa(
        torch.nn.Identity, td.ScanPlan.from_list([lattice.names[-1]]), lattice, 6, n_heads=2
    )
    branch, x = branch.double(), torch.randn(1, *shape, 6, dtype=torch.float64)
    matrices = {}
    for dim, kernel in zip(branch.dims, branch.kernels, strict=True):
        kernel.position_bias.data.normal_()
        matrices[dim] = kernel(x.movedim(dim, 1).reshape(1, x.shape[dim], -1, 6).mean(2), None)[0]
        assert matrices[dim].shape == (2, x.shape[dim], x.shape[dim])
    v = branch.value(lattice.gather(x))[0].chunk(2, -1)
    heads = [kronecker(matrices[dim][h] for dim in sorted(matrices)) @ v[h] for h in range(2)]
    torch.testing.assert_close(branch(lattice.gather(x))[0], branch.out_proj(torch.cat(heads, -1)))


def test_sparse_contractions_are_renormalised():
    mask = torch.rand(4, 5) < 0.6
    mask[2], mask[:, 1] = False, False
    kernels = [torch.randn(1, 1, n, n).softmax(-1).requires_grad_() for n in (4, 5)]
    v = torch.where(mask, torch.randn(4, 5), 0)
    y = contract_axes(kernels, v[None, None, :, :, None], mask[None, None, :, :, None])[0, 0, 0]
    A, B, m = kernels[0][0, 0], kernels[1][0, 0], mask.float()
    want = torch.where(mask, (A @ v) / (A @ m), 0)
    torch.testing.assert_close(y, torch.where(mask, (want @ B.T) / (m @ B.T), 0))
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.square().sum(), kernels))


def test_cafa_keeps_nothing_per_line():
    model, kept = td.Transformer(2, 1, td.Lattice((30, 40)), nd_method=td.cafa, mlp_ratio=0), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        model(torch.randn(1, 30, 40, 2))
    assert max(kept) <= 30 * 40 * 2


@pytest.mark.parametrize("sparse", [False, True])
def test_s4nd_is_a_kronecker_product(sparse):
    lattice = td.Lattice((3, 4), ("b", "a"), torch.rand(3, 4) < 0.7 if sparse else None, time=True)
    (branch,) = td.S4ND(2, 1, lattice, d_state=6, bidirectional=["a"]).double().stack.branches
    x = torch.randn(1, 5, lattice.n_valid, 2, dtype=torch.float64)
    columns = []
    for channel in range(2):
        matrices = []
        for axis, size in (("time", 5), ("b", 3), ("a", 4)):
            taps = branch.kernels[f"along_{axis}"].taps(size)[channel]
            assert len(taps) == (2 * size - 1 if axis == "a" else size)
            index = torch.arange(size)[:, None] - torch.arange(size) + len(taps) - size
            matrices.append(torch.where(index >= 0, taps[index], 0))
        columns.append(kronecker(matrices) @ lattice.scatter(x)[..., channel].flatten())
    convolved = lattice.gather(torch.stack(columns, -1).view(1, 5, 3, 4, 2))
    torch.testing.assert_close(branch(x), branch.output(convolved, x))
