"""The numerical operations behind the mixers, one folder each.

In a folder, ``reference.py`` is the specification, ``torch_backend.py`` the portable fast form, and
any other ``*_backend.py`` a fused one. ``dispatch`` chooses among them.
"""
