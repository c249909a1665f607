"""A page that shows how a model sweeps its lattice."""

from td_core.viz.page import show

__all__ = ["show"]
