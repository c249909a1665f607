import itertools

import pytest
import torch
from torch import nn

import td_core as td


class Undeclared(nn.Module):
    """Depends on order, position and length, so that padding or a shuffle shows."""

    def forward(self, x):
        return x.cumsum(1) * x.shape[1] + x.flip(1) * torch.arange(x.shape[1])[:, None]


class Causal(nn.Module):
    causal = True

    def forward(self, x):
        return x.cumsum(1).cumsum(1) + torch.arange(x.shape[1])[:, None]


class Masked(nn.Module):
    takes_mask = True

    def forward(self, x, *, mask, causal):
        assert mask.shape == x.shape[:2] and not causal
        return x.cumsum(1) + mask.sum(1)[:, None, None] + mask.cumsum(1)[..., None]


def line_by_line(mixer, x, present, dims, reverse, skip):
    """The specification: ``x`` is (B, *shape, H), and a line runs over ``dims``."""
    ends = list(range(-len(dims), 0))
    cells = torch.arange(present.numel()).view(present.shape).movedim(dims, ends)
    rows, y = x.flatten(0, -2), torch.zeros_like(x).flatten(0, -2)
    for line in cells.flatten(ends[0]).flatten(0, -2):
        line = line.flip(0) if reverse else line
        line = line[present.flatten()[line]] if skip else line
        here = present.flatten()[line][None]
        if here.any():
            extra = {"mask": here, "causal": False} if isinstance(mixer, Masked) else {}
            y[line] = mixer(torch.where(here[..., None], rows[line], 0), **extra)[0]
    return torch.where(present[..., None], y.view(x.shape), 0)


@pytest.mark.parametrize("density", [0.15, 0.6, 1])
@pytest.mark.parametrize("absent", ["zero", "skip"])
@pytest.mark.parametrize(
    "mixer", [Undeclared(), Causal(), Masked()], ids=lambda m: type(m).__name__
)
@pytest.mark.parametrize("method", [td.axial_scan, td.flatten])
def test_lines_are_those_of_a_plain_loop(method, mixer, absent, density):
    lattice = td.Lattice((3, 9, 4), ("a", "b", "c"), torch.rand(3, 9, 4) < density)
    plan = td.ScanPlan.from_list("c+ a- b+ b- c- a+")
    branches = method(mixer, plan, lattice, 2, absent=absent)
    for (step, branch), masked in itertools.product(zip(plan, branches, strict=True), (0, 1)):
        present = lattice.valid & (torch.rand(2, 3, 9, 4) < 1 - 0.4 * masked)
        x = torch.randn(2, 3, 9, 4, 2, dtype=torch.float64, requires_grad=True)
        mask = lattice.gather(present[..., None])[..., 0] if masked else None
        y = branch(lattice.gather(torch.where(present[..., None], x, 0)), mask=mask)
        y = torch.where(present[..., None], lattice.scatter(y), 0)

        slower = [a for a in "cab" if a != step.axis] if method is td.flatten else []
        dims = [1 + lattice.names.index(axis) for axis in (*slower, step.axis)]
        want = line_by_line(mixer, x, present, dims, step.reverse, absent == "skip")
        torch.testing.assert_close(y, want)
        torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), x) for t in (y, want)))


@pytest.mark.parametrize("absent", ["zero", "skip"])
def test_masked_steps_along_time(absent):
    lattice, plan = td.Lattice((3,), time=True), td.ScanPlan.from_list("time+ time-")
    present = torch.rand(2, 6, 3) < 0.6
    x = torch.where(present[..., None], torch.randn(2, 6, 3, 2), 0)
    for step, branch in zip(
        plan, td.axial_scan(Causal(), plan, lattice, 2, absent=absent), strict=True
    ):
        want = line_by_line(Causal(), x, present, [1], step.reverse, absent == "skip")
        torch.testing.assert_close(
            torch.where(present[..., None], branch(x, mask=present), 0), want
        )


def test_an_undeclared_mixer_is_never_shown_the_future():
    with pytest.warns(UserWarning, match="causal = True"):
        model = td.AxialScan(4, 2, mixer=Undeclared)
    x = torch.randn(2, 6, 4)
    torch.testing.assert_close(model(x[:, :3]), model(x)[:, :3])


def test_skipping_pads_little_and_drops_empty_lines():
    lengths = torch.cat([torch.randint(0, 4, (60,)), torch.tensor([200, 190, 50])])
    lattice = td.Lattice((63, 200), valid=torch.arange(200) < lengths[:, None])
    mixer, seen = Causal(), []
    mixer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    td.AxialScan(4, lattice=lattice, mixer=mixer, plan=["dim1"], absent="skip")(
        torch.ones(1, 63, 200, 4)
    )
    assert sum(shape[0] for shape in seen) == lengths.count_nonzero()
    assert sum(shape[0] * shape[1] for shape in seen) <= lattice.n_valid / 0.75 and len(seen) <= 4


def test_a_mixer_that_breaks_the_contract_is_named():
    lattice = td.Lattice((3,))
    for mixer, got in ((nn.GRU(4, 4), "a tuple"), (nn.Linear(4, 1), r"\(2, 3, 1\)")):
        with pytest.raises(ValueError, match=f"{type(mixer).__name__} turned .* into {got}"):
            td.AxialScan(4, 2, lattice, mixer=mixer)(torch.ones(2, 3, 4))
