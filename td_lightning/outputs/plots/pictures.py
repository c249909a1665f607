"""The picture that each task draws of its predictions. The user's words are never markup."""

import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps, dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.batching.loaders import Batch
from data_modules.timelines.calendars import CalendarTimeline
from data_modules.timelines.timeline import Timeline
from data_modules.timelines.units import DAY
from td_core.lattice import Lattice
from td_core.pipeline.model import Model

_TRUTH, _MODEL, _BASELINE = "#30343f", "#d1495b", "#3a86b5"
_PANELS, _CLASSES, _PIXELS = 6, 20, 512
_TITLE_LINE, _TITLE = 50, 140  # Letters. A line of that many capitals fits over a panel.


class Picture(Figure):
    """A figure that a notebook shows even though pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def origins_picture(
    data: SeriesDataModule,
    series: Mapping[tuple[int, int], str],
    forecasts: Mapping[int, Tensor],
    levels: Sequence[float],
    title: str,
    seasonal: Tensor | None = None,
) -> Figure:
    """Some series, with the forecasts from one or more origins and the history before those.

    Args:
        series: Each panel's cell and target, and what to add to its title.
        forecasts: By origin, ``(steps, N, F, levels)`` quantiles, or with no levels one forecast.
        seasonal: That baseline's forecast from the last origin.
    """
    steps = len(next(iter(forecasts.values())))
    first = max(0, min(forecasts) - max(3 * steps, 3 * data.season, 24))
    stop = min(len(data.rows), max(forecasts) + steps)
    truth = data.rows[first:stop]
    when = _stamps(data, first, max(forecasts) + steps - first)
    middle = list(levels).index(0.5) if levels else 0
    figure = Picture(layout="constrained")
    for axes, at in _panels(figure, data, series):
        axes.plot(when[: len(truth)], truth[at], ".-", color=_TRUTH, lw=1, ms=3, label="observed")
        for origin, forecast in forecasts.items():
            ahead, ours = when[origin - first :][:steps], forecast[at]
            named = "_" * (origin != min(forecasts))  # Matplotlib's legend skips such names.
            line = ours[:, middle]
            axes.plot(ahead, line, ".-", color=_MODEL, lw=1.8, ms=4, label=f"{named}forecast")
            for i in range(max(min(middle, len(levels) - 1 - middle), len(levels) > 1)):
                label = f"{named}quantiles {levels[i]} to {levels[-1 - i]}"
                band = ours[:, i], ours[:, -1 - i]
                axes.fill_between(ahead, *band, color=_MODEL, alpha=0.2, lw=0, label=label)
            axes.axvline(ahead[0], color="0.8", lw=1, zorder=0)
        if seasonal is not None:
            axes.plot(when[-steps:], seasonal[at], ":", color=_BASELINE, label="seasonal")
    return _finished(figure, title)


def examples_picture(examples: Sequence[tuple[Tensor, Tensor]]) -> Figure:
    """Unrelated series, each with a ``(steps, 3)`` low, middle and high forecast of its end."""
    figure = Picture(figsize=(10, 1 + 1.5 * len(examples)), layout="constrained")
    panels = figure.subplots(len(examples), squeeze=False).flat
    for axes, (truth, forecast) in zip(panels, examples, strict=True):
        truth, ahead = truth[-6 * len(forecast) :], range(1, len(forecast) + 1)
        when = range(ahead.stop - len(truth), ahead.stop)
        low, middle, high = forecast.T
        axes.plot(when, truth, ".-", color=_TRUTH, lw=1, ms=3, label="made up")
        axes.plot(ahead, middle, color=_MODEL, lw=1.8, label="forecast")
        axes.fill_between(ahead, low, high, color=_MODEL, alpha=0.2, lw=0, label="80% interval")
    return _finished(figure, "Forecasts of made-up series, by lead")


def imputation_picture(data: SeriesDataModule, split: str, batch: Batch, filled: Tensor) -> Figure:
    """One window's visible values, those that were hidden, and the ``(T, N, F)`` filled series."""
    shown, hidden = batch["values"][0], batch["targets"][0]
    when = _stamps(data, start := int(batch["start"][0]), len(shown))
    figure = Figure(layout="constrained")
    # A series with nothing hidden has nothing to show, so it counts as one that never varies.
    truth = torch.where(shown.isnan(), hidden, shown) * ~hidden.isnan().all(0)
    for axes, at in _panels(figure, data, most_varying(truth)):
        gaps = shown[at].isnan().numpy()
        axes.plot(when, filled[at], color=_MODEL, lw=1, alpha=0.5)
        axes.plot(when, shown[at], ".-", color=_TRUTH, lw=1, ms=3, label="shown")
        axes.plot(when, hidden[at], "o", color=_BASELINE, mfc="none", ms=5, label="hidden")
        axes.plot(when[gaps], filled[at][gaps], ".", color=_MODEL, label="imputed")
    label = data.timeline.label
    span = f"{label(start)} to {label(start + len(shown) - 1)}"
    return _finished(figure, f"Imputation of the last {split} window, {span}")


