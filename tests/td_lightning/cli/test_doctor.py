import re

import pytest

from td_core.ops.dispatch.backends import OPS
from td_lightning.__main__ import main


def test_each_op_is_listed_with_its_backend_and_error(capsys):
    assert main(["doctor"]) == 0
    cpu = capsys.readouterr().out.split("\n\n")[1]
    in_use = re.findall(r"^  (\w+) +(\w+) +in use, error (\S+)$", cpu, re.MULTILINE)
    assert {op: backend for op, backend, _ in in_use} == {
        name: "numba" if "numba" in op.backends else "torch" for name, op in OPS.items()
    }
    assert all(0 < float(error) < 1e-4 for _, _, error in in_use)
    assert "declined: it needs tensors on cuda" in cpu


def test_a_wrong_backend_fails_the_report(capsys, monkeypatch):
    op = OPS["diagonal_scan"]
    monkeypatch.setattr(op, "portable", lambda *inputs: 1.1 * op.reference(*inputs))
    assert main(["doctor"]) == 1
    assert re.search(r"diagonal_scan +torch +WRONG, error 1.0e-01", capsys.readouterr().out)


@pytest.mark.parametrize("harm", [lambda y: 1.1 * y, lambda y: 1 / 0], ids=["wrong", "raising"])
def test_so_does_a_kernel_that_torch_has_replaced(capsys, monkeypatch, harm):
    op = OPS["causal_conv"]
    kernel = op.module("numba").forward
    monkeypatch.setattr("td_core.ops.dispatch.backends.OPS", {"causal_conv": op})
    monkeypatch.setattr(op, "_faults", {})
    monkeypatch.setattr(op, "_warned", set())
    monkeypatch.setattr(op.module("numba"), "forward", lambda *inputs: harm(kernel(*inputs)))
    assert main(["doctor"]) == 1
    assert re.search(r"causal_conv +torch +in use.*\n +numba +FAILED: it", capsys.readouterr().out)
