"""``TableForecaster``: forecasting from Python, with DataFrames in and out."""
