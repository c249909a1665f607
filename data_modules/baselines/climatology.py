"""The climatology baseline: each cell's training mean at that time of day and of year."""

import numpy as np
import torch
from torch import Tensor

from data_modules.timelines.timeline import Timeline
from data_modules.utils import chunk_rows
from td_core.data import LatticeSource
from td_core.data.source import read

_DAY, _SHORTEST_YEAR = 86_400, 365 * 86_400  # seconds


class Climatology:
    """Means by the hour of day, and by the month if the steps before ``stop`` span a year.

    Steps with no dates are grouped by their place in the ``season``.

    Args:
        rows: The data, whose first features are the targets.
        mean: ``(N, targets)``: the answer for a group in which a cell was never observed.
    """

    def __init__(
        self, rows: LatticeSource, timeline: Timeline, season: int, stop: int, mean: Tensor
    ) -> None:
        seconds = timeline.seconds(0, max(stop, len(rows)) + 1).numpy()
        if timeline.dated:
            groups = seconds % _DAY // 3600 * (0 < timeline.length < _DAY * 10**6)
            if seconds[stop] - seconds[0] >= _SHORTEST_YEAR - _DAY:
                groups += 24 * (seconds.astype("M8[s]").astype("M8[M]").astype(np.int64) % 12)
        else:
            groups = seconds % season
        self.groups = torch.from_numpy(groups).unique(return_inverse=True)[1]
        sums, counts = mean.new_zeros(2, int(self.groups.max()) + 1, *mean.shape)
        size = chunk_rows(mean.numel())
        for start in range(0, stop, size):
            anomalies = read(rows, start, min(start + size, stop))[..., : mean.shape[1]] - mean
            own = self.groups[start : start + len(anomalies)]
            sums.index_add_(0, own, anomalies.nan_to_num(0))
            counts.index_add_(0, own, (~anomalies.isnan()).to(counts))
        self.means = mean + sums / counts.clamp(min=1)

    def __call__(self, origins: Tensor, steps: int, cells: Tensor | None = None) -> Tensor:
        """``(B, steps, N, targets)`` from each of ``origins`` on, which lie within the data.

        ``cells``, ``(B, N)``, are those of each item, unless all items hold all cells.
        """
        groups = self.groups[origins.cpu()[:, None] + torch.arange(steps)]
        if cells is None:
            return self.means[groups]
        return self.means[groups[..., None], cells.cpu()[:, None]]
