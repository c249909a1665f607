"""Predictions as an ``xarray.Dataset`` that is laid out as its source, and as NetCDF or zarr."""

import math
import os
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from data_modules import SampleDataModule, SeriesDataModule
from data_modules.batching.any_size import all_sizes
from data_modules.reading.reader import Reader
from data_modules.sources.arrays.layout import Layout
from td_core.files import replacing
from td_core.lattice.padding import inside
from td_lightning.outputs.tables import files_of

if TYPE_CHECKING:
    from xarray import Dataset

_NEEDS = {".nc": ("xarray", "netCDF4"), ".zarr": ("xarray", "zarr")}
_QUANTILE = "quantile"
# An array past this size must have a value in this share of its entries.
_MOST_ENTRIES, _LEAST_DENSITY = 2**28, 0.01


@dataclass(frozen=True)
class Field:
    """One variable of a dataset.

    Args:
        values: ``(rows, N)`` in the data module's packed order, and then any quantiles.
        like: The source's variable, whose units and precision it has.
        levels: The levels of those quantiles.
        attributes: Any of its own.
    """

    values: Tensor
    like: str = ""
    levels: Sequence[float] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


def series_dataset(data: SeriesDataModule, steps: Tensor, fields: Mapping[str, Field]) -> "Dataset":
    """The ``fields``, whose rows are the given steps."""
    reader, timeline = data.reader_of("predict"), data.timeline
    if layout := _layout(reader):
        return _dataset(reader, layout.rows, layout.times(timeline, steps.numpy()), fields)
    name = timeline.names[0] if len(timeline.names) == 1 else "time"
    return _dataset(reader, name, (name, timeline.stamps(steps.numpy())), fields)


def sample_dataset(data: SampleDataModule, index: Tensor, fields: Mapping[str, Field]) -> "Dataset":
    """The ``fields``, whose rows are the source's samples at ``index``.

    xarray aligns samples that have no labels by position. So those all get a row, which is NaN if
    there is no prediction for it.
    """
    reader = data.reader_of("predict")
    if reader.info.any_size:
        own = inside(all_sizes(reader)[index], reader.lattice.shape).flatten(1)
        fields = {
            name: replace(f, values=f.values.where(own, torch.nan)) for name, f in fields.items()
        }
    layout = _layout(reader)
    dim, rows = layout.rows if layout else "sample", index
    labels = layout.samples(np.arange(len(reader))) if layout else None
    if layout is None:
        dataset = _dataset(reader, dim, (dim, index.numpy()), fields)
    elif labels is not None and len(np.unique(labels.values)) == len(reader):
        dataset = _dataset(reader, dim, labels[index.numpy()], fields)
    else:
        dataset, rows = _dataset(reader, dim, labels, fields, index), torch.arange(len(reader))
    if (files := files_of(reader)) is None or "file" in (*dataset.variables, *dataset.dims):
        return dataset
    return dataset.assign_coords(file=(dim, np.array(files, object)[rows.numpy()]))


def _layout(reader: Reader) -> Layout | None:
    layout = getattr(reader.source, "layout", None)
    return layout if isinstance(layout, Layout) else None


def _dataset(
    reader: Reader, rows: str, labels: Any, fields: Mapping[str, Field], at: Tensor | None = None
) -> "Dataset":
    """``labels`` is the coordinate of the ``rows``. With ``at``, the fields hold only those."""
    import xarray

    layout, lattice = _layout(reader), reader.source.lattice
    stored = layout.file.dataset.variables if layout else {}
    dims = (rows, *(layout.axes if layout else lattice.names))
    if layout:
        dataset = layout.surroundings([f.like for f in fields.values() if f.like in stored])
        order = stored[reader.info.targets[0]].dims
    else:
        dataset, order = (
            xarray.Dataset(coords={k: list(v) for k, v in lattice.labels.items()}),
            dims,
        )
    if labels is not None:
        dataset = dataset.assign_coords({rows: labels})
    for name, each in fields.items():
        while name in dataset.variables or name in dims:
            name += "_"
        values, attributes, own = _on_grid(reader, each.values, at), {}, order
        if layout and each.like in stored:
            like = stored[each.like]
            attributes = layout.attributes(each.like)
            own = like.dims if set(like.dims) == set(dims) else order
            values = values.astype(like.dtype if like.dtype.kind == "f" else np.float32, copy=False)
        extra = (_QUANTILE,) * bool(each.levels)
        variable = xarray.Variable((*dims, *extra), values, attributes | dict(each.attributes))
        dataset[name] = variable.transpose(*extra, *own)
        if each.levels:
            dataset = dataset.assign_coords({_QUANTILE: list(each.levels)})
    return dataset


