"""Checks of where information may flow: axes, absent cells and time."""

import copy
import dataclasses
import inspect
import math
from typing import Any

import torch
from torch import Tensor

from td_core.compose.scan import LineScan, TimeScan
from td_core.lattice import TIME, Lattice
from td_core.models.backbone import Backbone
from td_core.models.stepping import CannotStep
from td_core.plan import ScanPlan
from td_core.testing.case import (
    STEPS,
    Case,
    Failure,
    Skip,
    require,
    require_close,
    seed,
    with_gradients,
)


def shapes(case: Case) -> None:
    """The output is shaped like the input, samples stay apart, and wrong sizes are refused."""
    block, x, lattice = case.block(), case.input(), case.lattice
    with torch.no_grad():
        y = block(x)
        require(y.shape == x.shape, f"{tuple(x.shape)} became {tuple(y.shape)}")
        require_close(block(x[:1]), y[:1], "a sample's output depends on the rest of the batch")
        if isinstance(block, Backbone) and block.lattice is None:
            return  # It takes its sizes from the input.
        if isinstance(block, Backbone):
            require_close(block(lattice.gather(x)), lattice.gather(y), "the packed form differs")
        for dim, (name, size) in enumerate(zip(lattice.names, lattice.shape, strict=True)):
            # At rank 1, a line of n_valid cells is the packed form.
            for wrong in {1, size + 1} - {size, lattice.n_valid if lattice.rank == 1 else size}:
                sizes = list(x.shape)
                sizes[1 + lattice.time + dim] = wrong
                try:
                    block(x.new_zeros(sizes))
                except (ValueError, RuntimeError, IndexError) as error:
                    require(name in str(error), f"a wrong size of {name!r} gives: {error}")
                else:
                    raise Failure(f"axis {name!r} has size {size}, and {wrong} is accepted")


def absent_cells(case: Case) -> None:
    """Absent cells come out as zero, and what is in them changes nothing, bit for bit."""
    if case.lattice.is_dense:
        raise Skip("needs a sparse lattice")
    _require_inert(case.block(), case.input(), case.lattice.mask())


def masked_cells(case: Case) -> None:
    """The same for cells that ``mask=`` removes per sample and step."""
    block, x = case.block(), case.input()
    if "mask" not in inspect.signature(block.forward).parameters:
        raise Skip("forward takes no mask")
    mask = torch.rand(x.shape[:-1]) < 0.7
    mask[0] = False
    _require_inert(block, x, mask[..., None] & case.lattice.mask(), mask=mask)


def _require_inert(block: Any, x: Tensor, present: Tensor, **options: Any) -> None:
    clean = with_gradients(block, torch.where(present, x, 0), **options)
    require(not torch.where(present, 0, clean["the output"]).any(), "absent cells are not zero")
    for name, junk in (("noise", 100 * x), ("NaN", math.nan), ("inf", math.inf)):
        dirty = with_gradients(block, torch.where(present, x, junk), **options)
        for what, value in clean.items():
            require(torch.equal(dirty[what], value), f"{name} in absent cells changes {what}")


def padding(case: Case) -> None:
    """A sample that is padded at the ends of its axes gets the answer that it has alone."""
    block, x, lattice = case.block(), case.input(), case.lattice
    if "padded" not in inspect.signature(block.forward).parameters or not lattice.is_dense:
        raise Skip("needs a dense lattice, and a forward that takes padded")
    sizes = [max(1, size - 1 - axis % 2) for axis, size in enumerate(x.shape[1:-1])]
    own, mask = (slice(1), *map(slice, sizes)), torch.ones(x.shape[:-1], dtype=torch.bool)
    mask[0] = False
    mask[own] = True
    try:
        y = block(x, mask=mask, padded=True)
    except ValueError as refusal:
        raise Skip(str(refusal)) from None
    twin = case.block(Lattice(sizes[lattice.time :], lattice.names, time=lattice.time))
    twin.load_state_dict(block.state_dict())
    require_close(y[own], twin(x[own]), "padding changes a sample's output")
    require_close(y[1:], block(x[1:]), "a sample's padding changes another's output")


def inserted_cells(case: Case) -> None:
    """With ``absent="skip"``, putting absent cells between the others changes nothing."""
    block, lattice = case.block(), case.lattice
    if getattr(block, "absent", None) != "skip" or not lattice.rank:
        raise Skip("needs absent='skip' and a lattice axis")
    if getattr(block, "stages", None) or getattr(block, "local_conv", 0):
        raise Skip("stages and local_conv go by position, whatever the sweeps skip")
    shape = [2 * size + 1 for size in lattice.shape]
    spread = Lattice.from_coords(2 * lattice.coords + 1, shape, lattice.names, lattice.time)
    twin, x = case.block(spread), case.input()
    twin.load_state_dict(block.state_dict())
    got = spread.gather(twin(spread.scatter(lattice.gather(x))))
    require_close(got, lattice.gather(block(x)), "inserting absent cells changes the output")


