"""What ``td inspect`` prints and draws: the data as training would see it."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor

from data_modules.modules.base import LatticeDataModule
from data_modules.modules.series import SeriesDataModule
from td_core.lattice import Lattice
from td_lightning.outputs.console import not_yet_shown
from td_lightning.outputs.plots.maps import data_maps, has_maps

PICTURE, MAPS = "observed.png", "maps.png"
_BINS = 500  # along each side of the picture, however large the data
_CHUNK_VALUES = 2**22


@dataclass
class _Census:
    """Counts from one pass over the data."""

    share: Tensor  # (cell bins, row bins): the share of target values that are observed
    count: Tensor  # (F,): observed values
    low: Tensor  # (F,)
    high: Tensor  # (F,)
    n_rows: int


def inspect(datamodule: LatticeDataModule, folder: str | os.PathLike[str]) -> Path:
    """Print what was read and decided, and draw what is observed. Returns the picture's path.

    The report comes before the check that the data can train, since it often shows why it cannot.
    """
    census = _take_census(datamodule)
    source: Any = getattr(datamodule, "source", None)
    rows = source.describe() if hasattr(source, "describe") else {}
    rows |= datamodule.describe()
    for axis, labels in datamodule.lattice.labels.items():
        rows[f"labels of {axis}"] = _some(labels)
    for name, words in datamodule.info.categories.items():
        rows[f"words of {name}"] = _some(words)

    console = Console(highlight=False)
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold")
    summary.add_column(overflow="fold")
    for name, fact in rows.items():
        summary.add_row(_text(name), _text(fact))
    console.print(summary, "", _features(datamodule, census), "", sep="\n")
    for note in not_yet_shown(datamodule.info.notes):
        console.print(_text(f"Note: {note}"), style="yellow", soft_wrap=True)
    for doubt in datamodule.info.doubts:
        console.print(
            _text(f"A forecaster would refuse this: {doubt}"), style="red", soft_wrap=True
        )

    path = Path(folder, PICTURE)
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a label in a script the font lacks
        _draw(datamodule, census).savefig(path, dpi=120)
        console.print(_text(f"What is observed is drawn in {path}"), soft_wrap=True)
        if has_maps(datamodule):
            data_maps(datamodule).savefig(maps := path.with_name(MAPS), dpi=120)
            console.print(_text(f"Maps of the data are in {maps}"), soft_wrap=True)
    datamodule.setup("fit")
    return path


def _printable(text: object, limit: int | None = None) -> str:
    """Text with its control characters spelt out, so that it cannot steer a terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    return shown if limit is None or len(shown) <= limit else shown[: limit - 1] + "…"


def _text(text: object) -> Text:
    return Text(_printable(text))


def _some(words: Iterable[object]) -> str:
    shown = [_printable(word, 40) for word in words]
    return ", ".join(shown if len(shown) <= 16 else [*shown[:10], "...", *shown[-3:]])


