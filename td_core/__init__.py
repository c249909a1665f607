"""Sequence models over N-dimensional lattices: a 1-D mixer, and a plan for running it."""

from td_core import data, mixers, testing, viz
from td_core.builtin import load_builtin
from td_core.checkpoint import load, save
from td_core.compose.kernel import cafa
from td_core.compose.scan import axial_scan, flatten
from td_core.config import build, build_from_yaml, to_config
from td_core.lattice import Lattice
from td_core.memory import DepthMemory
from td_core.models.axial import AxialKernel, AxialScan, axial_attention
from td_core.models.backbone import Backbone, optimizer_settings
from td_core.models.folded import Folded
from td_core.models.named import GRU, LSTM, S4, S4D, S4ND, S5, TCN, Mamba, MambaND, Transformer
from td_core.models.stack import Stack
from td_core.ops.dispatch.backends import use_backend
from td_core.parallel.backbone import SplitBackbone
from td_core.parallel.model import SplitModel
from td_core.pipeline.model import Model
from td_core.plan import ScanPlan
from td_core.publishing import push_to_hub, save_pretrained
from td_core.registry import kinds, register

__all__ = [
    "GRU",
    "LSTM",
    "S4",
    "S4D",
    "S4ND",
    "S5",
    "TCN",
    "AxialKernel",
    "AxialScan",
    "Backbone",
    "DepthMemory",
    "Folded",
    "Lattice",
    "Mamba",
    "MambaND",
    "Model",
    "ScanPlan",
    "SplitBackbone",
    "SplitModel",
    "Stack",
    "Transformer",
    "axial_attention",
    "axial_scan",
    "build",
    "build_from_yaml",
    "cafa",
    "data",
    "flatten",
    "kinds",
    "load",
    "load_builtin",
    "mixers",
    "optimizer_settings",
    "push_to_hub",
    "register",
    "save",
    "save_pretrained",
    "testing",
    "to_config",
    "use_backend",
    "viz",
]