def confusion_picture(classes: Sequence[str], split: str, true: Tensor, guess: Tensor) -> Figure:
    """How often each class was taken for each other. Rare classes share a last row and column."""
    true, guess = true[true >= 0], guess[true >= 0]
    kept = true.bincount(minlength=len(classes)).argsort(descending=True, stable=True)
    kept = kept[:_CLASSES].sort().values
    place = torch.full((len(classes),), len(kept)).index_put_((kept,), torch.arange(len(kept)))
    names = [short(classes[i], 16) for i in kept] + ["(others)"] * (len(classes) > len(kept))
    n = len(names)
    counts = (place[true] * n + place[guess]).bincount(minlength=n * n).view(n, n)
    shares = counts / counts.sum(1, keepdim=True).clamp(1)

    figure = Figure((3.5 + 0.35 * n, 3 + 0.35 * n), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for i, j in counts.nonzero().tolist():
        colour = "white" if shares[i, j] > 0.6 else _TRUTH
        axes.text(j, i, str(int(counts[i, j])), ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(n), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(n), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    figure.suptitle(f"{int((true == guess).sum()):,} right of {len(true):,} {split} samples")
    return figure


def cell_picture(model: Model, split: str, batch: Batch, prediction: Tensor) -> Figure:
    """A row per sample: its first feature, its targets, and the ``(B, N)`` prediction."""
    targets = batch["targets"]
    names: Any = model.features.outputs
    style: dict[str, Any]
    if targets.is_floating_point():
        truth, what = targets[..., 0], short(names[0], 20)
        both = torch.cat([truth[~truth.isnan()], prediction.flatten()])
        style = {"cmap": "viridis", "vmin": float(both.min()), "vmax": float(both.max())}
    else:
        truth, what = torch.where(targets >= 0, targets, torch.nan), "class"
        palette = "tab10" if len(names) <= 10 else "tab20" if len(names) <= 20 else "turbo"
        top = max(len(names), 10 if palette == "tab10" else 20)
        style = {"cmap": palette, "vmin": -0.5, "vmax": top - 0.5}

    figure = Figure((9, 1 + 2.2 * len(truth)), layout="constrained")
    grid = figure.subplots(len(truth), 3, squeeze=False)
    columns = {"input": batch["values"][..., 0], f"true {what}": truth}
    columns[f"predicted {what}"] = prediction
    for column, (title, cells) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title, parse_math=False, size=10)
        planes, where = _planes(model.lattice, cells)
        for axes, plane in zip(column, planes, strict=True):
            look = {"cmap": "cividis"} if title == "input" else style
            image = axes.imshow(plane, aspect="auto", interpolation="nearest", **look)
            axes.set(xticks=[], yticks=[])
    for axes, sample in zip(grid[:, 0], batch["index"].tolist(), strict=True):
        axes.set_ylabel(f"sample {sample}")
    if targets.is_floating_point():
        figure.colorbar(image, ax=grid[:, 2], shrink=0.6)
    elif len(names) <= _CLASSES:
        swatches = [Patch(color=colormaps[palette](i)) for i in range(len(names))]
        legend = figure.legend(swatches, ["" for _ in names], loc="outside right center")
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=short(name, 20), parse_math=False)
    figure.suptitle(f"Samples of the {split} split{where}", parse_math=False)
    return figure


