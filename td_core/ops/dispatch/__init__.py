"""What an op is, and choosing and trying the backend that computes it."""
