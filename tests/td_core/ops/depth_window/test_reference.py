import pytest
import torch

from td_core.ops.depth_window import reference
from tests.td_core.memory.stacks import stack


def ridge(keys, values, lams):
    """``M`` and ``P`` of the discounted ridge regression of values on keys, solved directly."""
    A, C = torch.eye(keys[0].shape[-2], dtype=torch.float64), 0
    for k, v, lam in zip(keys, values, lams, strict=True):
        A, C = lam * A + k @ k.mT, lam * C + v @ k.mT
    return torch.linalg.solve(A, C, left=False), torch.linalg.inv(A)


def test_writes_solve_the_ridge_regression():
    keys, values = torch.randn(20, 3, 4, 1).double(), torch.randn(20, 3, 5, 1).double()
    lams = 0.8 + 0.2 * torch.rand(20, 3, 1, 1).double()
    M, P = torch.zeros(5, 4).double(), torch.eye(4).double()
    for k, v, lam in zip(keys, values, lams, strict=True):
        M, P = reference.write(M, P, k, v, lam, "rls")
    torch.testing.assert_close((M, P), ridge(keys, values, lams), rtol=0, atol=1e-13)


@pytest.mark.parametrize("rule", ["rls", "delta"])
def test_each_sublayer_reads_the_stream_plus_the_solution_so_far(rule):
    memory = stack(4, rule=rule, reversible=False).memory.double()
    w, deltas = memory.weights(), torch.randn(5, 7, 6).double()
    seen = []
    seen.append(memory(deltas[0], [lambda h, d=d: (seen.append(h), d)[1] for d in deltas[1:]]))
    keys, values, lams, M = [], [], w.lam[..., None, None], torch.zeros(3, 3).double()
    for i, (x, got) in enumerate(zip(deltas.cumsum(0), seen, strict=True)):
        k, omega = reference.address(x, w, i, reference.WRITE)
        keys.append(k := omega.sqrt() * k)
        values.append(v := omega.sqrt() * deltas[i].view(7, 2, 3, 1))
        if rule == "rls":
            M, _ = ridge(keys, values, lams[: i + 1])
        else:  # The delta rule's ridge pulls towards the state before, and sees one pair.
            M = (lams[i] * M + v @ k.mT) @ ridge([k], [v], [lams[i]])[1]
        q, gate = reference.address(x, w, i, reference.READ)
        want = x + (w.gamma[i, :, None, None] * gate * M @ q).flatten(1)
        torch.testing.assert_close(got, want, rtol=0, atol=1e-12)
