"""Backbones: a mixer, a plan and a method, in a stack of layers."""
