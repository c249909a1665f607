"""Tables to lattices.

``files`` and ``frames`` yield each table's columns as a ``Part``. ``labels``, ``numbers`` and
``stamps`` give the columns their meaning, and ``assemble`` places the rows on a lattice.
``strays``, ``rounding`` and ``totals`` check the result, and ``cache`` keeps it. ``settle`` gives
its gaps their meaning, with ``partial`` for sums that are incomplete.
"""

from data_modules.sources.table.source import TableSource

__all__ = ["TableSource"]
