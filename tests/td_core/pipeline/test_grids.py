"""Whole models on a grid: coordinates, another resolution, tiles, and rollouts in training."""

import math

import pytest
import torch

import td_core as td
from td_core.lattice.partition import cut_into_tiles
from td_core.mixers.smooth_kernel import SmoothKernel
from td_core.transforms.scalers import History
from td_core.viz.scene import describe

AXES = ("y", "x")
SMOOTH = {"kind": "s4_nd", "d_model": 8, "n_layers": 2, "d_state": 4, "bandlimit": 0.5}
ALONG_TIME = {"kind": "gru", "d_model": 8, "plan": ["time+"]}


def model_on(lattice, backbone=SMOOTH, encoder=(), readout="per_cell", **features):
    torch.manual_seed(0)
    encoder = {"kind": "linear", "grid": AXES} | dict(encoder)
    parts = {"encoder": encoder, "readout": readout, "features": features}
    return td.build({"model": backbone | {"lattice": lattice}, **parts}).eval()


def wave(n):
    at = torch.arange(n) / n
    return (torch.sin(5 * at)[:, None] * torch.cos(4 * at))[None, ..., None]


def test_with_no_labels_cell_i_lies_at_i_over_n():
    unlabelled = model_on(td.Lattice((8, 8), AXES))
    labels = dict.fromkeys(AXES, tuple(i / 8 for i in range(8)))
    labelled = model_on(td.Lattice((8, 8), AXES, labels=labels))
    assert unlabelled.encoder.positions is None
    torch.testing.assert_close(unlabelled.encoder.phases, labelled.encoder.phases)
    finer = unlabelled.on(td.Lattice((16, 16), AXES)).encoder.phases.view(16, 16, -1)
    torch.testing.assert_close(finer[::2, ::2].flatten(0, 1), unlabelled.encoder.phases)


def test_a_periodic_coordinate_comes_full_circle():
    labels = {"x": list(range(0, 360, 20))}
    for periodic, even in (("x", True), ((), False)):
        lattice = td.Lattice((1, 18), AXES, labels=labels, periodic=periodic)
        phases = model_on(lattice).encoder.phases
        gaps = (phases - phases.roll(1, 0)).norm(dim=1)
        assert torch.allclose(gaps, gaps[1], atol=1e-5) == even


def test_the_step_follows_the_spacing_and_the_answer_stays(tmp_path):
    coarse, lattice = model_on(td.Lattice((16, 16), AXES)), td.Lattice((32, 32), AXES)
    td.save(coarse.on(lattice), tmp_path / "fine.safetensors")
    fine = td.load(tmp_path / "fine.safetensors").eval()
    assert fine.backbone.step_scale == {"y": 0.5, "x": 0.5}
    by_cells = model_on(lattice, encoder={"grid": coarse.encoder.grid})
    by_cells.load_state_dict(fine.state_dict())
    expected = coarse(wave(16))
    following, counting = ((m(wave(32))[:, ::2, ::2] - expected).norm() for m in (fine, by_cells))
    assert following < 0.02 * expected.norm() and counting > 5 * following
    torch.testing.assert_close(fine.on(coarse.lattice)(wave(16)), expected)


def test_a_backbone_that_counts_cells_says_so():
    model = model_on(td.Lattice((4, 4), AXES), {"kind": "gru", "d_model": 8})
    with pytest.warns(UserWarning, match="counts cells"):
        model.on(td.Lattice((8, 8), AXES))


def test_coordinates_that_cannot_be_placed_are_refused():
    def labelled(x):
        return td.Lattice((4, 4), AXES, labels={"x": x})

    with pytest.raises(ValueError, match="rise or fall"):
        model_on(labelled([0, 2, 1, 3]))
    model = model_on(labelled([0, 1, 2, 3]))
    with pytest.raises(ValueError, match="the other way"):
        model.on(labelled([3, 2, 1, 0]))
    with pytest.raises(ValueError, match="none on the other"):
        model.on(td.Lattice((4, 4), AXES))


