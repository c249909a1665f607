import copy
import pickle

import pytest
import torch
from torch import nn

import td_core as td
from td_core import schema
from tests.td_core.memory.stacks import assert_agree, randomised, results, stack

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers=3")

SPARSE = td.Lattice((2, 3), valid=torch.tensor([[1, 0, 1], [1, 1, 0]]).bool(), time=True)
MODELS = [
    *[(model, None) for model in (td.LSTM, td.GRU, td.TCN, td.S4, td.S4D, td.S5, td.S4ND)],
    *[(model, None) for model in (td.Mamba, td.MambaND, td.Transformer)],
    *[(td.Transformer, method) for method in (td.cafa, td.axial_attention, td.flatten)],
]


@pytest.mark.parametrize(("model", "method"), MODELS)
def test_any_model_and_method_takes_it_and_both_forms_share_a_state_dict(model, method):
    fast, plain = (
        model(8, 3, SPARSE, nd_method=method, memory=td.DepthMemory(2, window=2, reversible=way))
        for way in (True, False)
    )
    plain.load_state_dict(randomised(fast, 0.05).state_dict())
    x = torch.randn(2, 3, 2, 3, 8, dtype=torch.float64)
    got, want = results(fast.double(), x), results(plain.double(), x)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-10)


def test_it_exists_for_valid_cells_only():
    model = td.Transformer(8, 3, SPARSE, memory={"window": 2})
    seen = []
    model.stack.memory.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    x = torch.randn(2, 3, 2, 3, 8)
    poisoned = torch.where(SPARSE.valid[..., None], x, torch.nan)
    torch.testing.assert_close(results(model, poisoned), results(model, x), rtol=0, atol=0)
    assert seen[0] == (2, 3, 4, 8)


@pytest.mark.parametrize("reversible", [True, False])
def test_cells_that_are_masked_or_zero_leave_finite_gradients(reversible):
    model = td.Stack([nn.Linear(4, 4)], 4, memory=td.DepthMemory(reversible=reversible))
    x, mask = torch.randn(3, 4), torch.tensor([True, False, True])
    x[0], x[1] = 0, torch.nan
    got = results(model, x, lambda x: model(x, mask))
    assert all(t.isfinite().all() for t in got) and not got[0][1].any()


def test_cells_never_interact():
    model, x = stack(), torch.randn(20, 6)
    other = x.clone()
    other[3] = torch.nan
    rest = torch.arange(20) != 3
    (y, dx, *_), (y_other, dx_other, *_) = results(model, x), results(model, other)
    assert torch.equal(y[rest], y_other[rest]) and torch.equal(dx[rest], dx_other[rest])


def test_stepping_through_time_equals_forward():
    model = td.GRU(8, 3, SPARSE, memory={"window": 2})
    x = torch.randn(2, 3, 2, 3, 8)
    _, state = model.prefill(x[:, :2])
    torch.testing.assert_close(model.step(x[:, 2], state)[0], model(x)[:, 2])


def test_it_survives_a_config_a_file_and_copying(tmp_path):
    options = {"key_dim": 4, "groups": 2, "window": 3, "rule": "delta", "reversible": True}
    options["zero_init"] = False
    model = td.build({"model": {"kind": "gru", "d_model": 8, "memory": options}})
    assert model.memory == td.DepthMemory(**options)
    assert schema.describe("model", model)["memory"] == options
    td.save(model, tmp_path / "model.safetensors")
    x = torch.randn(2, 3, 8)
    loaded = td.load(tmp_path / "model.safetensors")
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), model(x))


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        ({"windw": 2}, "memory.windw. Did you mean 'window'"),
        ({"window": 0}, "window must be a whole number of at least 1"),
        ({"key_dim": 2.5}, "memory.key_dim must be a whole number"),
        ({"groups": 3}, "groups=3 must divide d_model=8"),
        ({"rule": "hebb"}, "memory.rule cannot be 'hebb'"),
        ({"reversible": "no"}, "memory.reversible must be true or false"),
        ({"zero_init": 1}, "memory.zero_init must be true or false"),
        (True, "memory must be a mapping"),
    ],
)
def test_bad_options_are_named(memory, message):
    with pytest.raises(ValueError, match=message):
        td.GRU(8, memory=memory)


def test_a_call_that_does_not_fit_is_refused():
    memory = td.DepthMemory().build(4, 2)
    for x, count in ((torch.zeros(1, 4), 3), (torch.zeros(1, 8), 2)):
        with pytest.raises(ValueError, match="built for 2 sublayers of width 4"):
            memory(x, [torch.sin] * count)
    with pytest.raises(ValueError, match="float64"):
        memory(torch.zeros(1, 4).double(), [torch.sin] * 2)


@pytest.mark.parametrize(("width", "groups"), [(8, 1), (127, 1), (256, 4), (200, 2), (259, 1)])
def test_default_groups_divide_the_width(width, groups):
    assert td.DepthMemory().build(width, 1).gamma.shape == (2, groups)


@pytest.mark.parametrize("depth", [1, 95, 1000])
def test_lambda_starts_near_one_and_its_product_has_a_floor(depth):
    memory = td.DepthMemory().build(2, depth)
    lam = memory.weights().lam
    assert lam.max() < 1 and lam.min() >= 0.99 - 1e-6
    assert depth > 95 or lam.max() <= 0.99 + 1e-6
    nn.init.constant_(memory.lambda_logit, -1e4)
    assert memory.double().weights().lam.prod().item() == pytest.approx(1e-4)


def test_only_matrices_are_left_to_weight_decay():
    model = stack()
    spared = td.optimizer_settings(model)
    decayed = {name for name, _ in model.memory.named_parameters("memory")} - set(spared)
    assert decayed == {"memory.w1", "memory.w2", "memory.wg"}


@pytest.mark.parametrize("shape", [(6,), (0, 6), (2, 1, 3, 6)])
def test_any_leading_shape(shape):
    x = torch.randn(shape)
    got, want = results(stack(), x), results(stack(reversible=False), x)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def test_strided_inputs_and_sublayer_outputs():
    memory, x = stack(2).memory, torch.randn(6, 4, 3).permute(2, 1, 0)
    sublayers = [lambda h: h.mT.contiguous().sin().mT, lambda h: h.mean(0).expand_as(h)]
    got = results(memory, x, lambda x: memory(x, sublayers))
    with td.use_backend("reference"):
        assert_agree(got, results(memory, x, lambda x: memory(x, sublayers)))
