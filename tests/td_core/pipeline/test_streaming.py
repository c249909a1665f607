import pytest
import torch
from torch.testing import assert_close

import td_core as td

LATTICE = td.Lattice((2, 2), ("row", "column"), [[True, False], [True, True]], time=True)
COLUMNS = {"values": 2, "past": ["rain"], "known": ["day"], "categories": {"day": ["a", "b"]}}


def build(features, encoder="linear", readout="per_cell"):
    backbone = {"kind": "transformer", "d_model": 8, "n_layers": 3, "lattice": LATTICE}
    config = {"model": backbone, "encoder": encoder, "readout": readout, "features": features}
    return td.build(config).eval()


@pytest.mark.parametrize(
    ("features", "encoder"),
    [
        ({}, "linear"),
        ({"fill": "forward"}, {"kind": "patch", "size": {"column": 2}}),
        ({"fill": "forward", "block_cells": 2}, "linear"),
    ],
)
@pytest.mark.parametrize("known", [0, 2])
def test_steps_equal_the_full_pass_through_gaps(features, encoder, known):
    model = build({**COLUMNS, "calendar": ["day"], **features}, encoder)
    model.scale.set(torch.randn(3, 4), 1 + torch.rand(3, 4))
    values, covariates = torch.randn(2, 3, 6, 2, 2, 2)
    covariates[..., 1] = covariates[..., 1] > 0
    for x in (values, covariates):
        x[torch.rand(x.shape) < 0.5] = torch.nan
    times = 5000 * torch.arange(6)
    whole, state = model(values, times, covariates), None
    if known:
        first, state = model.prefill(values[:, :known], times[:known], covariates[:, :known])
        assert_close(first, whole[:, :known])
    for t in range(known, 6):
        y, state = model.step(values[:, t], state, times[t], covariates[:, t])
        assert_close(y, whole[:, t])
    with pytest.raises(ValueError, match="This state is"):
        model.step(values[:1, 0], state, times[0], covariates[:1, 0])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (({"centre": True},), "features.centre"),
        (({"scale": "history"},), "features.scale"),
        (({"fill": "interpolate"},), "reads later steps"),
        (({}, {"kind": "patch", "size": {"time": 2}}), "span several steps"),
        (({}, "linear", "pool"), "PoolReadout, reads a whole window"),
    ],
)
def test_a_model_whose_inputs_are_not_causal_says_why(parts, cause):
    with pytest.raises(ValueError, match=f"cannot step.*{cause}"):
        build(*parts).step(torch.zeros(1, 2, 2, 1))
