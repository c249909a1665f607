"""What a run was scored on, in a few words and a checksum, so that two runs can be compared."""

import json
import zlib
from pathlib import Path

import torch
from torch import Tensor

from data_modules import LatticeDataModule, SeriesDataModule

_SAMPLES_READ = 256


def of_split(data: LatticeDataModule, split: str) -> dict[str, str]:
    """The fingerprint of ``val`` or ``test``."""
    if isinstance(data, SeriesDataModule) and data.info.runs:
        checksum = _added(0, data.batch(split, [0])["targets"])
        sizes = {"runs": f"{data.size(split):,}", "leads": str(data.leads_of(split))}
        return sizes | {"checksum of the first run's targets": f"{checksum:08x}"}
    if isinstance(data, SeriesDataModule):
        start, stop = data.bounds[split]
        start = max(start, data.least_len) if data.horizon else start
        return of_steps(data, start, stop, data.leads, data.stride_of(split))
    checksum, n = 0, data.size(split)
    # Reading a sample's targets may mean decoding an image, so only some are read.
    for items in torch.arange(0, n, max(1, n // _SAMPLES_READ)).split(data.batch_size):
        checksum = _added(checksum, data.batch(split, items)["targets"])
    return {"samples": f"{n:,}", "checksum of the targets": f"{checksum:08x}"}


def of_steps(
    data: SeriesDataModule, start: int, stop: int, horizon: int, spacing: int
) -> dict[str, str]:
    """The fingerprint of forecasts that cover the steps from ``start`` to ``stop``."""
    timeline, checksum = data.timeline, 0
    for rows in data.reader_of("test").chunks(torch.arange(start, stop)):
        checksum = _added(checksum, rows[..., : len(data.info.targets)])
    return {
        "steps": f"{timeline.label(start)} to {timeline.label(stop - 1)}",
        "series": f"{data.lattice.n_valid * len(data.info.targets):,}",
        "horizon": str(horizon),
        "steps between origins": str(spacing),
        "checksum of the targets": f"{checksum:08x}",
    }


def store(fingerprint: dict[str, str], run: Path, split: str) -> None:
    """Write it beside the split's scores."""
    (run / f"{split}_data.json").write_text(json.dumps(fingerprint, indent=2) + "\n")


def _added(checksum: int, values: Tensor) -> int:
    # NaNs differ in their bits, and no observed value is infinite.
    return zlib.crc32(values.float().nan_to_num(torch.inf).numpy().tobytes(), checksum)
