"""The lattice and its geometry."""

from td_core.lattice.lattice import TIME, Label, Lattice

__all__ = ["TIME", "Label", "Lattice"]
