"""Data on a lattice, with no training framework: sources, windows over time, and batches."""

from td_core.data.source import LatticeSource, MemmapSource, TensorSource, check_source
from td_core.data.table import from_table
from td_core.data.window import LatticeWindow, collate_lattice

__all__ = [
    "LatticeSource",
    "LatticeWindow",
    "MemmapSource",
    "TensorSource",
    "check_source",
    "collate_lattice",
    "from_table",
]
