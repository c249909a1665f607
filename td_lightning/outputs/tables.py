"""Predictions as tables, under the user's labels, time stamps and column names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.batching.any_size import all_sizes
from data_modules.reading.reader import Reader
from data_modules.reading.summands import summands
from td_core.lattice import Lattice
from td_core.lattice.padding import inside

Column = tuple[str, Any]


def series_table(
    data: SeriesDataModule,
    steps: Tensor,
    parts: Mapping[str, Tensor],
    omitted: Tensor | None = None,
    totals: Sequence[Sequence[str]] = (),
    sums: Mapping[str, Sequence[str]] | None = None,
) -> pd.DataFrame:
    """A row per cell and step, and a column per target and part.

    Args:
        data: Names the cells, steps and targets.
        steps: ``(T,)`` step numbers.
        parts: ``(T, N, F)`` tensors, by what their columns add to a target's name.
        omitted: ``(N,)``: the cells to leave out.
        totals: For each total, the axes that it keeps. Its rows follow the cells'. They hold the
            sums of the ``_mean`` and ``_actual`` parts, and are null in the other columns.
        sums: The labels that are totals already, if not those in the data's ``info``.
    """
    if omitted is None:
        omitted = torch.zeros(data.lattice.n_valid, dtype=torch.bool)
    table, axes, times = _cell_rows(data, steps, parts, omitted)
    if not totals:
        return table
    values = table.columns[len(axes) + len(times) :]
    means, actuals = (
        list(values[list(parts).index(part) :: len(parts)]) if part in parts else []
        for part in ("_mean", "_actual")
    )
    # In float32 a total would be rounded, and whole-number labels could not be null.
    kinds = {axis: "Int64" for axis in axes if table[axis].dtype.kind in "iu"}
    kinds |= dict.fromkeys(means + actuals, "float64")
    tables = [table.astype(kinds)]
    for kept in totals:
        left_out = ~summands(data.lattice, data.info.sums if sums is None else sums, kept)
        rows = _cell_rows(data, steps, parts, omitted | left_out)[0] if left_out.any() else table
        rows, keys = rows.astype(kinds), [*kept, *times]
        total = rows.groupby(keys, sort=False)[means + actuals].sum(min_count=1)
        for mean, actual in zip(means, actuals, strict=False):
            # The truth of a total is unknown if that of any series in its forecast is.
            unknown = rows[mean].notna() & rows[actual].isna()
            total[actual] = total[actual].mask(
                unknown.groupby([rows[key] for key in keys], sort=False).any()
            )
        tables.append(total.reset_index())
    return pd.concat(tables, ignore_index=True).astype(tables[0].dtypes)


def _cell_rows(
    data: SeriesDataModule, steps: Tensor, parts: Mapping[str, Tensor], omitted: Tensor
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The table with no totals, and the names of its label and time columns."""
    lattice, info = data.lattice, data.info
    axes, coords = list(lattice.names), lattice.coords
    if omitted.any():
        coords, parts = coords[~omitted], {key: part[:, ~omitted] for key, part in parts.items()}
    names: Sequence[object] = info.targets
    if info.targets_axis is not None:  # it was the user's columns, and becomes them again
        at = axes.index(info.targets_axis)
        names = lattice.labels.get(axes.pop(at)) or range(lattice.shape[at])
        column, others = coords[:, at], [i for i in range(lattice.rank) if i != at]
        unique, row = np.unique(coords[:, others].numpy(), axis=0, return_inverse=True)
        coords, row = torch.from_numpy(unique), row.ravel()  # NumPy 2.0.0 gives it two axes.
        parts = {
            suffix: _widened(part, torch.from_numpy(row), column, (len(coords), len(names)))
            for suffix, part in parts.items()
        }

    timeline = data.timeline
    columns = cell_columns(lattice, axes, coords.repeat_interleave(len(steps), 0))
    columns += timeline.columns(steps.repeat(len(coords)).numpy()).items()
    targets = [
        (f"{name}{suffix}", part[..., i].T.flatten().numpy())
        for i, name in enumerate(names)
        for suffix, part in parts.items()
    ]
    table = frame_of(columns + targets)
    keys = list(table.columns[: len(columns)])
    return table, keys[: len(axes)], keys[len(axes) :]


def sample_table(
    index: Tensor, reader: Reader, columns: Mapping[str, Any], per_cell: bool = True
) -> pd.DataFrame:
    """``columns`` after each row's sample number, its file if it has one, and perhaps its cell."""
    lattice, cells = reader.lattice, []
    if per_cell:
        coords, sizes = (
            lattice.coords.repeat(len(index), 1),
            all_sizes(reader)[index] if reader.info.any_size else None,
        )
        index = index.repeat_interleave(lattice.n_valid)
        if sizes is not None:
            kept = inside(sizes, lattice.shape).flatten()
            coords, index = coords[kept], index[kept]
            columns = {name: values[kept.numpy()] for name, values in columns.items()}
        cells = cell_columns(lattice, lattice.names, coords)
    files = files_of(reader)
    named = [] if files is None else [("file", words(files, index))]
    return frame_of([("sample", index.numpy()), *named, *cells, *columns.items()])


def files_of(reader: Reader) -> list[str] | None:
    """The file of each sample, if the source names one for each."""
    files = getattr(reader.source, "sample_files", None)
    named = isinstance(files, list | tuple) and len(files) == len(reader)
    return list(map(str, files or ())) if named else None


def words(vocabulary: Sequence[object], codes: Tensor) -> Any:
    """The entries of ``vocabulary`` at ``codes``, each with the type that it had."""
    return pd.Series(vocabulary).array.take(codes.numpy())


def _widened(part: Tensor, row: Tensor, column: Tensor, shape: tuple[int, int]) -> Tensor:
    wide = part.new_full((len(part), *shape), torch.nan if part.is_floating_point() else 0)
    wide[:, row, column] = part[..., 0]
    return wide


def cell_columns(lattice: Lattice, axes: Iterable[str], coords: Tensor) -> list[Column]:
    """For each axis, the labels at ``coords``."""
    labels = lattice.labels
    return [
        (axis, words(labels[axis], at) if axis in labels else at.numpy())
        for axis, at in zip(axes, coords.T, strict=True)
    ]


def frame_of(columns: Iterable[Column]) -> pd.DataFrame:
    """A name that is taken, as by an axis called ``class``, gains an underscore."""
    named: dict[str, Any] = {}
    for name, values in columns:
        while name in named:
            name += "_"
        named[name] = values
    return pd.DataFrame(named)
