"""The page, ``receptive_field`` and real gradients, on the built-in forecaster and in blocks."""

from dataclasses import replace

import pytest
import torch

import td_core as td
from td_core.viz.scene import describe
from tests.td_core.viz.support import LABELS, SHOPS, holed, scene_in, slow, texts, type_cell

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")

TRACE = """([cell, step]) => {
  viewer.choose(cell, step);
  return [[...viewer.time.depths], [...viewer.lattice.depths]];
}"""


def builtin(lattice=SHOPS, input_len=6, horizon=3, seasons=(3,), name="builtin-1", **features):
    features = {"values": ["units", "price"]} | features
    return td.load_builtin(
        lattice, input_len, horizon, seasons=seasons, features=features, name=name
    )


def influence(run, x, where):
    """Booleans like ``x[0]`` less its features: where the output at ``where`` has a gradient."""
    x = x.double().requires_grad_()
    y = run.double()(x)[0][where]
    return torch.autograd.grad(y, x, torch.randn_like(y))[0][0].abs().amax(-1) > 0


@pytest.mark.parametrize(
    ("lattice", "block_cells"),
    [
        slow(td.Lattice((2, 3)), 32),
        slow(SHOPS, 32),
        (holed((3, 4, 3), 0.7), 9),
        slow(td.Lattice(()), 32),
    ],
)
def test_the_builtin_forecaster(view, lattice, block_cells):
    model = builtin(lattice, block_cells=block_cells)
    page, cycles, phases, targets = view(model), 3, 3, 2
    for number, (cycle, phase) in [(0, (2, 0)), (len(model.blocks) - 1, (1, 1))]:
        backbone = (model.block(number) if len(model.blocks) > 1 else model).backbone
        series = (model.blocks[number][:, None] * targets + torch.arange(targets)).flatten()
        own = len(series) // 2
        token = own * phases + phase
        in_time, in_cells = map(
            torch.tensor, page.evaluate(TRACE, [int(series[own]), cycle * phases + phase])
        )
        assert (in_cells <= 6).sum() == (in_cells[series] <= 6).sum()
        depths = torch.maximum(in_time.view(cycles, 1, phases), in_cells[series, None]).flatten(1)
        cell = [cycle, *backbone.lattice.coords[token].tolist()]
        for k in range(1, 7):
            field = backbone.receptive_field(cell, n_layers=k, n_steps=cycles, packed=True)
            first_layers = replace(backbone, d_model=8, n_layers=k)
            x = torch.randn(1, cycles, backbone.lattice.n_valid, 8)
            assert torch.equal(field, influence(first_layers, x, (cycle, token))), (cell, k)
            assert torch.equal(field, depths <= k), (cell, k)


@pytest.mark.parametrize(("method", "periodic"), [("axial_scan", "dim1"), slow("flatten", ())])
def test_nothing_crosses_between_blocks(view, method, periodic):
    lattice = holed((6, 7), 0.8, periodic=periodic)
    backbone = {"kind": "tcn", "d_model": 8, "n_layers": 4, "lattice": lattice, "nd_method": method}
    backbone |= {"levels": 1, "kernel_size": 3}
    model = td.build({"model": backbone, "readout": "per_cell", "features": {"block_cells": 12}})
    page = view(model)
    for cell in range(0, lattice.n_valid, 6):
        depths = torch.tensor(page.evaluate(TRACE, [cell, 0])[1])
        reached = influence(model, torch.randn(1, lattice.n_valid, 1), cell)
        assert torch.equal(depths <= 4, reached), cell
    type_cell(page, [str(at) for at in lattice.coords[0].tolist()], "source")
    assert page.inner_text("#influence").endswith("they are run in different blocks.")
    assert f"{len(model.blocks)} blocks of at most 12" in page.inner_text("#notes")


@pytest.mark.parametrize(
    ("crop", "patch"), [({"dim0": 4, "dim1": 8}, 2), slow({"dim1": 5}, 1), slow({"dim0": 4}, 2)]
)
def test_an_output_sees_into_every_tile_that_holds_it(view, crop, patch):
    lattice = holed((7, 12), 0.8, periodic="dim1")
    backbone = {"kind": "tcn", "d_model": 8, "n_layers": 3, "lattice": lattice}
    backbone |= {"levels": 1, "kernel_size": 2}
    encoder = {"kind": "patch", "size": dict.fromkeys(lattice.names, patch)}
    parts = {"encoder": encoder, "readout": "per_cell", "features": {"crop": crop}}
    model = td.build({"model": backbone, **parts})
    page, tokens = view(model), model.backbone.lattice.locate(lattice.coords // patch)
    for cell in range(0, lattice.n_valid, 11):
        depths = torch.tensor(page.evaluate(TRACE, [int(tokens[cell]), 0])[1])
        reached = influence(model, torch.randn(1, lattice.n_valid, 1), cell)
        assert torch.equal(depths[tokens] <= 3, reached), cell


@pytest.mark.full
def test_the_page_of_the_builtin_forecaster(view):
    page = view(builtin())
    assert texts(page, "#cell .name") == ["time", "(phase)", "store", "item", "(target)"]
    assert texts(page, ".panel h3 b") == ["units", "price"]
    assert texts(page, "#lattice .panel:first-child .ticks.down span") == LABELS["store"]
    assert texts(page, "#layers bdi")[:3] == [
        "time \xd7 (phase)",
        "time",
        "store + item + (target)",
    ]
    assert texts(page, "#warnings li") == []
    assert "cycles of 3 steps, each in 3 phases. The forecast begins at 2." in (
        page.inner_text("#notes")
    )
    type_cell(page, ["1", "0", "south", "rye", "units"])
    assert page.inner_text("#answer").endswith("7 of 20 cells, at 4 of 9 tokens in time")
    for words, verdict in [
        (["0", "2", "west", "rye", "units"], "from layer 3 on"),
        (["", "2", "south", "rye", "units"], "from layer 1 on"),
        (["1", "1", "south", "rye", "units"], "never"),
        (["", "", "west", "oat", "units"], "never"),
    ]:
        type_cell(page, words, "source")
        assert texts(page, "#influence strong") == [verdict]
    assert page.inner_text("#influence").endswith("in the backbone.")


@pytest.mark.parametrize(
    ("input_len", "horizon", "seasons"),
    [(10, 3, [7]), (400, 30, [24, 168]), (200, 14, [7]), (300, 100, []), (20, 5, [])],
)
@pytest.mark.parametrize("name", ["builtin-1", "builtin-2"])
def test_time_is_as_long_as_the_backbone_sees_it(input_len, horizon, seasons, name):
    model, shapes = builtin(td.Lattice((1,)), input_len, horizon, seasons, name), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    model(torch.rand(1, input_len, 1, 2))
    scene = describe(model, None, None)
    assert shapes[0][1:3] == (scene["steps"], 2 * (scene["inner"] or {"size": 1})["size"])


def test_the_bare_weights_take_any_shape(tmp_path):
    alone = scene_in(td.viz.show("builtin", tmp_path / "a.html", open=False))
    assert any("for one series" in note for note in alone["notes"])
    grid = scene_in(td.viz.show("builtin-2", tmp_path / "b.html", open=False, shape=(8, 5)))
    assert [axis["size"] for axis in grid["axes"]] == [8, 5, 1]
    assert [block["shape"] for block in grid["blocks"]] == [[4, 5, 1]] * 2
    assert grid["facts"][0] == alone["facts"][0]
    with pytest.raises(ValueError, match="its own lattice"):
        describe(builtin(), (8, 5), None)
