"""Chooses the backend that computes an op, and says why the others declined."""

import functools
import gc
import importlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from td_core.checks import one_of
from td_core.ops.dispatch.trial import Options, Shapes, Trial

PORTABLE = ("reference", "torch")
BACKENDS = (*PORTABLE, "numba", "triton", "mamba_ssm")
# A fused backend is trusted on a device once its relative error on a tiny input is below this.
# It admits TF32 products, and nothing that is wrong. A 16-bit input adds its own epsilon.
SELF_CHECK_TOLERANCE = 5e-3
_SECONDS_IN_SILENCE = 3.0
_RAISED, _WRONG = "it failed on its first use", "it is off by"

OPS: dict[str, "Dispatcher"] = {}
# One dtype for all inputs, or one for each.
Dtypes = torch.dtype | tuple[torch.dtype, ...]
Suits = Callable[[str, Shapes], bool]


class _Request(threading.local):
    def __init__(self) -> None:
        self.backend = "auto"


_request = _Request()


def requested_backend() -> str:
    """What the innermost ``use_backend`` on this thread asked for."""
    return _request.backend


class use_backend:
    """Compute ops with the named backend inside this ``with`` block.

    ``auto`` takes the fastest that applies. Any other raises, with the reason, where it cannot
    run. An op that has no kernel in an otherwise usable backend runs on ``torch``.
    """

    def __init__(self, name: str) -> None:
        one_of("backend", name, ("auto", *BACKENDS))
        self.name = name
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._outer.append(_request.backend)
        _request.backend = self.name

    def __exit__(self, *exception: object) -> None:
        _request.backend = self._outer.pop()


