"""How a task is trained, whichever task it is."""

MONITOR = "val/loss"  # by which checkpoints and early stopping judge a model
