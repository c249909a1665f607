"""Compiles the kernels that a launcher starts, exactly as it starts them, with no GPU."""

import re
import subprocess
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from unittest import mock

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver


class Absent:
    """As much of a driver as compiling needs."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return f"sm_{self.arch}"  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


@contextmanager
def compiling(arch):
    """Turns launches into compilations, and yields the list that they are added to."""
    compiled, run = [], JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **constants):
        assert len(grid) == 1 and 0 < grid[0] < 2**31
        compiled.append(run(kernel, *args, grid=grid, warmup=True, **constants))

    with (
        mock.patch.object(driver, "_active", Absent(arch)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield compiled


def spilled_bytes(kernel):
    """The size of a thread's stack, which holds what did not fit in its registers."""
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def products(kernel):
    """Each kind of matrix instruction in the kernel, with the type of its factors."""
    pattern = r"\b(mma|wgmma|tcgen05)\.(?:sync|mma)\S*?\b(bf16|f16|tf32)\b"
    return set(re.findall(pattern, kernel.asm["ptx"]))
