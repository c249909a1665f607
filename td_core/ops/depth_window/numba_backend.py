"""The five kernels of ``torch_backend`` for CPUs. Each reads and writes its tensors once."""

from td_core.ops.depth_window.numba_gain import gain, gain_backward
from td_core.ops.depth_window.numba_state import fold, fold_in_place, step, step_backward

__all__ = ["fold", "fold_in_place", "gain", "gain_backward", "step", "step_backward"]
