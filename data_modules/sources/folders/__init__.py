"""Samples that are a file each: scans, clips and arrays."""
