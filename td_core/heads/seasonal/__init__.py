"""The encoder and readout of the built-in forecaster, which folds a series into cycles."""
