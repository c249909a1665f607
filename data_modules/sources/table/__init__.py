"""Tables to lattices.

``formats`` yields each file's ``raw_columns``. ``labels``, ``values`` and ``time`` give the columns
their meaning, and ``assemble`` places the rows on a lattice. ``cache`` keeps the result, and
``gaps`` decides what its missing rows mean.
"""

from data_modules.sources.table.source import TableSource

__all__ = ["TableSource"]
