"""Columns of numbers: their spelling, their marks, and the labels that are totals."""
