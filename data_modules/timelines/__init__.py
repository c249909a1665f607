"""Regular time axes, in the standard calendar and in those of climate models."""
