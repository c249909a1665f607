import errno
import importlib.util
import logging
import re
import shutil
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from td_core.internals import numba_cache

SOURCE = """
import numba
from td_core.ops.cpu.kernels import kernel, kernel_for

@kernel_for(numba.float32[:])
def first(x):
    return x[0]

@kernel
def both(x):
    return first(x) + first(x[::-1])

@kernel
def twice(n):
    return 2 * n
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch, caplog):
    """Imports some kernels as a new process would. Every cache folder lies under ``tmp_path``."""
    (tmp_path / "op").mkdir()
    (tmp_path / "op/kernels.py").write_text(SOURCE)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    caplog.set_level(logging.WARNING)

    def load():
        caplog.clear()
        numba_cache._digest.cache_clear()
        numba_cache._imported.cache_clear()
        monkeypatch.setattr(numba_cache, "_announced", set())
        spec = importlib.util.spec_from_file_location("kernels", tmp_path / "op/kernels.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "kernels", module)
        spec.loader.exec_module(module)
        return module

    return load


def block(*folders):
    """A file in a folder's place stops even root, whom permissions do not."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        folder.touch()


def test_compiling_is_announced_once_and_loading_never(fresh, caplog):
    kernels = fresh()
    assert not caplog.messages and not kernels.first.signatures
    assert kernels.both(np.float32([1, 2, 4])) == 5 and kernels.twice(2) == 4
    assert [text.split(",")[0] for text in caplog.messages] == ["Compiling CPU kernels"]
    assert kernels.first.signatures == [(numba.float32[:],)]

    kernels = fresh()
    assert kernels.both(np.float32([1, 2, 4])) == 5
    assert not caplog.messages and kernels.first(np.float32([3])) == 3
    assert kernels.first.signatures == [(numba.float32[:],)]


def test_the_cache_moves_on_from_folders_that_cannot_be_written(fresh, tmp_path, caplog):
    block(tmp_path / "op/__pycache__")
    assert fresh().twice(2) == 4 and caplog.messages
    assert list((tmp_path / "home").rglob("*.nbc"))
    assert fresh().twice(3) == 6 and not caplog.messages
    block(tmp_path / "home")
    assert fresh().twice(2) == 4 and "Set NUMBA_CACHE_DIR" in caplog.text


def test_a_full_disk_costs_only_the_cache(fresh, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", fail)
    assert fresh().twice(2) == 4
    assert "No space left on device" in caplog.text


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_replaced(pattern, fresh, tmp_path, caplog):
    fresh().twice(2)
    (path,) = (tmp_path / "op/__pycache__").glob(pattern)
    path.write_bytes(path.read_bytes()[:40])
    assert fresh().twice(2) == 4 and caplog.messages
    assert fresh().twice(2) == 4 and not caplog.messages


@pytest.mark.parametrize("changed", ["other/sizes.py", "maths.py"])
def test_a_change_to_what_a_kernel_imports_compiles_it_again(changed, fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(numba_cache, "_CORE", tmp_path)
    for name, text in {
        "cpu/kernels.py": "from td_core.ops.other import sizes",
        "other/sizes.py": "from td_core.ops.maths import SIZE",
        "maths.py": "SIZE = 1",
    }.items():
        (tmp_path / "ops" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ops" / name).write_text(text)
    fresh().twice(2)
    assert fresh().twice(2) == 4 and not numba_cache._announced
    with (tmp_path / "ops" / changed).open("a") as file:
        file.write("\nMORE = 2")
    assert fresh().twice(2) == 4 and numba_cache._announced


def test_a_real_kernels_key_covers_the_vector_code_that_it_calls():
    kernel = Path(numba_cache.__file__).parents[1] / "ops/linear/numba_backend.py"
    assert {"simd.py", "simd_matrices.py"} <= {path.name for path in numba_cache._imported(kernel)}


def test_no_kernel_goes_round_this_cache():
    sources = Path(numba_cache.__file__).parents[1].rglob("*.py")
    assert not [path.name for path in sources if re.search(r"[(, ]cache=True", path.read_text())]
