"""The forecast: the recipe of a fit, the predictor that it gives, and backtests of that."""
