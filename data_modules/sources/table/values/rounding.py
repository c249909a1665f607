"""Series whose changes are too small, beside their level, for float32 to hold."""

import numpy as np

from data_modules.float32 import count_changes, too_many_spoilt
from data_modules.sources.table.labels import series_name
from td_core.lattice import Lattice

_ROWS = 200_000  # a longer table is judged on runs of steps that hold about this many rows
_RUN = 8


def rounding_notes(
    lattice: Lattice, keys: np.ndarray, rows: np.ndarray, features: dict[str, np.ndarray]
) -> list[str]:
    """A note on the series whose changes float32 spoils.

    Args:
        keys: As ``Table`` has them.
        rows: For each key, its row of ``features``.
        features: The columns as read, in float64.
    """
    if len(keys) > _ROWS:
        n_steps = keys[-1] // lattice.n_valid + 1
        runs = np.arange(0, n_steps, _RUN * -(-len(keys) // _ROWS))
        bounds = np.searchsorted(keys, np.c_[runs, runs + _RUN] * lattice.n_valid)
        chosen = np.concatenate([np.arange(*run) for run in bounds])
        keys, rows = keys[chosen], rows[chosen]
    order, found = None, []
    for column, values in features.items():
        values = values[rows]
        if not (np.abs(values - values.astype(np.float32)) > 0).any():
            continue
        if order is None:
            order = np.argsort(keys % lattice.n_valid, kind="stable")
        observed = order[~np.isnan(values[order])]
        cells, values = keys[observed] % lattice.n_valid, values[observed]
        for cell in np.flatnonzero(too_many_spoilt(count_changes(cells, values, lattice.n_valid))):
            found.append((column, int(cell), values[np.searchsorted(cells, cell)]))
    if not found:
        return []
    names = [
        f"{column!r}" + f" of {series_name(lattice, cell)}" * bool(lattice.rank)
        for column, cell, _ in found[:3]
    ]
    level = found[0][2]
    return [
        f"The changes of {len(found):,} series are too small for float32, and are rounded: "
        f"{', '.join(names)}{' and more' * (len(found) > 3)}. Near {level:.7g} it moves in steps "
        f"of {abs(np.spacing(np.float32(level))):.3g}. Subtract a constant from such a series, "
        "or give its change from step to step."
    ]
