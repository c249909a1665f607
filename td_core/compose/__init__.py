"""How mixers meet a lattice.

An ``nd_method`` is a function ``(mixer, plan, lattice, d_model)`` that returns a stack's branches:
modules from the packed stream ``(B, [T], n_valid, H)`` to the same. docs/extending.md has the
contract.
"""
