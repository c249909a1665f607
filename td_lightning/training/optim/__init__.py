"""The optimiser's step: its schedule, its precision and the mean loss."""
