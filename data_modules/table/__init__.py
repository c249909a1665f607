"""Tables to lattices.

``files`` yields each file's columns as a ``Part``. ``labels``, ``numbers`` and ``stamps`` give the
columns their meaning, ``assemble`` places the rows on a lattice, and ``cache`` keeps the result.
"""

from data_modules.table.source import TableSource

__all__ = ["TableSource"]
