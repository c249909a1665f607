"""From rows to batches: splits, order, targets and baselines."""
