"""What a source of lattice data is, and the two plain ones: in memory and memory-mapped."""

import os
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from td_core.lattice import Lattice


@runtime_checkable
class LatticeSource(Protocol):
    """Rows of data on a lattice. A row is a time step or a sample; NaN means "not observed".

    A source may also have ``take(rows)``, which answers like a slice for a sorted tensor of
    row numbers. A batch is then one call, instead of one slice per run of adjacent rows.
    """

    @property
    def lattice(self) -> Lattice:
        """The cells that each row covers."""

    def __len__(self) -> int:
        """The number of rows."""

    def __getitem__(self, rows: slice, /) -> Tensor:
        """Dense ``(n, *shape, F)`` or packed ``(n, n_valid, F)``."""


class TensorSource:
    """A source held in memory. It returns the packed form.

    Args:
        values: A tensor or array, ``(n, *shape, F)`` or ``(n, n_valid, F)``.
        lattice: By default the dense lattice of ``values``' middle axes, with time.
    """

    def __init__(self, values: Any, lattice: Lattice | None = None) -> None:
        values = as_tensor(values)
        self.lattice = _lattice_for(values.shape, lattice)
        self.values = packed(values, self.lattice)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.values[rows]

    def take(self, rows: Tensor) -> Tensor:
        """The given rows, in one gather."""
        return self.values.index_select(0, rows)


class MemmapSource:
    """A source in a ``.npy`` file, of which only the rows asked for are read, packed.

    The file is mapped anew for each read: its pages then stay in the system's shared cache
    and out of this process, and the source pickles as little more than a path.

    Args:
        path: Holds ``(n, *shape, F)`` or ``(n, n_valid, F)``.
        lattice: By default the dense lattice of the array's middle axes, with time.
    """

    def __init__(self, path: str | os.PathLike[str], lattice: Lattice | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        shape = open_npy(self.path).shape
        self.lattice = _lattice_for(shape, lattice)
        self._length: int = shape[0]
        check_source(self)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice) -> Tensor:
        return packed(open_npy(self.path)[rows], self.lattice)

    def take(self, rows: Tensor) -> Tensor:
        """The given rows, in one gather."""
        return packed(open_npy(self.path)[rows.numpy()], self.lattice)


def check_source(source: Any) -> int:
    """Refuse an object that is no ``LatticeSource``, saying why. Returns its feature count."""
    name = type(source).__name__
    lacking = [part for part in ("__len__", "__getitem__") if not hasattr(source, part)]
    if lacking or not hasattr(source, "lattice"):
        raise ValueError(
            f"A source needs lattice, __len__ and __getitem__(slice), and {name} has no "
            f"{' or '.join(lacking or ['lattice'])}. Wrap an array in td_core.data.TensorSource, "
            "and a Dataset in data_modules.DatasetSource."
        )
    if not isinstance(source.lattice, Lattice):
        kind = type(source.lattice).__name__
        raise ValueError(f"{name}.lattice must be a td_core.Lattice, not a {kind}.")
    if not len(source):
        raise ValueError(f"{name} is empty; a source needs at least one row.")
    return read(source, 0, min(2, len(source))).shape[-1]


def read(source: LatticeSource, start: int, stop: int) -> Tensor:
    """Rows ``start`` to ``stop`` of any source, packed."""
    values = packed(source[start:stop], source.lattice)
    if len(values) != stop - start:
        raise ValueError(
            f"{type(source).__name__}[{start}:{stop}] gave {len(values)} rows. A source must "
            "answer a slice with one row per position."
        )
    return values


def take(source: LatticeSource, rows: Tensor) -> Tensor:
    """``(*rows.shape, n_valid, F)``: any rows of any source, each read once."""
    gathers = _has_own_take(type(source))
    if gathers and isinstance(source, TensorSource):
        return source.take(rows.flatten()).unflatten(0, rows.shape)
    distinct, position = rows.unique(return_inverse=True)
    if gathers and hasattr(source, "take"):
        values = packed(source.take(distinct), source.lattice)
    else:
        values = torch.cat([read(source, start, stop) for start, stop in runs(distinct)])
    if distinct.equal(rows):
        return values
    return values.index_select(0, position.flatten()).unflatten(0, rows.shape)


def _has_own_take(kind: type) -> bool:
    """False if an inherited ``take`` would skip a subclass's own ``__getitem__``."""
    for base in kind.__mro__:
        if "take" in vars(base) or "__getitem__" in vars(base):
            return "take" in vars(base) or not hasattr(kind, "take")
    return True


def runs(rows: Tensor) -> list[tuple[int, int]]:
    """The ``(start, stop)`` of each run of adjacent numbers in the sorted, distinct ``rows``."""
    breaks = rows.diff() > 1
    starts = torch.cat([rows[:1], rows[1:][breaks]])
    stops = torch.cat([rows[:-1][breaks], rows[-1:]]) + 1
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def packed(values: Any, lattice: Lattice) -> Tensor:
    """Rows in either form as floating-point ``(n, n_valid, F)``."""
    values = as_tensor(values)
    cells = tuple(values.shape[1:-1])
    if values.ndim >= 2 and cells == lattice.shape:
        values = lattice.gather(values)
    elif cells != (lattice.n_valid,):
        dense = [f"{n}={size}" for n, size in zip(lattice.names, lattice.shape, strict=True)]
        raise ValueError(
            f"The data has shape {tuple(values.shape)}, but its lattice needs "
            f"({', '.join(['n', *dense, 'features'])}) or the packed (n, {lattice.n_valid}, "
            "features). A single feature still takes an axis, of size 1."
        )
    return values if values.is_floating_point() else values.float()


def as_tensor(values: Any) -> Tensor:
    """Real numbers as a tensor, with NaN for the masked entries of a NumPy masked array."""
    if not isinstance(values, Tensor):
        import numpy as np

        array = np.asanyarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"The data must be real numbers, not {array.dtype}.")
        if isinstance(array, np.ma.MaskedArray):
            array = np.ma.filled(array.astype(np.result_type(array.dtype, np.float32)), np.nan)
        # Torch takes neither read-only memory, nor the other byte order, nor negative strides.
        native = array.dtype.newbyteorder("=")
        usable = array.flags.writeable and all(stride >= 0 for stride in array.strides)
        values = torch.from_numpy(np.array(array, dtype=native, copy=None if usable else True))
    if values.is_complex():
        raise ValueError(f"The data must be real numbers, not {values.dtype}.")
    return values


def open_npy(path: Path) -> Any:
    """The array in a ``.npy`` file, mapped read-only."""
    from numpy.lib.format import open_memmap

    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    try:
        return open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"{path} cannot be mapped as an array ({error}). Write it with numpy.save, from an "
            "array of numbers."
        ) from None


def _lattice_for(shape: tuple[int, ...], lattice: Lattice | None) -> Lattice:
    if len(shape) < 2:
        raise ValueError(
            f"The data has shape {tuple(shape)}, but needs (n, *shape, features). A single "
            "feature still takes an axis, of size 1."
        )
    return lattice or Lattice(shape[1:-1], time=True)
