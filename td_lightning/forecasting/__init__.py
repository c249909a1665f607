"""A forecaster's whole job, on the tasks and the ``Run`` of `td fit`: refits and backtests."""
