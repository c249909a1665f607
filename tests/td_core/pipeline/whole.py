"""Small whole models for tests."""

import torch

from td_core.config import build
from td_core.lattice import Lattice

VALID = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]]).bool()
SPARSE = Lattice((3, 5), ("shop", "item"), VALID, True, {"shop": ["007", "NA", "=1+1"]})
FORECAST = {"kind": "forecast", "input_len": 6, "horizon": 4, "season": 3}
COVARIATES = {"past": ["rain"], "known": ["price", "day"], "categories": {"day": ["work", "off"]}}


def randomised(model):
    """Heads start near zero, and would hide what feeds them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def config(readout="per_cell", encoder="linear", lattice=SPARSE, **features):
    backbone = {"kind": "gru", "d_model": 8, "n_layers": 3, "lattice": lattice}
    backbone["plan"] = {"type": "cyclic", "bidirectional": False}
    return {"model": backbone, "encoder": encoder, "readout": readout, "features": features}


def whole(*parts, **features):
    return randomised(build(config(*parts, **features))).eval()


def gappy(*shape):
    x = torch.randn(*shape)
    return x.masked_fill(torch.rand(*shape) < 0.25, torch.nan)


def covariates(batch, steps):
    x = torch.randn(batch, steps, SPARSE.n_valid, 3)
    x[..., 2] = x[..., 2] > 0
    return x