class Dispatcher:
    """The backends of one op, which are the modules ``td_core.ops.<name>.<backend>_backend``.

    A backend's module may define ``declines(shapes)`` and ``declines_device(device)``, which give
    a reason or None. A subclass defines ``trials`` and ``probe``.

    Args:
        name: The op's folder.
        fused: Its backends besides the portable ones.
        suits: Whether a backend is meant for inputs of some shapes. If not, the op has no kernel
            for them, and runs on ``torch`` whichever backend is named.
    """

    # How often a value is rounded to its input's dtype on its way through a fused backend.
    roundings = 1

    def __init__(self, name: str, fused: Sequence[str] = (), suits: Suits | None = None) -> None:
        self.name, self.suits = name, suits
        self.backends = (*PORTABLE, *fused)
        self._faults: dict[tuple[Hashable, ...], str | None] = {}
        self._warned: set[str] = set()
        OPS[name] = self

    def trials(
        self, shapes: Shapes, dtypes: tuple[torch.dtype, ...], options: Options
    ) -> list[Trial]:
        """Tiny inputs that start the same Triton kernels as these do, if there are any."""
        raise NotImplementedError

    def probe(self, backend: str, device: torch.device, trial: Trial | None = None) -> list[Tensor]:
        """Outputs, and gradients if they are enabled, on ``trial`` or a fixed float32 input."""
        raise NotImplementedError

    def module(self, backend: str) -> ModuleType:
        """Import ``backend``'s implementation."""
        file = "reference" if backend == "reference" else f"{backend}_backend"
        name = f"td_core.ops.{self.name}.{file}"
        return sys.modules.get(name) or importlib.import_module(name)

    def select(self, *inputs: Tensor, options: Options = ()) -> str:
        """The name of the backend to run on ``inputs``."""
        request = _request.backend
        if request in PORTABLE:
            return request
        if torch.compiler.is_exporting():  # The program must run without this package.
            return "torch"
        device, dtypes = inputs[0].device, tuple([x.dtype for x in inputs])
        if torch.compiler.is_compiling():
            from td_core.ops.dispatch.compiled_choice import chosen_once, static_shapes

            shapes = static_shapes(inputs)
            return chosen_once(_choose, self.name, request, device, dtypes, shapes, options)
        return self.choose(request, device, dtypes, tuple([x.shape for x in inputs]), options)

    def choose(
        self,
        request: str,
        device: torch.device,
        dtype: Dtypes,
        shapes: Shapes,
        options: Options = (),
    ) -> str:
        """Resolve ``auto``, or check a backend that was asked for by name."""
        backend = native_backend(device) if request == "auto" else request
        if shapes and self.suits and not self.suits(backend, shapes):
            return "torch"
        if request != "auto":
            reason = self.declines(request, device, dtype, shapes, options)
            if reason:
                raise RuntimeError(f"The {request} backend cannot run {self.name}: {reason}.")
            return request if request in self.backends else "torch"
        if backend == "torch" or backend not in self.backends:
            return "torch"
        reason = self.declines(backend, device, dtype, shapes, options)
        if reason and backend not in self._warned and reason in self._faults.values():
            self._warned.add(backend)
            warnings.warn(f"{self.name} uses torch instead of {backend}: {reason}.", stacklevel=2)
        return "torch" if reason else backend

    def declines(
        self,
        backend: str,
        device: torch.device,
        dtype: Dtypes,
        shapes: Shapes = (),
        options: Options = (),
    ) -> str | None:
        """Why ``backend`` cannot compute this op here, or None if it can."""
        if backend in PORTABLE:
            return None
        dtypes = (dtype,) * max(len(shapes), 1) if isinstance(dtype, torch.dtype) else dtype
        reason = _unusable(backend, device, dtypes)
        if reason or backend not in self.backends:
            return reason
        if reason := self._once(self._check_device, backend, device):
            return reason
        module = self.module(backend)
        if shapes and hasattr(module, "declines") and (reason := module.declines(shapes)):
            return reason
        needs_gradients = torch.is_grad_enabled() or (backend, device, None) in self._faults
        if backend == "numba" and not needs_gradients:  # Backward takes the longest to compile.
            return self._once(self._self_check, backend, device, None, False)
        # Triton compiles a kernel anew for each set of widths and dtypes, so each is tried.
        trials = self.trials(shapes, dtypes, options) if shapes and backend == "triton" else []
        for trial in trials or (None,):
            if reason := self._once(self._self_check, backend, device, trial):
                return reason
        return None

    def has_failed(self, backend: str, device: torch.device) -> bool:
        """Whether ``backend`` was wrong or raised on a first use here, unlike one that declines."""
        return any(
            fault.startswith((_RAISED, _WRONG))
            for arguments, fault in self._faults.items()
            if fault and arguments[:2] == (backend, device)
        )

    def error(
        self,
        backend: str,
        device: torch.device,
        against: str = "reference",
        trial: Trial | None = None,
        gradients: bool = True,
    ) -> float:
        """The largest relative error of ``backend``'s outputs and gradients on a tiny input."""
        # The first use may come under no_grad, autocast, or a checkpoint's saved-tensor hooks.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(gradients),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        ):
            results = [self.probe(name, device, trial) for name in (backend, against)]
            errors = [
                (got - want).abs().max() / want.abs().max().clamp(min=1e-30)
                for got, want in zip(*results, strict=True)
                if want.numel()
            ]
        return torch.stack(errors).max().item()

    def _once(self, check: Callable[..., str | None], *arguments: Hashable) -> str | None:
        """The fault that ``check(*arguments)`` finds the first time."""
        if arguments not in self._faults:
            try:
                self._faults[arguments] = check(*arguments)
            except Exception as failure:  # An import, a compiler or a driver can fail in any way.
                cause = f"{type(failure).__name__}: {failure}"
                self._faults[arguments] = f"{_RAISED} ({cause})"
        return self._faults[arguments]

    def _check_device(self, backend: str, device: torch.device) -> str | None:
        module = self.module(backend)
        return module.declines_device(device) if hasattr(module, "declines_device") else None

    def _self_check(
        self, backend: str, device: torch.device, trial: Trial | None, gradients: bool = True
    ) -> str | None:
        with _explaining_a_wait(self.name) if backend == "triton" else not_collecting():
            error = self.error(backend, device, "torch", trial, gradients)
        rounding = max(torch.finfo(dtype).eps for dtype in trial.dtypes) if trial else 0
        if not error < SELF_CHECK_TOLERANCE + self.roundings * rounding:
            return f"{_WRONG} {error:.1e} on {trial or 'a tiny input'}"
        return None


def native_backend(device: torch.device) -> str:
    """The backend that ``auto`` tries on ``device``."""
    return {"cpu": "numba", "cuda": "triton"}.get(device.type, "torch")


@contextmanager
def _explaining_a_wait(op: str) -> Iterator[None]:
    """Triton tells of a compilation only once it is over, so this goes by the clock."""
    text = f"Compiling the GPU kernels of {op}. Later runs skip this."
    timer = threading.Timer(_SECONDS_IN_SILENCE, logging.getLogger(__name__).warning, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def not_collecting() -> Iterator[None]:
    """A compiler makes so many objects that looking through them for garbage slows it down."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _choose(op: str, *arguments: Any) -> str:
    return OPS[op].choose(*arguments)


def _unusable(backend: str, device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    needed = "cpu" if backend == "numba" else "cuda"
    if device.type != needed and not interpreted:
        return f"it needs tensors on {needed}, and these are on {device.type}"
    if torch.float64 in dtypes:
        return "it computes in float32, and these tensors are float64"
    return _import_failure(backend)


@functools.cache
def _import_failure(package: str) -> str | None:
    try:
        importlib.import_module(package)
    except Exception as failure:  # A broken install raises more than ImportError.
        return f"{package} cannot be imported ({type(failure).__name__}: {failure})"
    return None
