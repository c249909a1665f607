"""A forecast's scores by lead, by label and by series, as tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from data_modules import SeriesDataModule
from td_lightning.outputs.tables import Column, cell_columns, frame_of, words

_WORST = 6
_MOST_GRID_SERIES = 2**16  # A large grid lists only its worst.
Scores = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Breakdown:
    """A column for each score of the model, and of each baseline, as in ``seasonal_mase``.

    Attributes:
        by_lead: A row for each lead. Lead 1 is the origin.
        by_label: A row for each label of each axis and, if there are several, for each target.
        by_series: A row for each series that was scored, from the highest MASE down.
        worst: The cell, the target and the MASE of the first few of those.
        by_variable: For a grid, a row for each variable, level and lead.
    """

    by_lead: pd.DataFrame
    by_label: pd.DataFrame
    by_series: pd.DataFrame
    worst: list[tuple[int, int, float]]
    by_variable: pd.DataFrame | None

    @classmethod
    def of(
        cls,
        data: SeriesDataModule,
        by_lead: Scores,
        by_group: Callable[[Tensor, int], Scores],
        of_fields: Scores,
    ) -> "Breakdown":
        """``by_group`` takes each series' group, as ``(N, F)``, and the number of groups."""
        lattice, names = data.lattice, data.info.targets
        n, k = lattice.n_valid, len(names)
        leads = frame_of(
            [("lead", np.arange(len(next(iter(by_lead.values())))) + 1), *_columns(by_lead)]
        )

        axes = [
            (axis, lattice.labels.get(axis, range(size)), at[:, None])
            for axis, size, at in zip(lattice.names, lattice.shape, lattice.coords.T, strict=True)
        ]
        if k > 1 or not axes:
            axes.append(("target", names, torch.arange(k)))
        parts = []
        for axis, labels, at in axes:
            if not (scores := by_group(at.expand(n, k), len(labels))):
                continue
            named = [("axis", axis), ("label", list(map(str, labels))), *_columns(scores)]
            parts.append(frame_of(named)[_scored(scores).numpy()])

        scores = by_group(torch.arange(n * k).view(n, k), n * k)
        order = (
            scores.get("mase", scores.get("rmse", torch.empty(0)))
            .nan_to_num(-1)
            .argsort(descending=True, stable=True)
        )
        order = order[_scored(scores)[order]][: _MOST_GRID_SERIES if data.info.grid else None]
        keys = cell_columns(lattice, lattice.names, lattice.coords[order // k])
        keys += [("target", words(names, order % k))] * (k > 1)
        series = frame_of([*keys, *_columns({name: x[order] for name, x in scores.items()})])
        worst = [
            (i // k, i % k, float(scores["mase"][i]))
            for i in order[: _WORST * ("mase" in scores)].tolist()
        ]
        fields = _by_variable(data, of_fields) if of_fields else None
        return cls(leads, pd.concat(parts, ignore_index=True), series, worst, fields)


def _by_variable(data: SeriesDataModule, scores: Scores) -> pd.DataFrame:
    """From ``(leads, levels, F)`` scores."""
    info, (leads, n_levels, _) = data.info, next(iter(scores.values())).shape
    levels = data.lattice.labels.get(info.vertical, range(n_levels)) if info.vertical else [None]
    rows = [
        (*info.levels.get(name, (name, level)), info.units.get(name), lead)
        for name in info.targets
        for level in levels
        for lead in range(1, leads + 1)
    ]
    keys = pd.DataFrame(rows, columns=["variable", "level", "units", "lead"]).dropna(
        axis=1, how="all"
    )
    if data.timeline.dated and len((gaps := data.timeline.seconds(0, 13).diff()).unique()) == 1:
        keys["hours"] = keys["lead"] * int(gaps[0]) / 3600
    flat = {name: x.permute(2, 1, 0).flatten() for name, x in scores.items()}
    return frame_of([*((str(name), column) for name, column in keys.items()), *_columns(flat)])


def _columns(scores: Scores) -> list[Column]:
    return [(name.replace("/", "_"), x.float().numpy()) for name, x in scores.items()]


def _scored(scores: Scores) -> Tensor:
    return ~torch.stack(list(scores.values())).isnan().all(0)
