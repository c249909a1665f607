"""`features.mirror` against flipping each sample by hand."""

import pytest
import torch

import td_core as td
from td_core.lattice.padding import resized
from tests.td_core.pipeline.test_any_size import CONV, model_of

pytestmark = pytest.mark.filterwarnings("ignore:With n_layers")


@pytest.mark.parametrize(
    "encoder, readout, features, sizes",
    [
        (CONV, "pool", {}, [(8, 6)] * 2),
        (CONV, "per_cell", {"padded": True}, [(5, 7), (9, 2)]),
        ("linear", "per_cell", {"block_cells": 13}, [(8, 6)]),
        ("linear", "per_cell", {"crop": {"h": 5}}, [(8, 6)]),
    ],
)
def test_the_answer_is_the_mean_over_mirror_images(encoder, readout, features, sizes, tmp_path):
    parts = (8, 6), "hw", {"kind": "gru"}, encoder, readout
    plain, model = model_of(*parts, **features), model_of(*parts, **features, mirror=["w", "h"])
    model.load_state_dict(plain.state_dict())
    td.save(model, tmp_path / "m.safetensors")
    samples = [torch.randn(1, *size, 2, dtype=torch.float64) for size in sizes]
    batch = torch.cat([resized(x, torch.tensor(sizes).amax(0), torch.nan) for x in samples])
    torch.testing.assert_close(model(batch), plain(batch))  # Training is left alone.

    together, per_cell = td.load(tmp_path / "m.safetensors").eval()(batch), readout == "per_cell"
    for x, y in zip(samples, together.split(1), strict=True):
        views = [plain.eval()(x.flip(f)).flip(f * per_cell) for f in ([], [1], [2], [1, 2])]
        torch.testing.assert_close(resized(y, x.shape[1:3], 0) if per_cell else y, sum(views) / 4)


@pytest.mark.parametrize(
    "lattice, mirror, cause",
    [
        (td.Lattice((2, 3), ["h", "w"], time=True), ["w"], "no time axis"),
        (td.Lattice((2,), ["w"], torch.tensor([True, False])), ["w"], "a dense lattice"),
        (td.Lattice((2,), ["w"]), ["w", "w"], "each axis once"),
        (td.Lattice((2,), ["w"]), ["width"], "axis in features.mirror"),
    ],
)
def test_a_mirror_with_no_meaning_is_refused(lattice, mirror, cause):
    spec = {"model": {"kind": "gru", "d_model": 4, "lattice": lattice}, "readout": "per_cell"}
    with pytest.raises(ValueError, match=cause):
        td.build(spec | {"features": {"mirror": mirror}})
