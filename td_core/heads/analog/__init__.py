"""The built-in forecaster's encoder and readout, which forecast from analogs in a series' past.

All but ``encoder`` and ``readout`` have no weights. Their tensors begin with the series, and time
is their last axis.
"""
