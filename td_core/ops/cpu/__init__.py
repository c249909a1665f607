"""What the numba kernels share."""
