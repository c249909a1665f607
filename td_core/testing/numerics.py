"""Checks of gradients, precision, compilation, copies, and learning."""

import copy
import pickle
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from td_core.checkpoint import load, save
from td_core.config import to_config
from td_core.lattice import Lattice
from td_core.testing.case import Case, Skip, require, require_close, with_gradients

# Across three cells, a fresh S4 or S5 passes on only a trace of its input. A small one takes some
# 200 steps to amplify it, and noise on the input or an unbalanced batch would bury it.
LEARNING_STEPS = 500


def gradients(case: Case) -> None:
    """In float64, the gradient of the input and of each parameter matches finite differences."""
    block, x = case.block(), case.input().requires_grad_()
    weights = torch.randn_like(x)

    def loss() -> Tensor:
        return (block(x) * weights).sum()

    leaves = {"the input": x} | {n: p for n, p in block.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(loss(), list(leaves.values()), allow_unused=True)
    for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
        require(grad is not None, f"{name} gets no gradient")
        with torch.no_grad():
            start, direction = leaf.clone(), torch.randn_like(leaf)
            ends = []
            for distance in (1e-6, -1e-6):
                leaf.copy_(start + distance * direction)
                ends.append(loss().item())
            leaf.copy_(start)
        measured, claimed = (ends[0] - ends[1]) / 2e-6, (grad * direction).sum().item()
        problem = f"the gradient of {name} gives a slope of {claimed:.6g} for {measured:.6g}"
        require(abs(measured - claimed) <= 1e-5 + 1e-4 * abs(measured), problem)


def low_precision(case: Case) -> None:
    """Float32 agrees with float64, and bf16 stays finite on inputs scaled by 100."""
    block, x = case.block(), case.input()
    stored = [*block.named_parameters(), *block.named_buffers()]
    for name, value in stored:
        require(not value.is_complex(), f"{name} is complex, which .to(dtype) would truncate")
    exact = block(x)
    require_close(block.float()(x.float()), exact, "float32 differs from float64", 1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        y = block(100 * x.float())
    y.float().square().mean().backward()
    require(y.isfinite().all(), "under bf16 autocast the output is not finite")
    for name, parameter in block.named_parameters():
        finite = parameter.grad is None or parameter.grad.isfinite().all()
        require(finite, f"under bf16 autocast the gradient of {name} is not finite")
    y = block.to(torch.bfloat16)(x.bfloat16())
    require(y.dtype == torch.bfloat16, f"after .to(bfloat16) the output is {y.dtype}")
    require(y.isfinite().all(), "after .to(bfloat16) the output is not finite")


def copies(case: Case) -> None:
    """``deepcopy`` and pickle give an equal block that shares nothing with the first."""
    block, x = case.block(), case.input()
    y, twins = block(x), {"deepcopy": copy.deepcopy(block)}
    is_local = any("<locals>" in type(module).__qualname__ for module in block.modules())
    if not is_local:
        twins["pickle"] = pickle.loads(pickle.dumps(block))
    with torch.no_grad():
        for parameter in block.parameters():
            parameter.zero_()
    for name, twin in twins.items():
        require(torch.equal(twin(x), y), f"the {name} differs, or still uses the first's weights")
    if is_local:
        raise Skip("deepcopy works, but pickle cannot name a class defined inside a function")


def files(case: Case) -> None:
    """``save`` and ``load`` give equal outputs."""
    block, x = case.block(), case.input()
    try:
        to_config(block)
    except ValueError as refusal:
        raise Skip(str(refusal)) from None
    with tempfile.TemporaryDirectory() as folder:
        save(block, Path(folder, "block.safetensors"))
        twin = load(Path(folder, "block.safetensors")).eval()
        require(torch.equal(twin(x), block(x)), "the loaded block gives another output")


def compilation(case: Case) -> None:
    """``torch.compile`` agrees with eager in float32, in one graph unless there is an nn.RNN."""
    block, x = case.block().float(), case.input().float()
    eager = with_gradients(block, x)
    torch.compiler.reset()
    one_graph = not any(isinstance(module, nn.RNNBase) for module in block.modules())
    block.compile(backend=case.compile_backend, fullgraph=one_graph)
    compiled = with_gradients(block, x)
    require_close(compiled.pop("the output"), eager.pop("the output"), "the output differs", 1e-4)
    got, want = (
        torch.cat([grads[name].flatten() for name in eager]) for grads in (compiled, eager)
    )
    require_close(got, want, "the gradients differ", 1e-3)


def learning(case: Case) -> None:
    """The block learns to carry a value from one corner of a 3 x 3 lattice to the opposite one."""
    lattice = Lattice((3, 3), ("a", "b"), time=case.lattice.time)
    block = case.fresh(lattice).float().train()
    parameters = [parameter for parameter in block.parameters() if parameter.requires_grad]
    require(parameters, "it has no parameter that can learn")
    # The head is fixed: one that trained could read the value from a block that never changes.
    head = F.normalize(F.layer_norm(torch.randn(case.d_model), [case.d_model]), dim=0)
    optimiser = torch.optim.Adam(parameters, lr=0.01, betas=(0.9, 0.95))
    background, signal = torch.randn(3, 3, case.d_model), torch.randn(case.d_model)
    balanced = torch.tensor([1.0, -1.0]).repeat(16)

    def error(signs: Tensor) -> Tensor:
        value = signs[:, None] if lattice.time else signs
        x = background.repeat(*value.shape, 1, 1, 1)
        x[..., 0, 0, :] += value[..., None] * signal
        return F.mse_loss(F.layer_norm(block(x)[..., 2, 2, :], [case.d_model]) @ head, value)

    for step in range(1, LEARNING_STEPS + 1):
        optimiser.zero_grad()
        loss = error(balanced)
        require(loss.requires_grad, "no gradient reaches its parameters")
        loss.backward()
        optimiser.step()
        if step % 10 == 0:
            with torch.no_grad():
                remaining = error(torch.randn(256).sign()).item()
            if remaining < 0.25:
                return
    require(False, f"after {step} steps the error is {remaining:.2f}, where guessing gives 1")
