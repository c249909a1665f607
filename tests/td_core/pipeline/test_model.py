import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from td_core.config import build
from td_core.lattice import Lattice
from tests.td_core.pipeline.whole import (
    COVARIATES,
    FORECAST,
    SPARSE,
    config,
    covariates,
    gappy,
    whole,
)

N = SPARSE.n_valid
PATCH = {"kind": "patch", "size": {"time": 4, "item": 2}}
QUANTILES = {**FORECAST, "quantiles": [0.1, 0.3, 0.5, 0.9]}
SHAPES = [
    ("per_cell", (2, 6, N, 2)),
    ("impute", (2, 6, N, 2)),
    ("pool", (2, 2)),
    ("cross_attention", (2, 2)),
    (FORECAST, (2, 4, N, 2)),
    (QUANTILES, (2, 4, N, 2, 4)),
]
READOUTS = [readout for readout, _ in SHAPES]


@pytest.mark.parametrize("encoder", ["linear", PATCH])
@pytest.mark.parametrize(("readout", "shape"), SHAPES)
def test_dense_and_packed_forms_agree_whatever_absent_cells_hold(encoder, readout, shape):
    model, x = whole(readout, encoder, values=2), gappy(2, 6, N, 2)
    packed, dense = model(x), model(SPARSE.scatter(x, torch.inf))
    assert packed.shape == shape and packed.isfinite().all()
    if len(shape) > 2:
        assert not dense[:, :, ~SPARSE.valid].any()
        dense = dense[:, :, SPARSE.valid]
    assert torch.equal(dense, packed)


@pytest.mark.parametrize("readout", READOUTS)
def test_every_parameter_gets_a_finite_gradient_from_the_first_step(readout):
    options = {"calendar": ["week"], "centre": True, "fill": "forward", **COVARIATES}
    model = build(config(readout, PATCH, **options))
    steps = 6 if isinstance(readout, str) else 10
    x, known = gappy(2, 6, N, 1), covariates(2, steps)
    x[0], known[0] = torch.nan, torch.nan
    model(x, torch.arange(steps) * 86_400, known).square().sum().backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


@pytest.mark.parametrize("readout", READOUTS)
def test_gradcheck(readout):
    lattice = Lattice((2,), time=True)
    model = whole(readout, lattice=lattice, centre=True, fill="interpolate").double()
    x = torch.randn(1, 6, 2, 1, dtype=torch.float64, requires_grad=True)
    gaps = torch.rand_like(x) < 0.3
    assert torch.autograd.gradcheck(
        lambda x: model(x.masked_fill(gaps, torch.nan)), x, fast_mode=True
    )


@pytest.mark.parametrize("readout", ["impute", FORECAST, QUANTILES])
@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_a_change_of_units_changes_the_answer_alike(readout, unit):
    model, x = whole(readout, centre=True), gappy(2, 6, N, 1)
    expected = model(x)
    model.scale.set(3 * unit, unit)
    assert_close(model((x + 3) * unit) / unit - 3, expected, atol=1e-4, rtol=1e-4)


def test_outputs_have_their_own_scale_and_a_minimum_that_training_ignores():
    model, x = whole(outputs=3), gappy(2, 6, N, 1)
    mean = torch.randn(N, 3)
    expected = mean + 10 * model(x)
    model.output_scale.set(mean, 10.0)
    assert_close(model(x), expected)
    floored = whole(minimum=0.0)
    assert floored(x).min() == 0 and floored.train()(x).min() < 0


def test_an_unobserved_value_is_not_a_zero():
    model, x = whole(), torch.zeros(1, 6, N, 1)
    assert (model(x) - model(x / x)).abs().min() > 0


def test_untrained_heads_are_the_seasonal_forecast_and_the_straight_line():
    x = torch.randn(2, 6, N, 1)
    assert_close(build(config(FORECAST, centre=True))(x), x[:, [3, 4, 5, 3]], atol=0.02, rtol=0)
    holed = x.index_fill(1, torch.tensor([2]), torch.nan)
    filled = build(config("impute"))(holed)
    assert_close(filled[:, 2], (x[:, 1] + x[:, 3]) / 2, atol=0.02, rtol=0)
    assert torch.equal(filled[:, 3:], x[:, 3:])


def test_quantiles_never_cross():
    assert (whole(QUANTILES)(100 * gappy(3, 6, N, 1)).diff(dim=-1) >= 0).all()


def test_per_cell_answers_are_causal():
    model, x = whole(fill="forward"), gappy(2, 6, N, 1)
    assert_close(model(x[:, :4]), model(x)[:, :4])


@pytest.mark.parametrize("readout", ["pool", "cross_attention"])
def test_pooling_leaves_out_steps_with_no_observation(readout):
    model, x = whole(readout), torch.randn(2, 6, N, 1)
    padded = torch.cat([x, torch.full_like(x, torch.nan)], 1)
    assert_close(model(padded), model(x))