def _take_census(datamodule: LatticeDataModule) -> _Census:
    n_valid, info = datamodule.lattice.n_valid, datamodule.info
    rows = datamodule.rows
    n_rows, n_features, n_targets = len(rows), len(info.features), len(info.targets)
    row_bin, cell_bin = (torch.arange(n) * min(n, _BINS) // n for n in (n_rows, n_valid))
    seen = torch.zeros(int(row_bin[-1]) + 1, int(cell_bin[-1]) + 1, dtype=torch.float64)
    count = torch.zeros(n_features, dtype=torch.long)
    low, high = torch.full((n_features,), torch.inf), torch.full((n_features,), -torch.inf)
    size = max(1, _CHUNK_VALUES // (n_valid * n_features))
    for start in range(0, n_rows, size):
        values = rows[start : start + size]
        observed = ~values.isnan()
        count += observed.sum((0, 1))
        low = torch.minimum(low, values.where(observed, torch.inf).amin((0, 1)))
        high = torch.maximum(high, values.where(observed, -torch.inf).amax((0, 1)))
        by_cell = seen.new_zeros(len(values), seen.shape[1])
        by_cell.index_add_(1, cell_bin, observed[..., :n_targets].sum(-1).double())
        seen.index_add_(0, row_bin[start : start + size], by_cell)
    possible = row_bin.bincount()[:, None] * cell_bin.bincount() * n_targets
    return _Census((seen / possible).T, count, low, high, n_rows)


def _features(datamodule: LatticeDataModule, census: _Census) -> Table:
    info, lattice = datamodule.info, datamodule.lattice
    table = Table("feature", "role", "observed", "values", box=None, pad_edge=False)
    roles = ["target" if lattice.time else "input"] * len(info.targets)
    roles += ["past only"] * len(info.past) + ["known ahead"] * len(info.known)
    total = census.n_rows * lattice.n_valid
    for i, (name, role) in enumerate(zip(info.features, roles, strict=True)):
        count = int(census.count[i])
        values = f"{census.low[i]:.6g} to {census.high[i]:.6g}" if count else "none"
        if name in info.categories:
            values = f"text, {len(info.categories[name]):,} words"
        # Rounded down, so that 100% means all.
        observed = f"{count:,} ({1000 * count // total / 10:g}%)"
        table.add_row(_text(name), role, observed, values)
    return table


def _draw(datamodule: LatticeDataModule, census: _Census) -> Figure:
    lattice = datamodule.lattice
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    if lattice.rank >= 2:
        axes, beside = figure.subplots(1, 2, width_ratios=(2, 1))
        _draw_cells(beside, lattice)
    else:
        axes = figure.subplots()
    image = axes.imshow(
        100 * census.share.numpy(),
        cmap="Blues",
        vmin=0,
        vmax=100,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, census.n_rows - 0.5, lattice.n_valid - 0.5, -0.5),
    )
    figure.colorbar(image, ax=axes, label="% observed", pad=0.01)
    cells = _spread(lattice.n_valid, 24)
    names = [
        " / ".join(_label(lattice, axis, i) for axis, i in zip(lattice.names, at, strict=True))
        for at in lattice.coords[cells].tolist()
    ]
    axes.set_yticks(cells, names, parse_math=False, fontsize=8)
    axes.set_ylabel(_printable(" / ".join(lattice.names), 60), parse_math=False)
    axes.set_title("Observed values in each valid cell", loc="left", pad=18)
    timeline = datamodule.info.timeline
    if timeline is None or datamodule.info.runs:
        axes.set_xlabel("sample" if timeline is None else "the runs' steps, end to end")
    else:
        steps = _spread(census.n_rows, 6)
        axes.set_xticks(steps, [timeline.label(s).replace(" ", "\n", 1) for s in steps], fontsize=8)
    if isinstance(datamodule, SeriesDataModule):
        for split, (start, stop) in datamodule.bounds.items():
            if stop > start:
                axes.axvline(start - 0.5, color="tab:orange", visible=start > 0)
                where = axes.get_xaxis_transform()
                axes.text((start + stop - 1) / 2, 1.01, split, ha="center", transform=where)
    return figure


def _draw_cells(axes: Axes, lattice: Lattice) -> None:
    """Where the valid cells lie, seen along all but the two longest axes."""
    pair = sorted(np.argsort(lattice.shape, kind="stable")[-2:])
    height, width = sizes = [lattice.shape[i] for i in pair]
    counts, _ = np.histogramdd(
        lattice.coords[:, pair].numpy(),
        bins=[min(size, _BINS // 4) for size in sizes],
        range=[(0, size) for size in sizes],
    )
    axes.imshow(
        np.ma.masked_equal(counts, 0),
        cmap=colormaps["Greens"].with_extremes(bad="white"),
        vmin=-counts.max(),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),
    )
    for side, i, n_ticks in zip((axes.yaxis, axes.xaxis), pair, (24, 12), strict=True):
        name, ticks = lattice.names[i], _spread(lattice.shape[i], n_ticks)
        labels = [_label(lattice, name, tick) for tick in ticks]
        side.set_ticks(ticks, labels, parse_math=False, fontsize=8)
        side.set_label_text(_printable(name, 40), parse_math=False)
    axes.tick_params("x", labelrotation=90)
    axes.set_title(f"{lattice.n_valid:,} of {lattice.n_cells:,} cells exist", loc="left", pad=18)


def _spread(size: int, most: int) -> list[int]:
    return np.linspace(0, size - 1, min(size, most)).round().astype(int).tolist()


def _label(lattice: Lattice, axis: str, position: int) -> str:
    return _printable(lattice.labels[axis][position] if axis in lattice.labels else position, 16)
