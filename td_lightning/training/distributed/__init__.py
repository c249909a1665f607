"""Several processes: starting them, sharding weights, and ending together."""
