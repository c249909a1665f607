"""Backbones, and the encoders and readouts that go around them."""