@pytest.mark.parametrize("spacing", [1.0, 0.5])
def test_a_tap_is_the_response_integrated_over_a_cell(spacing):
    torch.manual_seed(0)
    kernel = SmoothKernel(3, 4, 0.5, True, spacing).double()
    dt = kernel.log_dt.exp()[:, None]
    turn = math.pi / 2 * torch.tanh(kernel.A_imag * dt / (math.pi / 2))
    A, C = torch.complex(-kernel.log_A_real.exp() * dt, turn), torch.view_as_complex(kernel.C)
    points = (torch.arange(7 * 1000, dtype=torch.float64) + 0.5) / 1000 - 3.5
    sides = ((C * dt)[..., None] * (A[..., None] * points.abs() * spacing).exp()).sum(2).real
    expected = torch.where(points > 0, *sides).view(3, 7, -1).mean(-1) * spacing
    torch.testing.assert_close(kernel.taps(4), expected, atol=1e-6, rtol=0)
    probe, weights = torch.randn(3, 7, dtype=torch.float64), list(kernel.parameters())
    ours, theirs = (torch.autograd.grad(x, weights, probe) for x in (kernel.taps(4), expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [{}, {"y": 2, "x": 2}])
@pytest.mark.parametrize("periodic", [(), "x"])
def test_tiles_keep_the_whole_grids_coordinates_and_scales(size, periodic):
    """With no mixing across the grid, cutting it must change nothing."""
    torch.manual_seed(1)
    lattice = td.Lattice((7, 10), AXES, torch.rand(7, 10) > 0.2, True, periodic=periodic)
    n, encoder = lattice.n_valid, {"kind": "patch", "size": size}
    x, mean = torch.randn(2, 3, n, 1), torch.randn(n, 1)
    results = []
    for crop in (None, {"y": 4, "x": 4}):
        model = model_on(lattice, ALONG_TIME, encoder, crop=crop, overlap=0.5)
        model.scale.set(mean, 2.0)
        y = model(x)
        results.append((y, torch.autograd.grad(y.square().mean(), list(model.parameters()))))
    assert len(model.tiles) >= 12
    torch.testing.assert_close(*results)


def test_tiles_are_blended_when_stepping_too():
    lattice = td.Lattice((2, 8), AXES, time=True, periodic="x")
    model, x = (
        model_on(lattice, {"kind": "gru", "d_model": 8}, crop={"x": 6}),
        torch.randn(1, 3, 16, 1),
    )
    _, state = model.prefill(x[:, :2])
    torch.testing.assert_close(model.step(x[:, 2], state)[0], model(x)[:, 2])


def test_the_viewer_places_a_tile_that_lies_across_the_rings_ends():
    model = model_on(td.Lattice((2, 12), AXES, periodic="x"), crop={"x": 6}, overlap=0.5)
    assert describe(model, None, None)["blocks"][-1] == {
        "start": [0, 9],
        "shape": [2, 6],
        "periodic": [],
    }


def test_a_crop_wraps_only_if_it_spans_the_ring():
    ring = td.Lattice((8, 12), AXES, periodic="x")
    cut, bands = (cut_into_tiles(ring, crop, 0.5, {}) for crop in ({"x": 6}, {"y": 4}))
    assert {tile.lattice.periodic for tile in cut} == {()}
    assert {tile.lattice.periodic for tile in bands} == {("x",)}
    assert cut[-1].cells[:6].tolist() == [9, 10, 11, 0, 1, 2]


@pytest.mark.parametrize("periodic", [(), "x"])
def test_overlapping_tiles_leave_no_seam(periodic):
    """Each tile answers with its own constant, which is as badly as tiles can disagree."""
    lattice, jumps = td.Lattice((1, 96), AXES, periodic=periodic), {}
    for overlap in (0.0, 0.5):
        model = model_on(lattice, crop={"x": 32}, overlap=overlap)
        turns = iter([0.0, 1.0] * 3)
        model.wrappers.append(lambda _, inputs, turns=turns: inputs.values + next(turns))
        y = model(torch.zeros(1, 1, 96, 1)).flatten()
        assert y.min() >= 0 and y.max() == pytest.approx(1, abs=0.01)
        jumps[overlap] = (y - y.roll(1))[not periodic :].abs().max()
    assert jumps[0.0] == 1 and jumps[0.5] < 0.1


def forecaster(**features):
    readout = {"kind": "forecast", "input_len": 4, "horizon": 2}
    lattice, backbone = td.Lattice((4, 4), AXES, time=True), {"kind": "gru", "d_model": 8}
    return model_on(lattice, backbone, readout=readout, **features).train()


@pytest.mark.parametrize("scale", ["stored", "history"])
def test_a_recomputed_rollout_has_the_plain_loops_gradients(scale):
    model = forecaster(scale=scale, centre=True, fill="forward")
    x = torch.randn(2, 4, 16, 1)
    x[:, :, 0], x[:, :, 1], x[:, 2:, 2] = 3.0, torch.nan, torch.nan
    seen = x
    for _ in range(3):
        older = History.of(seen[:, :-4]) if scale == "history" else None
        seen = torch.cat([seen, model(seen[:, -4:], history=older)], 1)
    both = model.rollout(x, 6), seen[:, 4:]
    gradients = [torch.autograd.grad(y.square().mean(), list(model.parameters())) for y in both]
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*gradients)


def test_a_rollout_keeps_no_activations():
    model, kept = forecaster(), {2: 0, 16: 0}
    for steps in kept:

        def pack(x, steps=steps):
            kept[steps] += x.numel()
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model.rollout(torch.randn(2, 4, 16, 1), steps)
    assert kept[16] < kept[2] / 10
