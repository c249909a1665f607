"""Arithmetic and helpers that several ops share."""
