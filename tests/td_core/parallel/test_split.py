"""Split backbones and models against whole ones, on gloo ranks. As a script, it starts them."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import td_core as td
from td_core import internals
from td_core.parallel.slabs import Slabs

NAMES = ("x", "y")
DENSE = td.Lattice((7, 9), NAMES)
RING = td.Lattice((8, 10), NAMES, periodic=NAMES)
TIMED = td.Lattice((5, 2, 6), ("x", "z", "y"), time=True)
HOLES = torch.rand(9, 8, generator=torch.Generator().manual_seed(0)) < torch.linspace(0.3, 1, 8)
SPARSE = td.Lattice((9, 8), NAMES, HOLES)


class OwnMixer(nn.Linear):
    def __init__(self, d_model):
        super().__init__(d_model, d_model)

    def forward(self, lines):
        return super().forward(lines.cumsum(1).tanh() + lines.mean(1, keepdim=True))


def backbones():
    for kind in (td.GRU, td.LSTM, td.S4, td.S4D, td.S5, td.TCN, td.Transformer, td.S4ND):
        yield kind(8, 4, DENSE)
    for version in (1, 2, 3):
        yield td.MambaND(8, 4, DENSE, version=version, d_state=4)
    for lattice in (SPARSE, RING, TIMED):
        yield td.GRU(4, 4 * (1 + lattice.time), lattice, mlp_ratio=1, local_conv=3, checkpoint=True)
        yield td.S4ND(4, 2, lattice, d_state=2, bandlimit=0.5)
    yield td.AxialScan(4, 4, SPARSE, mixer=OwnMixer, absent="skip")
    yield td.GRU(4, 4, SPARSE, memory={"key_dim": 2})
    for lattice in (SPARSE, RING):
        yield td.GRU(4, 4, lattice, stages=2)
    yield td.S4ND(
        4, 1, td.Lattice((9, 8), NAMES, time=True), stages={"count": 2, "kind": "pyramid"}
    )


def models():
    """Each with the shape of its input."""
    gru, patch = (
        {"kind": "gru", "d_model": 4, "n_layers": "auto"},
        {"kind": "patch", "size": {"x": 2, "y": 2}},
    )
    stem = patch | {"kind": "conv", "channels": [3]}
    any_size = {"values": 2, "outputs": 3, "padded": True, "scale": "sample"}
    forecast = {"kind": "forecast", "input_len": 3, "horizon": 2, "quantiles": [0.1, 0.5]}
    for lattice, shape, encoder, readout, features in [
        (SPARSE, (9, 8), patch | {"grid": NAMES}, "per_cell", {"values": 2, "outputs": 3}),
        (RING, (8, 10), stem, "pool", {"values": 2, "outputs": 3}),
        (DENSE, (11, 8), stem | {"embed": False}, "per_cell", any_size),
        (DENSE, (1, 6), patch | {"embed": False}, "pool", any_size),
        (td.Lattice((7, 7), NAMES), (7, 7), patch, "per_cell", any_size),
        (TIMED, (3, 5, 2, 6), "linear", forecast, {"values": 2, "scale": "history"}),
    ]:
        config = {"encoder": encoder, "readout": readout, "features": features}
        yield td.build({"model": gru | {"lattice": lattice.to_dict()}, **config}), shape


def assert_same_gradients(whole, ours, theirs):
    expected = torch.autograd.grad(theirs, list(whole.parameters()))
    for found, true in zip(
        torch.autograd.grad(ours, list(whole.parameters())), expected, strict=True
    ):
        dist.all_reduce(found := found.contiguous())
        assert_close(found, true, rtol=1e-7, atol=1e-9)


def check_backbones():
    for number, whole in enumerate(backbones()):
        split, lattice = td.SplitBackbone(whole), whole.lattice
        x, weights = torch.randn(2, 2, *[3] * lattice.time, lattice.n_valid, whole.d_model)
        mask = torch.rand(x.shape[:-1]) < 0.8 if number % 2 or whole.stages else None
        own = x[..., split.cells, :].requires_grad_()
        ours = split(own, None if mask is None else mask[..., split.cells])
        theirs = whole(x.requires_grad_(), mask)
        assert_close(ours, theirs[..., split.cells, :], msg=lambda text, m=whole: f"{m}: {text}")
        ours, theirs = (ours * weights[..., split.cells, :]).sum(), (theirs * weights).sum()
        found = torch.autograd.grad(ours, [own, *split.parameters()])
        expected = torch.autograd.grad(theirs, [x, *whole.parameters()])
        assert_close(found[0], expected[0][..., split.cells, :])
        dist.all_reduce(total := nn.utils.parameters_to_vector(g.contiguous() for g in found[1:]))
        assert_close(total, nn.utils.parameters_to_vector(g.contiguous() for g in expected[1:]))


def check_models():
    for whole, shape in models():
        x, split = torch.randn(2, *shape, 2), td.SplitModel(whole)
        x[0, 2:][-3:] = x[1, ..., 0, :] = torch.nan  # Padding, gaps, and series with no history.
        ours, theirs = split(x), whole(x)
        assert_close(ours, theirs)
        losses = ours.square().sum() / dist.get_world_size(), theirs.square().sum()
        assert_same_gradients(whole, *losses)
        with torch.inference_mode():
            assert_close(split.eval()(x), whole(x))


def check_exchanges_and_draws():
    x = torch.randn(64, 64, 4)
    cube = td.Lattice((4, 4, 4), ("x", "y", "z"))
    for plan, count in {"x+ x- y+ y-": 0, "x+ y+ z+ z-": 2, "x+ y+ z+ x- y- z-": 3}.items():
        split = td.SplitBackbone(td.GRU(4, lattice=cube, plan=plan.split()))
        with mock.patch.object(internals, "all_to_all", wraps=internals.all_to_all) as spy:
            split(x[:1, split.cells])
        assert spy.call_count == count, (plan, spy.call_count)

    split = td.SplitBackbone(td.S4ND(4, 1, cube, drop_path=0.5))
    torch.manual_seed(dist.get_rank())
    skipped = (split(own := x[:, split.cells]) == own).flatten(1).all(1).long()
    dist.all_reduce(skipped)
    assert set(skipped.tolist()) == {0, dist.get_world_size()}


def check_refusals():
    for backbone, message in [
        (td.GRU(4, 4, DENSE, nd_method="flatten"), "flatten reads more than one line"),
        (td.Transformer(4, 2, DENSE, nd_method="cafa"), "FactorisedAttention reads more"),
        (td.GRU(4, 4, td.Lattice((9, 1))), "needs two axes"),
        (td.GRU(4, 4, dim=2), "built with a lattice"),
    ]:
        with pytest.raises(ValueError, match=message):
            td.SplitBackbone(backbone)


def rank_main(rank, ranks, folder):
    options = {"rank": rank, "world_size": ranks, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{folder}/store", **options)
    torch.set_default_dtype(torch.float64)
    for check in (check_backbones, check_models, check_exchanges_and_draws, check_refusals):
        torch.manual_seed(0)
        with td.use_backend("torch"):
            check()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [3, *(pytest.param(n, marks=pytest.mark.full) for n in (2, 4))])
def test_outputs_and_gradients_are_those_of_one_process(ranks, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, __file__, str(ranks), str(tmp_path)]
    subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, check=True, timeout=600)


def test_a_sparse_lattice_is_cut_by_its_valid_cells():
    triangle = td.Lattice((40, 40), NAMES, torch.ones(40, 40).tril().bool())
    cells = Slabs.balanced(triangle, "x", 4).cells()
    assert torch.cat(cells).sort().values.tolist() == list(range(820))
    assert max(abs(len(own) - 205) for own in cells) <= 20  # half of the longest row


if __name__ == "__main__":
    count, folder = int(sys.argv[1]), sys.argv[2]
    torch.multiprocessing.start_processes(rank_main, (count, folder), count, start_method="fork")
