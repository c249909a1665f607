"""Columns that describe a series, and so never change within one."""

from collections.abc import Mapping, Sequence

import numpy as np

from data_modules.sources.info import Static
from data_modules.sources.table.labels import series_name
from data_modules.sources.table.raw_columns import Part, refuse
from td_core.lattice import Lattice


def static_values(
    parts: Sequence[Part],
    column: str,
    values: np.ndarray,
    cells: np.ndarray,
    lattice: Lattice,
    categories: Mapping[str, tuple[str, ...]],
) -> Static:
    """Each cell's word or number, or None. Rows that leave the column empty do not count."""
    rows = np.flatnonzero(~np.isnan(values))
    first = np.full(lattice.n_valid, np.nan)
    first[cells[rows[::-1]]] = values[rows[::-1]]
    words = categories.get(column)

    def plain(value: float) -> str | float | None:
        return None if value != value else value if words is None else words[int(value)]

    if (differs := values[rows] != first[cells[rows]]).any():
        row = int(rows[differs.argmax()])
        cell = int(cells[row])
        problem = (
            f"a static covariate has one value in each series, and {series_name(lattice, cell)} "
            f"has {plain(float(first[cell]))!r} and {plain(float(values[row]))!r}. Correct the "
            "row, or move the column from `static_covariates` to `known_covariates`."
        )
        raise refuse(parts, row, column, problem)
    return tuple(map(plain, first.tolist()))
