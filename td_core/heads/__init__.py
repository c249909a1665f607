"""Encoders, which make a backbone's stream, and readouts, which turn it into an answer."""
