"""The study's tables, as Markdown, and its picture."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from scripts.benchmarks.measuring import table
from scripts.depth_study.study import DELTA, PLAIN, RLS, SHORTER, WIDER, Study
from scripts.depth_study.training import Recipe

Runs = Mapping[str, Recipe]
_COLOURS = {PLAIN: "#30343f", WIDER: "#8d99ae", RLS: "#d1495b", DELTA: "#3a86b5"}


def print_search(study: Study, searches: Mapping[int, Runs]) -> None:
    """A row for each depth and variant, with its loss at each rate that it tried."""
    best = [(name, recipe) for runs in searches.values() for name, recipe in runs.items()]
    tried = {
        recipe: {run.lr: run for run in study.results if replace(run, lr=recipe.lr) == recipe}
        for _, recipe in best
    }
    rates = sorted({lr for runs in tried.values() for lr in runs})
    rows = []
    for name, recipe in best:
        losses = {lr: f"{study.loss(run):.3f}" for lr, run in tried[recipe].items()}
        losses[recipe.lr] = f"**{losses[recipe.lr]}**"
        rows.append([str(recipe.layers), name, f"{study.results[recipe]['parameters']:,}"])
        rows[-1] += [losses.get(lr, "") for lr in rates]
    header = ["Layers", "Model", "Parameters", *[f"Rate {lr:g}" for lr in rates]]
    table(f"Validation loss after {study.search_steps} steps, one seed", header, rows)


def print_seeds(study: Study, seeds: Sequence[Runs]) -> None:
    """A row for each variant. A seed's runs share their batches, so each seed is shown."""
    rows = []
    for name, first in seeds[0].items():
        losses = [study.loss(runs[name]) for runs in seeds]
        seconds = fmean(study.results[runs[name]]["seconds"] for runs in seeds)
        rows.append([name, f"{first.lr:g}", str(first.steps), f"{seconds:.0f}"])
        rows[-1] += [f"{fmean(losses):.3f}", ", ".join(f"{loss:.3f}" for loss in losses)]
    header = ["Model", "Rate", "Steps", "Seconds", "Validation loss", "By seed"]
    table(f"Fresh seeds, at {seeds[0][PLAIN].layers} layers", header, rows)


def picture(study: Study, seeds: Sequence[Runs]) -> Figure:
    """The training loss against steps and against seconds."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for name in seeds[0]:
        curves = [study.results[runs[name]]["curve"] for runs in seeds]
        # The first quarter would dwarf the differences.
        steps, seconds, losses = np.mean(curves, 0)[len(curves[0]) // 4 :].T
        style = {"color": _COLOURS.get(name, _COLOURS[RLS]), "ls": "--" if name == SHORTER else "-"}
        by_steps.plot(steps, losses, marker=".", label=name, **style)
        by_seconds.plot(seconds, losses, marker=".", **style)
    by_steps.set(xlabel="steps", ylabel="training loss since the last point, nats per byte")
    by_seconds.set(xlabel="CPU seconds on one thread")
    by_steps.legend(frameon=False)
    for axes in (by_steps, by_seconds):
        axes.grid(alpha=0.3)
    figure.suptitle(f"{seeds[0][PLAIN].layers} layers, mean of {len(seeds)} seed(s)")
    return figure
