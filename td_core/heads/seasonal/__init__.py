"""The encoder and readout of ``builtin-1``, which folds a series into cycles."""
