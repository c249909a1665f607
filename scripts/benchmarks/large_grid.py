"""The peak memory of `td fit` on a global grid of 720 x 1440, and of training on rollouts.

It writes a NetCDF file of travelling waves, with land in it. A child process trains
on crops, tests in tiles, draws the maps and writes a NetCDF forecast. The figure is the kernel's
high-water mark of the child's resident memory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from scripts.benchmarks.measuring import table

TARGET_GB = 4.0
BACKBONE = {"kind": "s4_nd", "d_model": 16, "n_layers": 2, "d_state": 8, "bandlimit": 0.5}


def write_waves(path: Path, rows: int, steps: int) -> None:
    lat, lon = 90 - 180 * (np.arange(rows) + 0.5) / rows, 180 * np.arange(2 * rows) / rows
    north, east = np.meshgrid(np.radians(lat), np.radians(lon), indexing="ij")
    values = np.empty((steps, *north.shape), "f4")
    for step in range(steps):
        values[step] = 285 + 15 * np.cos(north) + 3 * np.sin(24 * east - step) * np.cos(9 * north)
    values[:, np.sin(2 * east) * np.sin(3 * north) > 0.35] = np.nan
    days = np.datetime64("2024-01-01", "ns") + np.arange(steps) * np.timedelta64(1, "D")
    coords = {"time": days, "lat": lat, "lon": lon}
    xarray.Dataset({"sst": (tuple(coords), values)}, coords).to_netcdf(path)


def peak_of_fit(
    folder: Path, model: dict[str, Any], data: dict[str, Any], batches: int, *flags: str
) -> tuple[float, float]:
    """The GB and the CPU seconds of one `td fit` on the folder's waves."""
    source = {"path": str(folder / "waves.nc"), "periodic": ["lon"]}
    data = data | {"source": {"class_path": "data_modules.ArraySource", "init_args": source}}
    trainer = {"default_root_dir": str(folder / "runs"), "accelerator": "cpu", "max_epochs": 1}
    config = {
        "trainer": trainer | {"limit_train_batches": batches, "limit_val_batches": 1},
        "model": {"class_path": "td_lightning.Forecaster", "init_args": model},
        "data": {"class_path": "data_modules.SeriesDataModule", "init_args": data},
    }
    (folder / "fit.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "td_lightning", "fit", "--config", str(folder / "fit.yaml")]
    _, status, usage = os.wait4(subprocess.Popen([*command, *flags]).pid, 0)
    if status:
        raise SystemExit("td fit failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * unit / 1e9, usage.ru_utime + usage.ru_stime


def large_grid(folder: Path, rows: int) -> bool:
    write_waves(folder / "waves.nc", rows, 24)
    model = {"backbone": BACKBONE, "encoder": {"size": {"time": 4}}, "cell_weights": "latitude"}
    model["features"] = {"crop": {"lat": 96, "lon": 96}}
    data = {"input_len": 4, "horizon": 2, "season": 1, "split": [20, 2, 2], "batch_size": 4}
    output = folder / "out" / "forecast.nc"
    flags = "--test_after_fit", "true", "--output", str(output)
    peak, seconds = peak_of_fit(folder, model, data, 16, *flags)
    with xarray.open_dataset(output) as forecast, xarray.open_dataset(folder / "waves.nc") as waves:
        whole = bool((forecast.sst.notnull() == waves.sst[0].notnull()).all())
    print(f"{rows} x {2 * rows}: peak resident memory {peak:.2f} GB, {seconds:.0f} CPU seconds")
    print(f"target: under {TARGET_GB} GB. Every cell of the sea has a forecast: {whole}")
    return whole and peak < TARGET_GB


def rollouts(folder: Path) -> None:
    write_waves(folder / "waves.nc", 64, 64)
    data = {"input_len": 4, "horizon": 1, "season": 1, "split": [48, 8, 8], "batch_size": 4}
    peaks = {n: peak_of_fit(folder, {"backbone": BACKBONE, "unroll": n}, data, 1) for n in (1, 8)}
    rows = ([str(n), f"{peak:.2f}"] for n, (peak, _) in peaks.items())
    table("Four windows of 64 x 128 cells", ["unroll", "Peak resident GB"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="90 x 180, as a smoke test")
    parser.add_argument("--unroll", action="store_true", help="measure the rollouts instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.unroll:
            rollouts(Path(name))
            return 0
        return int(not large_grid(Path(name), 90 if options.quick else 720))


if __name__ == "__main__":
    sys.exit(main())
