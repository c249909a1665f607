"""Chooses the backend that computes an op, and says why the others declined."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from td_core.checks import one_of

PORTABLE = ("reference", "torch")
BACKENDS = (*PORTABLE, "numba", "triton", "mamba_ssm")
# A fused backend is trusted on a device once its relative error on a tiny input is below this.
# It admits TF32 products, and nothing that is wrong.
SELF_CHECK_TOLERANCE = 5e-3

OPS: dict[str, "Dispatcher"] = {}
Shapes = tuple[tuple[int, ...], ...]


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

    A backend's module may define ``declines(shapes) -> str | None``, given its inputs' shapes.
    A subclass defines ``probe``.
    """

    def __init__(self, name: str, fused: Sequence[str] = ()) -> None:
        self.name = name
        self.backends = (*PORTABLE, *fused)
        self._faults: dict[tuple[str, torch.device], str | None] = {}
        self._warned: set[str] = set()
        OPS[name] = self

    def probe(self, backend: str, device: torch.device) -> list[Tensor]:
        """Outputs and gradients from ``backend`` on a fixed tiny float32 input."""
        raise NotImplementedError

    def module(self, backend: str) -> ModuleType:
        """Import ``backend``'s implementation."""
        file = "reference" if backend == "reference" else f"{backend}_backend"
        return importlib.import_module(f"td_core.ops.{self.name}.{file}")

    def select(self, *inputs: Tensor) -> str:
        """The name of the backend to run on ``inputs``."""
        if _request.backend in PORTABLE:
            return _request.backend
        like = inputs[0]
        dtype = torch.float64 if any(x.dtype == torch.float64 for x in inputs) else like.dtype
        if torch.compiler.is_compiling():
            from td_core.ops.traced import chosen_once, static_shapes

            shapes = static_shapes(inputs)
            return chosen_once(_choose, self.name, _request.backend, like.device, dtype, shapes)
        return self.choose(_request.backend, like.device, dtype, tuple(x.shape for x in inputs))

    def choose(self, request: str, device: torch.device, dtype: torch.dtype, shapes: Shapes) -> str:
        """Resolve ``auto``, or check a backend that was asked for by name."""
        if request != "auto":
            reason = self.declines(request, device, dtype, shapes)
            if reason:
                raise RuntimeError(f"The {request} backend cannot run {self.name}: {reason}.")
            return request if request in self.backends else "torch"
        backend = {"cpu": "numba", "cuda": "triton"}.get(device.type)
        if backend not in self.backends:
            return "torch"
        reason = self.declines(backend, device, dtype, shapes)
        if reason and reason == self._faults.get((backend, device)) and reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"{self.name} uses torch instead of {backend}: {reason}.", stacklevel=2)
        return "torch" if reason else backend

    def declines(
        self, backend: str, device: torch.device, dtype: torch.dtype, shapes: Shapes = ()
    ) -> str | None:
        """Why ``backend`` cannot compute this op here, or None if it can."""
        if backend in PORTABLE:
            return None
        reason = _unusable(backend, device, dtype)
        if reason or backend not in self.backends:
            return reason
        if (backend, device) not in self._faults:
            self._faults[backend, device] = self._self_check(backend, device)
        reason = self._faults[backend, device]
        if reason or not shapes or not hasattr(self.module(backend), "declines"):
            return reason
        return self.module(backend).declines(shapes)

    def error(self, backend: str, device: torch.device, against: str = "reference") -> float:
        """The largest relative error of ``backend``'s outputs and gradients on the tiny input."""
        # The first use may come under no_grad, autocast, or a checkpoint's saved-tensor hooks.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        ):
            pairs = zip(self.probe(backend, device), self.probe(against, device), strict=True)
            errors = [(got - want).abs().max() / want.abs().max() for got, want in pairs]
        return torch.stack(errors).max().item()

    def _self_check(self, backend: str, device: torch.device) -> str | None:
        try:
            error = self.error(backend, device, against="torch")
        except Exception as failure:  # A compiler or driver can fail in any way.
            return f"it failed on a tiny input ({type(failure).__name__}: {failure})"
        if not error < SELF_CHECK_TOLERANCE:
            return f"it is off by {error:.1e} on a tiny input"
        return None


def _choose(op: str, *arguments: Any) -> str:
    return OPS[op].choose(*arguments)


def _unusable(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    needed = "cpu" if backend == "numba" else "cuda"
    if device.type != needed and not interpreted:
        return f"it needs tensors on {needed}, and these are on {device.type}"
    if dtype == torch.float64:
        return "it computes in float32, and these tensors are float64"
    return _import_failure(backend)


@functools.cache
def _import_failure(package: str) -> str | None:
    try:
        importlib.import_module(package)
    except Exception as failure:  # A broken install raises more than ImportError.
        return f"{package} cannot be imported ({type(failure).__name__}: {failure})"
    return None
