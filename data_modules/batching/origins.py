"""Batches that start at chosen origins, whatever the splits. An origin is a first step forecast."""

import torch
from torch import Tensor

from data_modules.baselines.naive import Baselines
from data_modules.batching.loaders import Batch
from data_modules.batching.windows import Windows
from td_core.data.source import take


def batch_at(windows: Windows, origins: Tensor, steps: int, block: int) -> Batch:
    """As a test batch, with ``steps`` targets. Whatever lies outside the data is unobserved."""
    info, length, k = windows.reader.info, windows.input_len, windows.n_targets
    rows, cells = windows.rows_of(block)
    wanted = origins[:, None] + torch.arange(-length, steps)
    inside = (wanted >= 0) & (wanted < len(rows))
    cut = take(rows, wanted.clamp(0, len(rows) - 1)).where(inside[..., None, None], torch.nan)
    first, start = int(wanted.min()), origins - length
    batch = {
        "values": cut[:, :length, :, :k],
        "targets": cut[:, length:, :, :k],
        "times": windows.timeline.seconds(first, int(wanted.max()) + 1)[wanted - first],
        "start": start,
    }
    if info.past or info.known:
        batch["covariates"] = cut[..., k:]
        batch["covariates"][:, length:, :, : len(info.past)] = torch.nan
    if windows.serving.history:
        batch["history"] = windows.histories.before(start, rows, cells, training=False)
    return batch | Baselines(rows, windows.season, windows.fallback[cells])(origins, steps)
