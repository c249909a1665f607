"""``add_norm`` against its reference, on any backend."""

import torch

from td_core.ops.add_norm import Inputs, add_norm
from tests.td_core.ops.cuda.cases import TOLERANCE, assert_agree, cast

# The inputs that a stack gives in each place.
USES = {
    "everything": Inputs._fields,
    "in order": ("x", "y", "weight", "bias"),
    "norm": ("x", "weight", "bias", "slots"),
    "add": ("x", "y", "y_slots"),
    "move": ("y", "mask", "y_slots"),
}


def inputs_for(used, cells, width, dtype=torch.float32, device="cpu"):
    """There are more slots than cells, and y is NaN wherever it must not be read."""
    n_y, n_slots = (cells + 5 * (name in USES[used]) for name in ("y_slots", "slots"))
    mask = torch.rand(cells) < (0.7 if "mask" in USES[used] else 2)
    y_slots = torch.randperm(n_y)[:cells] if n_y > cells else torch.arange(cells)
    y = torch.full((n_y, width), torch.nan)
    y[y_slots[mask]] = torch.randn(int(mask.sum()), width)
    x, slots = 3 + torch.randn(cells, width), torch.randperm(n_slots)[:cells]
    given = Inputs(x, y.to(dtype), *torch.randn(2, width), mask, y_slots, slots)._asdict()
    return Inputs(**{name: given[name].to(device) for name in USES[used]}), n_slots


def check_add_norm(backend, used, cells, width, dtype=torch.float32, device="cpu"):
    inputs, n_slots = inputs_for(used, cells, width, dtype, device)

    def results(backend, inputs, dtype):
        inputs = Inputs(*[None if t is None else t.clone() for t in inputs])
        leaves = [t.requires_grad_() for t in inputs[:4] if t is not None]
        ys = [y for y in add_norm.run(backend, inputs, dtype, n_slots, 1e-5) if y is not None]
        assert ys[-1].dtype == (ys[0].dtype if used == "add" else dtype)
        torch.manual_seed(1)
        grads = [torch.randn(y.shape).bfloat16().to(y) for y in ys]
        return [*ys, *torch.autograd.grad(ys, leaves, grads)]

    exact = results("reference", [cast(t, torch.float64) for t in inputs], torch.float64)
    assert_agree(results(backend, inputs, dtype), exact, TOLERANCE[dtype])
