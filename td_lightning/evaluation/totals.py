"""Totals: the sums of all the series that share their labels on some axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from td_core.checks import one_of
from td_core.lattice import Lattice


@dataclass(frozen=True, eq=False)
class Total:
    """One way of summing the cells.

    Attributes:
        name: What its scores' names start with, as in ``store_total``.
        groups: ``(n_valid,)``: the sum to which each cell belongs.
        size: The number of sums.
    """

    name: str
    groups: Tensor
    size: int

    def of(self, values: Tensor) -> Tensor:
        """``(T, n_valid, F)`` to ``(T, size, F)``: the sums of what is observed, or NaN."""
        parts = torch.stack([values.nan_to_num(0), (~values.isnan()).to(values.dtype)])
        sums = parts.new_zeros(2, len(values), self.size, values.shape[2])
        total, count = sums.index_add_(2, self.groups, parts)
        return total.where(count > 0, torch.nan)


def checked_totals(totals: object) -> list[list[str]]:
    """A task's ``totals``, which must be lists of axes, each given once."""
    lists = (list, tuple)
    if not isinstance(totals, lists) or not all(isinstance(kept, lists) for kept in totals):
        raise ValueError(
            f"totals must list, for each total, the axes that it keeps, not {totals!r}. "
            "[[store], []] gives the sums by store and the overall sum."
        )
    distinct = {frozenset(kept): list(dict.fromkeys(map(str, kept))) for kept in totals}
    return list(distinct.values())


def totals_of(
    totals: Sequence[Sequence[str]], lattice: Lattice, targets_axis: str | None
) -> list[Total]:
    """The totals that keep the given axes. Different targets are never added to each other."""
    axes, found = [name for name in lattice.names if name != targets_axis], []
    for kept in totals:
        if targets_axis and (targets_axis in kept or len(kept) == len(axes)):
            raise ValueError(
                f"The total {list(kept)} in model.totals names the targets_axis, {targets_axis!r}, "
                "or sums over it alone. Its labels are columns, which may differ in their units, "
                f"so each has totals of its own. To add them up, give a long table with "
                f"{targets_axis!r} among its `axes`."
            )
        for axis in kept:
            one_of("axis in model.totals", axis, axes)
        if len(kept) == len(axes):
            raise ValueError(
                f"The total {list(kept)} in model.totals keeps every axis, so it sums nothing. "
                "Remove it. For a forecast of each series' mean, set model.mean: true."
            )
        key = torch.zeros(lattice.n_valid, dtype=torch.long)
        for i, name in enumerate(lattice.names):
            if name in kept or name == targets_axis:
                key = key * lattice.shape[i] + lattice.coords[:, i]
        distinct, groups = key.unique(return_inverse=True)
        name = "_".join([*kept, "total"]).replace("/", "_")  # A slash marks a baseline's score.
        found.append(Total(name, groups, len(distinct)))
    return found
