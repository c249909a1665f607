"""How much of the data is read at a time."""

# A pass over the data reads this many values at a time.
CHUNK_VALUES = 2**21


def chunk_rows(row_values: int) -> int:
    """How many rows of this many values to read at a time."""
    return max(1, CHUNK_VALUES // row_values)
