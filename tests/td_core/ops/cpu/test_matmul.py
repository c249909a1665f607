"""The kernels' matrix product. Its tiles differ between CPUs, so both kinds are run on any."""

import os
import subprocess
import sys

import numba
import numpy as np

from td_core.ops.cpu.simd_matrices import FULL, matmul


@numba.njit("void(float32[:, :], float32[:, :], float32[:, :], boolean, intp)")
def multiply(out, a, b, add, form):
    matmul(out, a, b, add, form)


def test_each_row_is_added_once_whatever_the_tiles():
    random = np.random.default_rng(0)
    for rows in range(1, 27):
        for columns in (5, 16, 70):
            sizes = (rows, columns), (rows, 9), (9, columns)
            out, a, b = (random.normal(size=size).astype(np.float32) for size in sizes)
            expected = out + a @ b
            multiply(out, a, b, True, FULL)
            np.testing.assert_allclose(out, expected, atol=1e-5)


def test_also_with_narrow_registers(tmp_path):
    narrow = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    code = f"import {__name__} as m; m.test_each_row_is_added_once_whatever_the_tiles()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | narrow, check=True)
