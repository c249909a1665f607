"""Compiling the CPU kernels, and running them on torch's number of threads.

A kernel is serial and releases the GIL; ``run`` gives each thread a range of its work. Numba's own
thread pools stay unused, because none of them is safe under both ``fork`` and threads everywhere.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from td_core.internals.numba_cache import cached, only_for
from td_core.ops.cpu.threads import at_once

# Below this many values per thread, waking another costs more than it saves.
LEAST_WORK = 2**15

# Types for ``kernel_for``: float32 arrays by their number of axes, in any strides but the last.
F1, F2, F3, F4 = (numba.types.Array(numba.float32, ndim, "A") for ndim in (1, 2, 3, 4))
RANGE = (numba.intp,) * 3  # part, start and stop

# All of memory, as a buffer into which an array can point.
_FIRST_ADDRESS = 64
_MEMORY: Any = (ctypes.c_char * (sys.maxsize - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS)
_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "int64", "bool")}

# glibc gives freed memory back to the system, and each step would then fault its activations in
# again. It keeps twice the largest block of up to 32 MiB that it has seen freed: see mallopt(3).
np.empty(2**25 - 2**16, np.uint8)

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
helper = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
# For a tiny helper that is given constants, for each of which it would be compiled again.
inlined = numba.njit(inline="always", **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """``function``, compiled on its first use and then kept on disk."""
    return cached(numba.njit(function, nogil=True, **_OPTIONS))


def kernel_for(*kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """A ``kernel`` that other kernels call too. It is compiled once, for these types."""

    def decorate(function: Callable[..., Any]) -> Any:
        return only_for(kernel(function), kinds)

    return decorate


def stage(*kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """A ``kernel_for`` that Python never calls, which is quicker to compile."""

    def decorate(function: Callable[..., Any]) -> Any:
        return only_for(cached(numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)), kinds)

    return decorate


def n_parts(n_items: int, work: int) -> int:
    """How many threads to share ``n_items`` among, which together touch ``work`` values."""
    return max(1, min(torch.get_num_threads(), n_items, work // LEAST_WORK))


def run(compiled: Callable[..., None], parts: int, n_items: int, *arguments: Any) -> None:
    """Call ``compiled(part, start, stop, *arguments)`` on ``parts`` ranges of items, at once.

    Tensors, also in tuples, go in as arrays that share their memory. For a sum over items, give
    each part a row of its own, which keeps the result deterministic.
    """
    arrays = _as_arrays(arguments)

    def work(part: int) -> None:
        compiled(part, n_items * part // parts, n_items * (part + 1) // parts, *arrays)

    at_once(work, parts)


def _as_arrays(x: Any) -> Any:
    """Arrays on the memory of any tensors in ``x``, valid only until that is freed or resized.

    ``Tensor.numpy`` would forbid resizing for good, which is how ``fully_shard`` frees a parameter.
    """
    if isinstance(x, tuple):
        return tuple([_as_arrays(part) for part in x])
    if not isinstance(x, Tensor):
        return x
    if not x.is_cpu:
        raise RuntimeError(f"A CPU kernel was given a tensor on {x.device}.")
    dtype = _DTYPES[x.dtype]
    strides = None if x.is_contiguous() else [n * dtype.itemsize for n in x.stride()]
    return np.ndarray(x.shape, dtype, _MEMORY, max(x.data_ptr() - _FIRST_ADDRESS, 0), strides)


def floats(*tensors: Tensor) -> list[Tensor]:
    """The tensors as the kernels take them: contiguous float32."""
    return [(x if x.dtype == torch.float32 else x.float()).contiguous() for x in tensors]


@stage(numba.intp)
def scratch(size: int) -> Any:
    """``size`` float32 zeros that start on a cache line."""
    buffer = np.zeros(size + 16, np.float32)
    start = -(np.int64(buffer.ctypes.data) // 4) % 16
    return buffer[start : start + size]


@stage(numba.intp, numba.intp)
def matrix(rows: int, columns: int) -> Any:
    """Scratch space whose rows are widened to whole cache lines."""
    width = -(-columns // 16) * 16
    return scratch(rows * width).reshape(rows, width)