def _on_grid(reader: Reader, values: Tensor, at: Tensor | None) -> np.ndarray:
    """``(rows, N, ...)`` to ``(rows, *shape, ...)`` in the source's order, NaN where absent."""
    lattice, own = reader.source.lattice, reader.own_cells
    shape = (len(values) if at is None else len(reader), lattice.n_cells, *values.shape[2:])
    if math.prod(shape) > _MOST_ENTRIES and lattice.n_valid < _LEAST_DENSITY * lattice.n_cells:
        raise ValueError(
            f"Only {lattice.n_valid:,} of the lattice's {lattice.n_cells:,} cells exist, so an "
            "array of the predictions would be huge and almost empty. Write a table instead."
        )
    dense = torch.full(shape, torch.nan if values.is_floating_point() else 0, dtype=values.dtype)
    at = torch.arange(len(values)) if at is None else at
    dense[at[:, None], lattice.cells[own[own >= 0]]] = values[:, own >= 0]
    dense = dense.float() if dense.dtype in (torch.float16, torch.bfloat16) else dense
    return dense.view(shape[0], *lattice.shape, *shape[2:]).numpy()


def is_array_path(path: str | os.PathLike[str] | None) -> bool:
    """Whether ``path`` names a NetCDF file or a zarr store."""
    return path is not None and Path(path).suffix.lower() in _NEEDS


def check_array_path(path: Path) -> None:
    """Refuse a path that ``write_dataset`` cannot write, for a caller to ask before it works."""
    if not is_array_path(path):
        raise ValueError(f"Cannot write arrays to {path}. End the name in {' or '.join(_NEEDS)}.")
    if lacking := " ".join(name for name in _NEEDS[path.suffix.lower()] if not find_spec(name)):
        raise ValueError(f"Writing {path} needs more packages: pip install {lacking}.")
    zarr = path.suffix.lower() == ".zarr"
    is_store = any((path / name).is_file() for name in ("zarr.json", ".zgroup"))
    if path.exists() and not (is_store if zarr else path.is_file()):
        raise ValueError(
            f"{path} exists and is not a {'zarr store' if zarr else 'file'}, so it will not be "
            "replaced. Choose another name."
        )


def write_dataset(dataset: "Dataset", path: Path) -> None:
    """Write ``dataset`` as the path's suffix says. An older one stays until the new is whole."""
    check_array_path(path)
    with warnings.catch_warnings():
        # xarray then chooses finer units by itself, and the times stay exact.
        warnings.filterwarnings("ignore", "Times can't be serialized faithfully")
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        if path.suffix.lower() == ".nc":
            # NetCDF reads a slash as a group.
            names = {
                name: str(name).replace("/", "_") for name in (*dataset.variables, *dataset.dims)
            }
            with replacing(path) as partial:
                dataset.rename({k: v for k, v in names.items() if k != v}).to_netcdf(
                    partial, engine="netcdf4"
                )
            return
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            dataset.to_zarr(partial, mode="w")
            if path.exists():  # A kill while deleting it in place would leave half a store.
                path.rename(partial.with_suffix(".old"))
            partial.rename(path)
            shutil.rmtree(partial.with_suffix(".old"), ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
