"""From rows to batches: splits, windows, blocks and their order."""
