"""From the columns of a long table to a source."""

import operator
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from td_core.checks import one_of
from td_core.data.source import TensorSource
from td_core.lattice import Label, Lattice

MAX_VALUES = 2**30


def from_table(
    columns: Mapping[str, Any],
    axes: list[str],
    time: str,
    values: list[str],
    missing_rows: str = "unobserved",
) -> TensorSource:
    """A source from a long table, which has one row per cell and time step.

    Each axis's labels are put in natural order (``s1, s2, s10``). Cells that no row names are
    absent. To read files, dates and text covariates, use ``data_modules.TableSource``.

    Args:
        columns: Lists, arrays or tensors of one length, by name. A DataFrame will do.
        axes: The columns whose labels name a cell.
        time: The column of whole step numbers. The lowest is the source's row 0.
        values: The columns that become features. NaN or None is unobserved.
        missing_rows: What a step with no row means for a cell: ``unobserved`` or ``zero``.
    """
    one_of("missing_rows", missing_rows, ("unobserved", "zero"))
    if isinstance(axes, str) or isinstance(values, str) or not values:
        raise ValueError("axes and values are lists of column names, and values needs one.")
    table = {name: _column(columns, name) for name in (*axes, time, *values)}
    lengths = {name: len(column) for name, column in table.items()}
    if len(set(lengths.values())) > 1 or not lengths[time]:
        raise ValueError(f"The columns must have one length, of at least 1, but have {lengths}.")

    coords = torch.empty(lengths[time], len(axes), dtype=torch.long)
    labels = {}
    for i, name in enumerate(axes):
        labels[name], coords[:, i] = _encode(name, table[name])
    lattice = Lattice.from_coords(coords, names=axes, time=True, labels=labels)
    steps = _steps(time, table[time])
    shape = (int(steps.max()) + 1, lattice.n_valid, len(values))
    if shape[0] * shape[1] * shape[2] > MAX_VALUES:
        raise ValueError(
            f"Column {time!r} runs from {min(table[time])} to {max(table[time])}, which makes "
            f"{shape} values, past the limit of {MAX_VALUES:,}. Number the steps 0, 1, 2, ..."
        )

    slots = steps * lattice.n_valid + lattice.locate(coords)
    ordered, rows = slots.sort(stable=True)
    repeats = rows[1:][ordered.diff() == 0]
    if len(repeats):
        key = {name: table[name][int(repeats.min())] for name in (*axes, time)}
        raise ValueError(
            f"{len(repeats)} row(s) repeat an earlier row's key, first {key}. Merge them, or "
            "add the column that tells them apart to axes."
        )
    grid = torch.full(shape, 0.0 if missing_rows == "zero" else torch.nan)
    grid.view(-1, len(values))[slots] = torch.stack([_numbers(v, table[v]) for v in values], 1)
    return TensorSource(grid, lattice)


def _column(columns: Mapping[str, Any], name: str) -> list[Any]:
    one_of("column", name, map(str, columns))
    column = columns[name]
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _encode(name: str, column: list[Any]) -> tuple[list[Label], Tensor]:
    for row, label in enumerate(column):
        if not isinstance(label, Label) or label != label or label == "":
            raise ValueError(f"Row {row} has {label!r} for {name!r}. Give it a label, or drop it.")
    labels = sorted(set(column), key=natural_key)
    position = {label: i for i, label in enumerate(labels)}
    return labels, torch.tensor([position[label] for label in column])


def natural_key(label: Label) -> tuple[Any, ...]:
    """The sort key that puts 1, 2, 10 and a2, a10 in order, with numbers before words."""
    if not isinstance(label, str) or re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", label):
        return 0, Decimal(label), str(label)
    pieces = re.split(r"([0-9]+)", label.casefold())
    digits = [(len(piece.lstrip("0")), piece.lstrip("0")) for piece in pieces[1::2]]
    return 1, list(zip(pieces[::2], [*digits, (-1, "")], strict=True)), label


def _steps(name: str, column: list[Any]) -> Tensor:
    try:
        steps = torch.tensor([operator.index(step) for step in column])
    except TypeError:
        raise ValueError(
            f"Column {name!r} must hold whole step numbers. For dates, use "
            "data_modules.TableSource."
        ) from None
    return steps - steps.min()


def _numbers(name: str, column: list[Any]) -> Tensor:
    for row, value in enumerate(column):
        if value is not None and not isinstance(value, int | float):
            raise ValueError(f"Row {row} has {value!r} for {name!r}, which must be a number.")
    return torch.tensor([torch.nan if v is None else v for v in column], dtype=torch.float32)
