"""The private names of torch that the core uses still do their job, and are used in one place."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from td_core import internals
from tests.private_names import foreign_private_names


def test_what_watches_the_ops_is_noticed():
    seen = []

    def look(x):
        seen.append(
            (internals.in_torch_func(), internals.in_forward_mode(), internals.has_storage(x))
        )
        return x

    look(torch.ones(2))
    torch.vmap(look)(torch.ones(2))
    with forward_ad.dual_level():
        look(torch.ones(2))
    assert seen == [(False, False, True), (True, False, False), (False, True, True)]
    with FlopCounterMode(display=False):
        assert internals.has_dispatch_mode()
    assert not internals.has_dispatch_mode()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_hook_is_noticed(kind):
    layer = nn.Linear(1, 1)
    with getattr(layer, f"register_{kind}_hook")(print):
        assert internals.has_hooks(layer) and not internals.has_global_hooks()
    with nn.modules.module.register_module_forward_hook(print):
        assert internals.has_global_hooks() and not internals.has_hooks(layer)


def test_a_modules_own_dicts_are_reached():
    own, twin = nn.Linear(1, 1), nn.Linear(1, 1)
    internals.share_parameters(own, twin)
    own.bias = nn.Parameter(torch.ones(1))
    own.register_buffer("stored", torch.ones(1))
    own.register_buffer("passing", torch.ones(1), persistent=False)
    internals.buffers_of(own)["passing"] = zero = torch.zeros(1)
    assert twin.bias is internals.parameters_of(own)["bias"] and own.passing is zero
    assert list(internals.stored_buffers(own)) == ["stored"]
    assert internals.uncompiled(torch.compile(own)) is own is internals.uncompiled(own)
    assert internals.n_weights(nn.GRU(1, 1, bidirectional=True)) == 8
    assert Path(internals.LIBRARY).is_file()
    with pytest.raises(RuntimeError, match="no"):
        internals.assert_on_device(zero, "no")


def test_no_other_file_uses_a_private_name_of_torch_or_numba():
    folder = Path(internals.__file__).parent
    own = set(folder.glob("*.py"))
    others = set(folder.parent.rglob("*.py")) - own
    assert {"_buffers", "_has_any_global_hook", "_load_overload"} < foreign_private_names(own)
    of_named_tuples = {"_asdict", "_fields", "_make", "_replace"}
    assert foreign_private_names(others) <= of_named_tuples | {"_td_spec"}  # which is ours
    assert not [file for file in others if re.search(r"numba\.core|_orig_mod", file.read_text())]
