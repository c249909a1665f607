"""The depth memory, which each cell carries through the layers beside the residual stream."""

from td_core.memory.depth import DepthMemory

__all__ = ["DepthMemory"]
