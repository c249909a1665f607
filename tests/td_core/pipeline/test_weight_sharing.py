"""A model that scales each series by its own history, and whose weights fit any lattice."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import td_core as td
from td_core.lattice.partition import cut_into_blocks
from td_core.transforms.scalers import History
from tests.td_core.pipeline.whole import gappy

SHOPS = td.Lattice((2, 3), ("shop", "item"), time=True, labels=[["n", "s"], ["a", "b", "c"]])


def forecaster(lattice=SHOPS, plan=("time+", "shop+", "item-"), **features):
    model = td.build(
        {
            "model": {"kind": "gru", "d_model": 8, "lattice": lattice, "plan": list(plan)},
            "readout": {"kind": "forecast", "input_len": 6, "horizon": 2, "quantiles": [0.1, 0.5]},
            "features": {"scale": "history", "centre": True, "fill": "forward"} | features,
        }
    )
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


@pytest.mark.parametrize("unit", [1e-25, 1.0, 1e25])
def test_a_history_is_the_mean_spread_and_last_value_however_it_is_split(unit):
    x = (unit * (50 + torch.randn(2, 12, 30, 2))).where(torch.rand(2, 12, 30, 2) < 0.3, torch.nan)
    mean = x.double().nanmean(1, keepdim=True)
    std = (x - mean).square().nanmean(1).sqrt()
    last = torch.zeros_like(std)
    for step in x.unbind(1):
        last = torch.where(step.isnan(), last, step)
    deficit = (-x.double()).nan_to_num().relu().amax(1)
    for cut in (0, 5, 12):
        found = History.of(x[:, :cut]).then(History.of(x[:, cut:]))
        assert found.count.equal((x == x).sum(1).float())
        for ours, plain in zip(found[1:], (mean[:, 0], std, last, deficit), strict=True):
            assert_close(ours.double() / unit, plain.nan_to_num() / unit, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("centre", [True, False])
def test_scaling_one_series_scales_its_forecast_and_no_other(centre):
    model, x = forecaster(centre=centre), torch.rand(2, 20, 6, 1)
    factor = torch.ones(6, 1).index_fill(0, torch.tensor(4), 1000)

    def forecast(x):
        return model(x[:, -6:], history=x[:, :-6])

    assert_close(forecast(x * factor) / factor[..., None], forecast(x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(forecast(x), model(x[:, -6:]))
    assert_close(model(x[:, -6:], history=x[:, :0]), model(x[:, -6:]))


def test_constant_stopped_and_new_series():
    x = torch.tensor([1000.1, 7, 3, 4000, 7, 3])[:, None] + torch.rand(1, 20, 6, 1)
    x[:, :, 0], x[:, 10:, 1], x[:, :, 5] = 1000.1, torch.nan, torch.nan
    y = forecaster()(x[:, -6:], history=x[:, :-6])[0, :, :, 0]
    assert (y[:, 0] == x[0, 0, 0]).all()
    assert_close(y[:, 1, 1], x[0, 9, 1].expand(2))
    assert (y[:, 1, 0] < y[:, 1, 1]).all()
    assert y[:, 5].isfinite().all() and y[:, 5].min() > 0


def test_a_series_with_no_history_follows_the_line_that_agrees():
    lattice = td.Lattice((8, 3), ("shop", "item"), time=True)
    x = torch.tensor([5.0, 100, 900]).expand(1, 6, 8, 3).clone()[..., None]
    x[:, :, 0, 0] = torch.nan
    y = forecaster(lattice)(x)[0, 0, ..., 0, 1]
    assert y[0, 0] < 60 and y[1:].equal(x[0, 0, 1:, :, 0])  # the shop's other items average 500


def test_a_rollout_carries_the_history_along():
    model, x, price = forecaster(known=["price"]), torch.rand(1, 15, 6, 1), torch.rand(1, 19, 6, 1)

    def inputs(x, steps):
        n = x.shape[1] - 6
        older = torch.cat([x[:, :n], price[:, :n]], -1)
        return {"covariates": price[:, n : n + 6 + steps], "history": older}

    rolled = model.rollout(x[:, -6:], 4, **inputs(x, 4))
    longer = torch.cat([x, rolled[:, :2, ..., 1]], 1)
    assert_close(rolled[:, 2:], model(longer[:, -6:], **inputs(longer, 2)), rtol=1e-4, atol=1e-4)


def test_on_keeps_known_labels_vectors_and_gives_new_ones_the_default(tmp_path):
    model, x = forecaster(plan=["time+"]), torch.rand(1, 6, 2, 3, 1)
    labels = {"item": ["c", "new", "a"], "shop": ["s"]}
    moved = model.on(td.Lattice((3, 1), ("item", "shop"), labels=labels))
    given = x[:, :, 1, [2, 1, 0], None]
    assert_close(moved(given)[:, :, [0, 2], 0], model(x)[:, :, 1, [2, 0]])
    assert not torch.allclose(moved(given)[:, :, 1, 0], model(x)[:, :, 1, 1])
    model.encoder.hidden_labels = torch.arange(5) == 3  # the item b
    assert_close(moved(given)[:, :, 1, 0], model(x)[:, :, 1, 1])

    td.save(moved, tmp_path / "moved.safetensors")
    back = td.load(tmp_path / "moved.safetensors").on(SHOPS)
    assert_close(back.state_dict(), model.state_dict())
    assert not {*map(id, moved.parameters())} & {*map(id, model.parameters())}
    with pytest.raises(ValueError, match="not their names"):
        model.on(td.Lattice((2, 3)))


def test_a_stored_scale_moves_to_known_cells_and_is_never_borrowed():
    model, x = forecaster(plan=["time+"], scale="stored"), torch.rand(1, 6, 2, 3, 1)
    larger = td.Lattice((2, 4), SHOPS.names, labels=[["n", "s"], list("abcd")])
    model.scale.set(3.0, 2.0)
    assert (model.on(larger).scale.std == 2).all()
    model.scale.set(torch.rand(6, 1), 1 + torch.rand(6, 1))
    subset = model.on(SHOPS.sliced(item=["c", "a"]))
    assert_close(subset(x[..., [2, 0], :]), model(x)[:, :, :, [2, 0]])
    with pytest.raises(ValueError, match="none for the lattice's 2 new"):
        model.on(larger)
    with pytest.raises(ValueError, match="takes no history"):
        model(x, history=x)
    with pytest.raises(ValueError, match="stores no scale"):
        forecaster().scale.set(0.0, 1.0)


def test_static_covariates_follow_their_cells():
    static = {"static": ["kind", "size"], "categories": {"kind": ["x", "y"]}}
    model, x = forecaster(plan=["time+"], **static), torch.rand(1, 6, 6, 1)
    before = model(x)
    model.set_static(torch.tensor([[0, 1.5], [1, 2.5], [1, 9.0]]).repeat(2, 1))
    assert not torch.allclose(model(x), before)
    other = td.Lattice((1, 2), SHOPS.names, labels=[["s"], ["c", "new"]])
    moved = model.on(other, torch.tensor([[torch.nan, torch.nan], [0, 4.0]]))
    assert moved.inputs.static.values.tolist() == [[1, 9], [0, 4]]


@pytest.mark.parametrize("budget", [1, 7, 50])
@pytest.mark.parametrize("density", [0.2, 1])
def test_blocks_are_boxes_that_hold_each_cell_once(budget, density):
    lattice = td.Lattice((5, 40, 3), valid=torch.rand(5, 40, 3) < density)
    blocks = cut_into_blocks(lattice, budget)
    assert torch.cat(blocks).sort().values.equal(torch.arange(lattice.n_valid))
    assert len(blocks) <= 2 * lattice.n_valid / budget + 1
    for cells in blocks:
        low, high = lattice.coords[cells].aminmax(dim=0)
        inside = ((lattice.coords >= low) & (lattice.coords <= high)).all(1)
        assert len(cells) == inside.sum() <= budget


def test_the_cut_that_stored_models_rely_on_stays_as_it_is():
    blocks = cut_into_blocks(td.Lattice((2, 5)), 4)
    assert [cells.tolist() for cells in blocks] == [[0, 1, 5, 6], [2, 7], [3, 4, 8, 9]]


@pytest.mark.parametrize("scale", ["history", "stored"])
def test_a_model_in_blocks_is_the_same_model_on_each_block(scale, tmp_path):
    labels = [["n", "s"], list("abcdef")]
    lattice = td.Lattice((2, 6), SHOPS.names, [[1] * 6, [1, 1, 1, 1, 0, 1]], True, labels)
    model = forecaster(lattice, block_cells=6, scale=scale)
    if scale == "stored":
        model.scale.set(torch.rand(11, 1), 1 + torch.rand(11, 1))
    x = gappy(2, 6, 2, 6, 1)
    x[:, 0] = 1
    model(x).sum().backward()
    halves = [model.on(lattice.sliced(item=part)) for part in (slice(3), slice(3, 6))]
    answers = [half(part) for half, part in zip(halves, x.chunk(2, 3), strict=True)]
    assert_close(model(x), torch.cat(answers, 3))
    for half in halves:
        half.zero_grad()
    sum(answer.sum() for answer in answers).backward()
    for whole, *parts in zip(*(m.parameters() for m in (model, *halves)), strict=True):
        assert_close(whole.grad, parts[0].grad + parts[1].grad, rtol=1e-4, atol=1e-4)

    td.save(model, tmp_path / "blocks.safetensors")
    twins = td.load(tmp_path / "blocks.safetensors"), pickle.loads(pickle.dumps(model))
    for twin in (*twins, copy.deepcopy(model)):
        assert twin(x).equal(model(x))
    assert_close(model.double()(x.double()).float(), twins[0](x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("shape", "wraps"), [((8, 4), True), ((4, 8), False)])
def test_a_block_wraps_around_a_ring_that_it_spans(shape, wraps):
    globe = td.Lattice(shape, ("lat", "lon"), periodic=["lon"])
    backbone = {"kind": "s4d", "d_model": 4, "d_state": 4, "lattice": globe}
    parts = {"encoder": {"kind": "linear", "embed": False}, "features": {"block_cells": 16}}
    model, x = td.build({"model": backbone, **parts}).eval(), torch.randn(1, *shape, 1)
    assert torch.allclose(model(x.roll(1, 2)), model(x).roll(1, 2), atol=1e-4) == wraps
