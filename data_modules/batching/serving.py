"""What a model asks of its data module, beyond what the user set."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Serving:
    """A task sets these, and its checkpoints store them. The defaults suit a model of your own.

    Args:
        new_cells: What the data module's ``new_cells`` means if the user left it unset.
        input_len: The same for ``input_len``.
        season: The same for ``season``.
        cap_epochs: The same for ``cap_epochs``.
        history: Whether batches have ``history``, a summary of the steps before each window.
        block_cells: The most cells in an item of a batch. A larger lattice is served in blocks.
        batch_size: What the data module's ``batch_size`` means if the user left it unset.
        least_len: The fewest steps that a window must have. It may begin before the data does,
            where nothing is observed. By default all its steps lie in the data.
        caps: In place of the usual caps, the most pairs of a series and a window in an epoch
            (``train``), in a fit's validation (``val``) and in a whole evaluation (``test``).
        grid: The axes along which the model can move to other coordinates.
        tiling: The arguments of ``cut_into_tiles``. A fit is then served crops.
        unroll: How many horizons a window's targets cover.
    """

    new_cells: str = "error"
    input_len: int | None = None
    season: int | None = None
    cap_epochs: bool = False
    history: bool = False
    block_cells: int | None = None
    batch_size: int | None = None
    least_len: int | None = None
    caps: dict[str, int] | None = None
    grid: tuple[str, ...] = ()
    tiling: dict[str, Any] | None = None
    unroll: int = 1