def _planes(lattice: Lattice, cells: Tensor) -> tuple[Tensor, str]:
    """``(B, N)`` as images of the two longest axes, at the fullest position of the others."""
    coords = torch.cat([lattice.coords, torch.zeros(lattice.n_valid, 2, dtype=torch.long)], 1)
    sizes = torch.tensor([*lattice.shape, 1, 1])
    drawn = sizes.argsort(descending=True, stable=True)[:2].sort().values
    rest = [i for i in range(lattice.rank) if i not in drawn]
    inside, where = torch.ones(lattice.n_valid, dtype=torch.bool), ""
    if rest:
        slices, counts = coords[:, rest].unique(dim=0, return_counts=True)
        fullest = slices[counts.argmax()]
        inside = (coords[:, rest] == fullest).all(1)
        where = ", at " + cell_name(lattice, [lattice.names[i] for i in rest], fullest.tolist())
    pixels = sizes[drawn].clamp(max=_PIXELS)
    row, column = (coords[inside][:, drawn] * pixels // sizes[drawn]).T
    planes = torch.full((len(cells), *pixels.tolist()), torch.nan)
    planes[:, row, column] = cells[:, inside].float()
    return planes, where


def most_varying(truth: Tensor) -> dict[tuple[int, int], str]:
    """The ``series`` to draw of ``(T, N, F)`` values: those that vary most."""
    return largest((truth - truth.nanmean(0)).abs().nansum(0), torch.arange(truth.shape[1]))


def largest(size: Tensor, cells: Tensor) -> dict[tuple[int, int], str]:
    """The ``series`` to draw among ``cells``, by their ``(N, F)`` size and by turns of target."""
    ranked = cells[size[cells].argsort(dim=0, descending=True, stable=True)[:_PANELS]]
    series = [(cell, target) for row in ranked.tolist() for target, cell in enumerate(row)]
    return dict.fromkeys(series[:_PANELS], "")


def _panels(
    figure: Figure, data: SeriesDataModule, series: Mapping[tuple[int, int], str]
) -> Iterator[tuple[Axes, tuple[slice, int, int]]]:
    """A panel for each cell and target, titled with its labels and the text given for it."""
    columns = min(len(series), 2)
    rows = math.ceil(len(series) / columns)
    figure.set_size_inches(11, 1 + 2.4 * rows)
    lattice, info = data.lattice, data.info
    for i, ((cell, target), more) in enumerate(series.items()):
        axes = figure.add_subplot(rows, columns, i + 1)
        name = cell_name(lattice, lattice.names, lattice.coords[cell].tolist(), _TITLE)
        axes.set_title(
            textwrap.fill(name + more, _TITLE_LINE), loc="left", size=10, parse_math=False
        )
        if info.targets_axis is None:
            axes.set_ylabel(short(info.targets[target], 24), parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        if (timeline := info.timeline) and _is_drawn_by_step(timeline):
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            axes.xaxis.set_major_formatter(partial(_tick, timeline))
        elif timeline and timeline.dated:
            locator = dates.AutoDateLocator(minticks=3, maxticks=8)
            # Its offset would name the last tick's month, which may lie past the window.
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=False))
            axes.xaxis.set_major_locator(locator)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        yield axes, (slice(None), cell, target)


def _is_drawn_by_step(timeline: Timeline) -> bool:
    """Matplotlib knows only the standard calendar, and would give closed hours most of the room."""
    return isinstance(timeline, CalendarTimeline) or 0 < timeline.slot < DAY


def _stamps(data: SeriesDataModule, start: int, length: int) -> np.ndarray:
    timeline = data.timeline
    steps = start + np.arange(length)
    return steps if _is_drawn_by_step(timeline) else timeline.local(steps)


def _tick(timeline: Timeline, step: float, _: int) -> str:
    return timeline.label(round(step)).replace(" ", "\n")


def cell_name(
    lattice: Lattice, axes: Sequence[str], position: Sequence[int], limit: int = 60
) -> str:
    """The labels at a position on some axes, as in ``store north, product tea``."""
    labels = lattice.labels
    named = zip(axes, position, strict=True)
    return short(", ".join(f"{a} {labels[a][i] if a in labels else i}" for a, i in named), limit)


def short(text: str, limit: int) -> str:
    """``text``, cut to at most ``limit`` characters."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _finished(figure: Figure, title: str) -> Figure:
    figure.suptitle(title)
    handles, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
    return figure