def permuted_axes(case: Case) -> None:
    """Storing the axes in another order, under the same plan, permutes the output."""
    block, lattice = case.block(), case.lattice
    if lattice.rank < 2:
        raise Skip("needs two lattice axes")
    order = [*range(1, lattice.rank), 0]
    shape, names = [lattice.shape[i] for i in order], [lattice.names[i] for i in order]
    other = Lattice(shape, names, lattice.valid.permute(order), lattice.time)
    twin, plan = case.block(other), getattr(block, "plan", None)
    if isinstance(block, Backbone) and block.lattice is not None:
        if twin.plan != plan:
            twin = dataclasses.replace(block, lattice=other).double().eval()
    elif not isinstance(plan, ScanPlan) or twin.plan != plan or isinstance(block, Backbone):
        raise Skip("the block has no `plan` that stays the same when the axes are reordered")
    twin.load_state_dict(block.state_dict())
    x, lead = case.input(), 1 + lattice.time
    dims = [*range(lead), *(lead + i for i in order), -1]
    require_close(twin(x.permute(dims)), block(x).permute(dims), "the axes' order matters")


def causal_time(case: Case) -> None:
    """``f(x[:, :t])`` equals ``f(x)[:, :t]``."""
    if not case.lattice.time:
        raise Skip("needs a time axis")
    block, x = case.block(), case.input()
    if isinstance(block, Backbone):
        sweeps = [sweep for layer in block.sweeps() for sweep in layer]
        if any(sweep.axes == (TIME,) and sweep.direction != 1 for sweep in sweeps):
            raise Skip("the model is asked to sweep time in reverse")
    with torch.no_grad():
        y = block(x)
        for t in (1, 2, STEPS - 1):
            require_close(block(x[:, :t]), y[:, :t], f"later steps change the first {t}")
        # Batch statistics leak in training alone. One shape and seed give dropout the same draws.
        past, stored = [], copy.deepcopy(block.state_dict())
        for future in (x[:, 2:], case.input()[:, 2:]):
            block.load_state_dict(stored)
            seed()
            past.append(block.train()(torch.cat([x[:, :2], future], 1))[:, :2])
        require_close(past[0], past[1], "in training mode, later steps change the first 2")


def receptive_field(case: Case) -> None:
    """``receptive_field`` covers the Jacobian, and equals it for scans of the built-in mixers."""
    block, lattice = case.block(), case.lattice
    if not hasattr(block, "receptive_field"):
        raise Skip("the block has no receptive_field")
    options: dict[str, Any] = {}
    exact = False
    if isinstance(block, Backbone):
        options = {"n_steps": STEPS if lattice.time else None}
        options["shape"] = lattice.shape if block.lattice is None else None
        exact = all(
            isinstance(b, LineScan | TimeScan) and type(b.mixer).__module__.startswith("td_core.")
            for b in block.stack.branches
        )
    x = case.input(batch=1).requires_grad_()
    y = block(x)
    for t, position in ((STEPS - 1, 0), (2, lattice.n_valid // 2), (0, lattice.n_valid - 1)):
        cell = (*[t] * lattice.time, *lattice.coords[position].tolist())
        (grad,) = torch.autograd.grad(
            y[0][cell], x, torch.randn_like(y[0][cell]), retain_graph=True
        )
        influence = grad[0].abs().amax(-1)
        field = block.receptive_field(cell, **options)
        claimed = torch.zeros_like(influence, dtype=torch.bool)
        claimed[: len(field)] = field
        # An FFT leaves rounding noise where the exact derivative is zero.
        shown = influence > 1e-13 * influence.max()
        require(not (shown & ~claimed).any(), f"a cell outside the field of {cell} influences it")
        require(not exact or (influence[claimed] > 0).all(), f"the field of {cell} is too wide")


def stepping(case: Case) -> None:
    """Steps, from the start or after ``prefill``, equal the full pass."""
    block, x = case.block(), case.input()
    if not case.lattice.time or not hasattr(block, "step"):
        raise Skip("needs a time axis and a step method")
    with torch.no_grad():
        y = block(x)
        try:
            block.step(x[:, 0], None)
        except ValueError as refusal:
            if isinstance(block, Backbone) and not isinstance(refusal, CannotStep):
                raise  # It says that it steps, and its step is broken.
            raise Skip(str(refusal)) from None
        starts = [(0, None)]
        if hasattr(block, "prefill"):
            history, state = block.prefill(x[:, :3])
            require_close(history, y[:, :3], "prefill differs from the full pass")
            starts.append((3, state))
        for start, state in starts:
            for t in range(start, STEPS):
                y_t, state = block.step(x[:, t], state)
                require_close(y_t, y[:, t], f"step {t}, starting at {start}, differs")


def any_size(case: Case) -> None:
    """No parameter's shape depends on an axis's size."""
    lattice = case.lattice
    if not lattice.rank:
        raise Skip("needs a lattice axis")
    larger = Lattice([size + 2 for size in lattice.shape], lattice.names, time=lattice.time)
    ours, theirs = (
        {name: tuple(value.shape) for name, value in case.fresh(cells).named_parameters()}
        for cells in (lattice, larger)
    )
    for name in {*ours, *theirs}:
        problem = f"{name} is {ours.get(name)} here and {theirs.get(name)} on {larger}"
        require(ours.get(name) == theirs.get(name), problem)
