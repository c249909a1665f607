"""mamba-ssm's own blocks, with its fused residual norm, on the lines of one of our models.

Its Python files are enough: its scans for Mamba-2 and 3 are Triton. Where its CUDA parts are not
built, torch's convolution and our Mamba-1 scan take their places, and ``lacking`` says so.
"""

import importlib
import importlib.util
import sys
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

import td_core as td
from scripts.benchmarks.gpu.timing import DTYPE
from td_core.ops.selective_scan import selective_scan

# The chunk that Mamba-2 takes by default. On shorter lines most of that would be padding.
LONGEST_CHUNK = 256


def like(ours: Any) -> nn.Module:
    """A stack with the sweeps and sizes of ``ours``, a ``td.Mamba``."""
    sizes = {"d_state": ours.d_state} | ({"headdim": ours.headdim} if ours.headdim else {})
    mixers = partial(_Mixer, ours.d_model, ours.version, sizes)
    scans = td.AxialScan(ours.d_model, lattice=ours.lattice, plan=ours.plan, mixer=mixers)
    return _Stack(ours.d_model, scans.stack.branches)


def lacking(name: str) -> str:
    """The CUDA parts that the model of this name would use, and that are not built."""
    wanted = {"Mamba-1": ["selective_scan_cuda", "causal_conv1d"], "Mamba-2": ["causal_conv1d"]}
    return " and ".join(part for part in wanted.get(name, []) if not _is_installed(part))


@cache
def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _module(name: str) -> Any:
    """Import it without the package's ``__init__``, which wants ``transformers`` too."""
    if "mamba_ssm" not in sys.modules:
        if (found := importlib.util.find_spec("mamba_ssm")) is None:
            raise ImportError("mamba-ssm is not installed")
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(found)
        if not _is_installed("selective_scan_cuda"):
            sys.modules["selective_scan_cuda"] = ModuleType("selective_scan_cuda")
        if not _is_installed("huggingface_hub"):
            hub: Any = SimpleNamespace(PyTorchModelHubMixin=type("Unused", (), {}))
            sys.modules["huggingface_hub"] = hub
    return importlib.import_module(f"mamba_ssm.modules.{name}")


def _our_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, **rest: Any
) -> Tensor:
    delta = delta.mT + rest["delta_bias"].to(delta.dtype)
    return selective_scan(x.mT, delta, A, B.mT, C.mT, D, rest["z"].mT).mT


class _Mixer(nn.Module):
    causal = True

    def __init__(self, width: int, version: int, sizes: dict[str, int]) -> None:
        super().__init__()
        self.own: Any
        if version == 1:
            module = _module("mamba_simple")
            self.own = module.Mamba(width, **sizes, use_fast_path=not lacking("Mamba-1"))
            if not _is_installed("selective_scan_cuda"):
                module.selective_scan_fn = _our_scan
        elif version == 2:
            self.own = _module("mamba2").Mamba2(
                width, **sizes, use_mem_eff_path=not lacking("Mamba-2")
            )
        else:
            self.own = _module("mamba3").Mamba3(width, **sizes)
        self.chunks_by_length = version == 2

    def forward(self, lines: Tensor) -> Tensor:
        if self.chunks_by_length:
            self.own.chunk_size = min(
                LONGEST_CHUNK, max(16, 1 << (lines.shape[1] - 1).bit_length())
            )
        return self.own(lines)


class _Sweep(nn.Module):
    """Only the mixer's input and output move to the lines and back. The residual stays."""

    def __init__(self, scan: nn.Module, width: int) -> None:
        super().__init__()
        self.scan = scan

    def forward(self, x: Tensor, inference_params: None = None) -> Tensor:
        return self.scan(x)


class _Stack(nn.Module):
    def __init__(self, width: int, scans: list[nn.Module]) -> None:
        super().__init__()
        block = partial(_module("block").Block, fused_add_norm=True, residual_in_fp32=True)
        self.blocks = nn.ModuleList(block(width, partial(_Sweep, s), nn.Identity) for s in scans)

    def forward(self, x: Tensor) -> Tensor:
        residual: Any = None
        added = x.flatten(1, -2).to(DTYPE)  # Its norm answers in this dtype.
        for block in self.blocks:
            added, residual = block(added, residual)
        return (added + residual).view(x.shape)
