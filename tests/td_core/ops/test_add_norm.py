import pytest
import torch
import torch.nn.functional as F

from td_core.ops.add_norm import Inputs, add_norm
from tests.td_core.ops.add_norm_cases import USES, check_add_norm, inputs_for
from tests.td_core.ops.cpu.test_kernels import poisoned_and_threaded  # noqa: F401
from tests.td_core.ops.cuda.cases import TOLERANCE, assert_agree, cast


def test_the_reference_is_torchs_layer_norm_of_the_sum():
    x, y, weight, bias = torch.randn(3, 5), torch.randn(4, 5), torch.randn(5), torch.randn(5)
    mask, y_slots, slots = map(torch.tensor, ([True, False, True], [3, 0, 1], [2, 3, 0]))
    inputs = Inputs(x, y, weight, bias, mask, y_slots, slots)
    total, lines = add_norm.run("reference", inputs, torch.float32, 4, 0.1)
    assert torch.equal(total, torch.stack([x[0] + y[3], x[1], x[2] + y[1]]))
    normed, zero = F.layer_norm(total, [5], weight, bias, 0.1), torch.zeros(5)
    torch.testing.assert_close(lines, torch.stack([normed[2], zero, normed[0], zero]))


@pytest.mark.parametrize("used", USES)
@pytest.mark.parametrize(
    ("cells", "width", "dtype"),
    [
        (2, 3, torch.float32),
        (37, 16, torch.float32),
        (23, 53, torch.float32),
        (9, 19, torch.bfloat16),
    ],
    ids=str,
)
def test_the_kernel_equals_the_reference(used, cells, width, dtype):
    check_add_norm("numba", used, cells, width, dtype)


@pytest.mark.parametrize("used", USES)
def test_second_derivatives(used):
    inputs, n_slots = inputs_for(used, 7, 5)
    found = []
    for backend, dtype in (("numba", torch.float32), ("reference", torch.float64)):
        given = Inputs(*[cast(t, dtype) for t in inputs])
        leaves = [t.requires_grad_() for t in given[:4] if t is not None]
        ys = add_norm.run(backend, given, dtype, n_slots, 1e-5)
        loss = sum(y.sin().sum() for y in ys if y is not None)
        slopes = torch.autograd.grad(loss, leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves))
    assert_agree(*found, TOLERANCE[torch.float32])


def test_it_is_registered_with_torch():
    inputs, n_slots = inputs_for("everything", 7, 5)
    inputs = list(inputs._replace(y=inputs.y.nan_to_num()))
    calls = {
        torch.ops.td.add_norm: (inputs, "numba", torch.bfloat16, n_slots, 1e-5),
        torch.ops.td.add_norm_grad: (
            inputs,
            inputs[0],
            inputs[1],
            12,
            torch.bfloat16,
            1e-5,
            "numba",
        ),
    }
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
