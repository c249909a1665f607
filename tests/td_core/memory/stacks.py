"""Small stacks with random parameters, and a way to compare what they compute."""

import torch
from torch import nn

import td_core as td


def randomised(module, std=0.3):
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(std * torch.randn_like(parameter))
    return module


def stack(depth=5, width=6, checkpoint=False, **options):
    """Its parameters depend on the sizes alone."""
    torch.manual_seed(0)
    branches = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    memory = td.DepthMemory(**{"key_dim": 3, "groups": 2, "window": 2, **options})
    return randomised(td.Stack(branches, width, memory=memory, checkpoint=checkpoint))


def results(model, x, call=None):
    """The output, and the gradients of the input and of each trainable parameter."""
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    trained = [p for p in model.parameters() if p.requires_grad]
    return [y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *trained])]


def assert_agree(got, want, tolerance=1e-4):
    for i, (a, b) in enumerate(zip(got, want, strict=True)):
        assert a.shape == b.shape and a.dtype == b.dtype
        assert (a - b).abs().max() <= tolerance * b.abs().max(), f"tensor {i}"
