"""Samples from Hugging Face data sets and from folders of images."""
