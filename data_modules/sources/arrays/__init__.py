"""Gridded data: ``.npy``, NetCDF and zarr."""
