"""Which axes of an array are those of a grid, along which distance means something."""

from collections.abc import Sequence

import numpy as np

from td_core.checks import one_of
from td_core.lattice import Lattice
from td_core.lattice.coordinates import coordinates

_FEWEST_CELLS = 4
_EVEN = 0.05  # A Gaussian grid's latitudes are this even.


def grid_axes(lattice: Lattice, given: Sequence[str] | None) -> tuple[str, ...]:
    """The ``given`` axes; by default the evenly spaced ones, if there are two or one wraps."""
    if given is not None:
        for axis in given:
            one_of("axis in grid", axis, lattice.names)
            coordinates(lattice, axis)
        return tuple(axis for axis in lattice.names if axis in given)
    even = tuple(axis for axis in lattice.names if _even_step(lattice, axis) is not None)
    return even if len(even) > 1 or set(even) & set(lattice.periodic) else ()


def notes_on_wrapping(lattice: Lattice) -> tuple[str, ...]:
    """A note on a longitude that goes round the globe and does not wrap, or the reverse."""
    notes = []
    for axis, size in zip(lattice.names, lattice.shape, strict=True):
        step = _even_step(lattice, axis) if axis in lattice.labels else None
        if step is None or axis.lower() not in ("lon", "longitude"):
            continue
        whole = abs(size * step - 360) < step / 2
        if whole and axis not in lattice.periodic:
            notes.append(
                f"{axis!r} goes round the globe. To join its ends, set the source's periodic to "
                f"[{axis}]."
            )
        elif axis in lattice.periodic and not whole:
            notes.append(
                f"{axis!r} is periodic, and its {size:,} cells span {size * step:g} and not 360. "
                "Its first cell should follow its last, and not repeat it."
            )
    return tuple(notes)


def _even_step(lattice: Lattice, axis: str) -> float | None:
    size = lattice.shape[lattice.names.index(axis)]
    labels = lattice.labels.get(axis, range(size))
    if size < _FEWEST_CELLS or any(isinstance(label, str) for label in labels):
        return None
    steps = np.diff(np.array(labels, np.float64))
    return abs(steps.mean()) if np.allclose(steps, steps.mean(), rtol=_EVEN, atol=0) else None
