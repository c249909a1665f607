"""Compiling the CPU kernels, and running them on torch's number of threads.

A kernel is serial and releases the GIL; ``run`` gives each thread a range of its work. Numba's own
thread pools stay unused, because none of them is safe under both ``fork`` and threads everywhere.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from td_core.ops.numba_cache import cached, only_for
from td_core.ops.threads import at_once

# Below this many values per thread, waking another costs more than it saves.
LEAST_WORK = 2**15

helper = numba.njit(forceinline=True, error_model="numpy")


def kernel(function: Callable[..., Any]) -> Any:
    """``function``, compiled on its first use and then kept on disk."""
    return cached(numba.njit(function, nogil=True, error_model="numpy"))


def kernel_for(*kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """A ``kernel`` for other kernels to call. It is compiled once, for arguments of these types."""

    def decorate(function: Callable[..., Any]) -> Any:
        return only_for(kernel(function), kinds)

    return decorate


def n_parts(n_items: int, work: int) -> int:
    """How many threads to share ``n_items`` among, which together touch ``work`` values."""
    return max(1, min(torch.get_num_threads(), n_items, work // LEAST_WORK))


def run(compiled: Callable[..., None], parts: int, n_items: int, *arguments: Any) -> None:
    """Call ``compiled(part, start, stop, *arguments)`` on ``parts`` ranges of items, at once.

    Tensors go in as arrays that share their memory. For a sum over items, give each part a row of
    its own, which keeps the result deterministic.
    """
    arrays = [_array(x) if isinstance(x, Tensor) else x for x in arguments]

    def work(part: int) -> None:
        compiled(part, n_items * part // parts, n_items * (part + 1) // parts, *arrays)

    at_once(work, parts)


def _array(x: Tensor) -> np.ndarray:
    """An array on ``x``'s memory, valid only until that is freed or resized.

    ``x.numpy()`` would forbid resizing for good, which is how ``fully_shard`` frees a parameter.
    DLPack gives the same memory another storage, so that only that one is marked.
    """
    return from_dlpack(to_dlpack(x)).numpy()


def floats(*tensors: Tensor) -> list[Tensor]:
    """The tensors as the kernels take them: contiguous float32."""
    return [x.float().contiguous() for x in tensors]


@kernel
def scratch(size: int) -> Any:
    """``size`` float32 zeros that start on a cache line."""
    buffer = np.zeros(size + 16, np.float32)
    start = -(np.int64(buffer.ctypes.data) // 4) % 16
    return buffer[start : start + size]


@helper
def matrix(rows: int, columns: int) -> Any:
    """Scratch space whose rows are widened to whole cache lines."""
    width = -(-columns // 16) * 16
    return scratch(rows * width).reshape(rows, width)
