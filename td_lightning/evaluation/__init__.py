"""The scores. Each is defined once, and is the same for any batch size and number of ranks."""
