"""The cores and the memory that a run may use."""
