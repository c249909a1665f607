"""Small backbones that between them use every mixer, method and kind of depth memory."""

import torch

import td_core as td
from tests.td_core.models.family import MODELS, factory

# Lines of 3, 1 and 1 cells along either axis: two batches on a CPU, once FREE_SLOTS is 0.
RAGGED = td.Lattice((3, 3), valid=torch.arange(3) < torch.tensor([3, 1, 1])[:, None])
_MEMORIES = {"rls": {"window": 2}, "delta": {"rule": "delta"}, "stored": {"reversible": False}}
_OTHERS = ["tcn-flatten-zero", "tcn-axial_attention-skip", "tcn-cafa-zero"]
_BRIEF = {"n_layers": 3, "plan": ["time+", "dim0+", "dim1-"]}

BACKBONES = {
    **{name: factory(f"{name}-axial_scan-skip", **_BRIEF) for name in MODELS},
    **{member: factory(member, **_BRIEF) for member in _OTHERS},
    "s4_nd": factory("s4_nd"),
    **{
        f"memory-{name}": factory("tcn-axial_scan-zero", memory=options, **_BRIEF)
        for name, options in _MEMORIES.items()
    },
}
