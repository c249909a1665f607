"""Training the built-in forecaster on made-up lattices: `td fit --config pretrain`."""
