"""Made-up lattices of series, on which the built-in forecaster is trained."""
