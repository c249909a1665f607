import pytest
import torch

from tests.td_core.ops.cuda.cases import INTERPRETED


@pytest.fixture(autouse=True, scope="module")
def quick_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            from tests.td_core.ops.cuda.interpreter import round_as_a_gpu, set_up_once

            set_up_once(patch)
            round_as_a_gpu(patch)
            patch.setattr("td_core.ops.dispatch.trial.LEAST_STEPS", 6)
        yield


@pytest.fixture
def guarded(monkeypatch):
    """Fresh buffers hold NaN, so nothing unwritten passes; and the interpreter checks bounds."""

    def poisoned(allocate):
        def allocate_nan(*args, **options):
            buffer = allocate(*args, **options)
            return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

        return allocate_nan

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    if INTERPRETED:
        from tests.td_core.ops.cuda.interpreter import check_bounds

        check_bounds(monkeypatch)
