"""numba's cache of compiled kernels, made to work anywhere and to say when it must compile.

Every private name of numba that the package uses is here.
"""

import functools
import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core import caching
from numba.core.runtime import rtsys

_OPS = Path(__file__).parent
_log = logging.getLogger(__name__)
_announced: set[str] = set()


def cached(dispatcher: Any) -> Any:
    """Give a jitted function our cache, in place of ``cache=True``."""
    if hasattr(dispatcher, "py_func"):  # It is a plain function under NUMBA_DISABLE_JIT.
        dispatcher._cache = _Cache(dispatcher.py_func)
    return dispatcher


def only_for(dispatcher: Any, kinds: tuple[Any, ...]) -> Any:
    """Have callers convert their arguments to ``kinds``. numba's own way compiles at import."""
    if hasattr(dispatcher, "py_func"):
        template = dispatcher.get_call_template
        dispatcher.get_call_template = lambda *_: template(kinds, {})
    return dispatcher


class _InTemporaryFolder(caching._SourceFileBackedLocatorMixin, caching._CacheLocator):
    """The last resort, where neither the package's folder nor the home folder can be written."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file, self._lineno = file, function.__code__.co_firstlineno

    def get_cache_path(self) -> str:
        root = _private_folder()
        return str(root / self.get_suitable_cache_subpath(self._py_file))


def _private_folder() -> Path:
    """A cached kernel is code, so no other user may be able to put one there."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"td-kernels-{user}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    is_private = found.st_uid == user and (os.name == "nt" or not found.st_mode & 0o077)
    if not (is_private and stat.S_ISDIR(found.st_mode)):
        raise PermissionError(f"{folder} is not this user's alone")
    return folder


class _Files(caching.CompileResultCacheImpl):
    _locator_classes = (*caching.CompileResultCacheImpl._locator_classes, _InTemporaryFolder)


class _Cache(caching.NullCache):
    """A file that cannot be read or written costs a compilation, and never the kernel."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.folder, self.disk = Path(function.__code__.co_filename).parent, None
        with suppress(RuntimeError):  # No folder can be written.
            self.disk = _OnDisk(function)

    @property
    def cache_path(self) -> str | None:
        return self.disk and self.disk.cache_path

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first import all of its compiler, which takes longer than loading.
        rtsys.initialize(context)
        if self.disk is not None:
            try:
                if (found := self.disk._load_overload(signature, context)) is not None:
                    return found
            except Exception:  # A damaged pickle can raise anything.
                with suppress(OSError):
                    self.disk.flush()
        self._announce()
        context.refresh()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self.disk is not None:
            try:
                self.disk.save_overload(signature, compiled)
            except OSError as error:
                _say_once(f"A compiled kernel cannot be stored ({error.strerror}). {_ADVICE}")

    def _announce(self) -> None:
        later = "Later runs skip this." if self.disk else f"No folder can store them. {_ADVICE}"
        _say_once(f"Compiling CPU kernels, which can take a minute. {later}")


_ADVICE = "Set NUMBA_CACHE_DIR to a folder that can, or each run will compile again."


class _OnDisk(caching.FunctionCache):
    _impl_class = _Files

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        """numba notices a change to the kernel's own file only, and not to what that calls."""
        folder = Path(self._py_func.__code__.co_filename).parent
        return *super()._index_key(signature, codegen), _digest(folder)


@functools.cache
def _digest(folder: Path) -> str:
    """Of the shared helpers, and of the files in an op's own ``folder``."""
    files = {*_OPS.glob("simd*.py"), _OPS / "numba_support.py"}
    if folder != _OPS:
        files |= set(folder.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def _say_once(text: str) -> None:
    if text not in _announced:
        _announced.add(text)
        _log.warning(text)
