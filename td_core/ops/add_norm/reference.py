from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """A cell is a row of the stream, and a *slot* is a row of the lines that a mixer works on."""

    x: Tensor | None = None  # (cells, H), the stream
    y: Tensor | None = None  # (slots, H), what the last sublayer adds to it
    weight: Tensor | None = None  # (H,), of the next sublayer's norm
    bias: Tensor | None = None
    mask: Tensor | None = None  # (cells,), false where a cell is absent
    y_slots: Tensor | None = None  # (cells,), each cell's slot in y; None if that is the cell
    slots: Tensor | None = None  # likewise, in the next sublayer's lines


def run(inputs: Inputs, n_slots: int, eps: float) -> tuple[Tensor, Tensor | None]:
    """The stream ``x + y``, and its layer norm as the next sublayer's lines, ``(n_slots, H)``.

    One of ``x`` and ``y`` may be missing. With no ``weight`` there are no lines. An absent cell
    gets nothing from ``y``, and its slot is zero, as is a slot with no cell.
    """
    x, y, weight, bias, mask, y_slots, slots = inputs

    def present(rows: Tensor) -> Tensor:
        return rows if mask is None else torch.where(mask[:, None], rows, 0)

    if y is not None:
        y = present(y if y_slots is None else y[y_slots])
        x = y if x is None else x + y
    assert x is not None
    if weight is None or bias is None:
        return x, None
    centred = present(x) - present(x).mean(-1, keepdim=True)
    lines = present(
        centred / torch.sqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias
    )
    if slots is not None:
        lines = lines.new_zeros(n_slots, len(weight)).index_copy(0, slots, lines)
    return x, lines
