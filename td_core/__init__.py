"""Sequence models over N-dimensional lattices: a 1-D mixer, and a plan for running it."""

from td_core.lattice import Lattice
from td_core.registry import kinds, register

__all__ = ["Lattice", "kinds", "register"]
