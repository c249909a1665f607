"""Random changes to training batches, made on their device."""
