"""Transforms, an encoder, a backbone and a readout as one ``Model``."""