@pytest.mark.parametrize(
    ("column", "step", "moves"), [(0, 5, True), (0, 6, False), (1, 9, True), (2, 8, True)]
)
@pytest.mark.parametrize("steps", [4, 9])
def test_past_only_covariates_are_read_up_to_the_present_alone(column, step, moves, steps):
    model = whole(FORECAST, fill="interpolate", **COVARIATES)
    x, given = torch.randn(1, 6, N, 1), covariates(1, 6 + steps)
    changed = given.clone()
    changed[:, step:, :, column] = 1 - changed[:, step:, :, column]
    before, after = (model.rollout(x, steps, covariates=c) for c in (given, changed))
    assert torch.equal(before, after) != moves
    before, after = (model(x, covariates=c[:, :10]) for c in (given, changed))
    assert torch.equal(before, after) != moves


def test_the_calendar_repeats_with_its_cycle_at_any_date():
    model, x = whole(FORECAST, calendar=["day", "week"]), torch.randn(1, 6, N, 1)
    times = 3600 * torch.arange(10)
    assert torch.equal(model(x, times), model(x, times[None, :6] + 604_800 * 3000))
    assert not torch.equal(model(x, times), model(x, times + 86_400))
    with pytest.warns(UserWarning, match="without times"):
        assert model(x).isfinite().all()


def test_a_rollout_feeds_the_median_back():
    model = whole(QUANTILES, calendar=["week"], known=["price"])
    x, times, price = gappy(2, 6, N, 1), 86_400 * torch.arange(14), torch.randn(2, 14, N, 1)
    first = model(x, times[:10], price[:, :10])
    second = model(torch.cat([x[:, 4:], first[..., 2]], 1), times[4:], price[:, 4:])
    rolled = model.rollout(x, 7, times[:13], price[:, :13])
    assert_close(rolled, torch.cat([first, second], 1)[:, :7])
    short = model.rollout(SPARSE.scatter(x), 2, times[:8], price[:, :8])
    assert_close(short[:, :, SPARSE.valid], first[:, :2])


def test_a_model_with_no_lattice_is_a_plain_sequence_model():
    model = build({"model": {"kind": "gru", "d_model": 8}, "readout": FORECAST})
    assert model(torch.randn(2, 6, 1)).shape == (2, 4, 1)


@pytest.mark.parametrize("readout", READOUTS)
def test_low_precision_leaves_the_scaling_exact(readout):
    model, x = whole(readout, centre=True), 1001 + gappy(2, 6, N, 1)
    model.scale.set(1001.0, 1.0)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x), expected, atol=0.5, rtol=0)
    assert_close(copy.deepcopy(model).bfloat16()(x), expected, atol=0.5, rtol=0)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)


@pytest.mark.full
@pytest.mark.parametrize("readout", READOUTS)
def test_it_compiles_in_one_graph(readout):
    spec = config(readout, PATCH, centre=True, fill="forward", calendar=["day"], **COVARIATES)
    spec["model"]["kind"] = "transformer"
    steps = 6 if isinstance(readout, str) else 10
    model, inputs = build(spec), (gappy(2, 6, N, 1), torch.arange(steps), covariates(2, steps))
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.ones(2, 6, 5, 3, 1)}, "Axis 'shop' has size 3"),
        ({"values": torch.ones(2, 6, N + 1, 1)}, "shop=3, item=5, features=1.*cells=8"),
        ({"values": torch.ones(2, 6, N, 2)}, "needs 1 features, not 2"),
        ({"values": torch.ones(2, 7, N, 1)}, "'time' of values has 7 steps"),
        ({"values": torch.ones(2, 6, N, 1).numpy()}, "values must be a tensor, not ndarray"),
        ({"times": list(range(10))}, "times must be a tensor"),
        ({"times": torch.ones(2, 10)}, "int64 seconds"),
        ({"times": torch.ones(1, 10).long()}, "2 samples of 10 or 6 steps"),
        ({"covariates": None}, "needs the covariates rain, price, day"),
        ({"covariates": torch.ones(2, 6, N, 3)}, "2 samples of 10 steps"),
        ({"covariates": torch.full((2, 10, N, 3), 2.0)}, "'day' must hold the index"),
    ],
)
def test_wrong_inputs_are_refused_by_name(change, message):
    inputs = {"values": torch.ones(2, 6, N, 1), "covariates": covariates(2, 10)}
    with pytest.raises(ValueError, match=message):
        whole(FORECAST, **COVARIATES)(**inputs | change)


def test_what_a_model_cannot_use_is_refused():
    model, x = whole(lattice=SPARSE.with_time(False)), torch.ones(2, N, 1)
    with pytest.raises(ValueError, match="no covariates"):
        model(x, covariates=x)
    with pytest.raises(ValueError, match="takes no times"):
        model(x, torch.arange(N))
    with pytest.raises(ValueError, match="forecast readout"):
        model.rollout(x, 3)
    with pytest.raises(ValueError, match="positive std"):
        model.scale.set(0.0, 0.0)
    with pytest.raises(ValueError, match="does not broadcast"):
        model.scale.set(torch.zeros(N), 1.0)


def test_times_in_a_finer_unit_than_seconds_are_refused():
    model, seconds = whole(FORECAST, calendar=["week"]), 1_700_000_000 + 86_400 * torch.arange(6)
    assert model(gappy(2, 6, N, 1), seconds).isfinite().all()
    with pytest.raises(ValueError, match="Convert milliseconds"):
        model(gappy(2, 6, N, 1), 1000 * seconds)
