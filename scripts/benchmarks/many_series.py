"""The default forecaster on a table of many count series: time, peak memory and error.

Each size is a `td fit --test_after_fit true` in a process of its own. The table is read once
beforehand, so the figures cover training and testing from the cache, and reading is shown apart.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from scripts.benchmarks.measuring import table
from td_lightning.factory.design import DEFAULT_BACKBONE

STORES, DAYS = 10, 400


def write_table(path: Path, products: int) -> None:
    """Negative-binomial sales with a weekly pattern and a drifting level, a day at a time."""
    random = np.random.default_rng(0)
    rate = np.outer(random.lognormal(0, 0.4, STORES), random.lognormal(0.5, 1, products))
    week = 1 + random.uniform(0, 0.5, (products, 1)) * np.sin(np.arange(7) * 2 * np.pi / 7)
    store, product = np.indices(rate.shape, np.int32).reshape(2, -1)
    columns = {"store": pa.int32(), "product": pa.int32(), "date": pa.date32(), "units": pa.int32()}
    with pq.ParquetWriter(path, pa.schema(columns)) as writer:
        for day in range(DAYS):
            rate = rate * random.lognormal(0, 0.02, products)
            units = random.poisson(random.gamma(8, rate * week[:, day % 7] / 8)).ravel()
            dates = np.full(len(units), np.datetime64("2024-01-01") + day)
            writer.write_table(pa.table([store, product, dates, units], schema=writer.schema))


def write_project(folder: Path, products: int) -> None:
    """The table, unless the folder has it already, and a config that sets only the window."""
    if not (folder / "sales.parquet").exists():
        write_table(folder / "sales.parquet", products)
    columns = {"axes": ["store", "product"], "time": "date", "targets": ["units"]}
    source = {
        "class_path": "data_modules.TableSource",
        "init_args": {"path": "sales.parquet", **columns},
    }
    data = {"source": source, "input_len": 28, "horizon": 7}
    config = {
        "model": {"class_path": "td_lightning.Forecaster"},
        "data": {"class_path": "data_modules.SeriesDataModule", "init_args": data},
    }
    (folder / "sales.yaml").write_text(yaml.safe_dump(config))


def measured(folder: Path, command: str, *flags: str) -> str:
    """The wall minutes, CPU minutes and peak gigabytes of one `td` command."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "td_lightning", command, "--config", "sales.yaml", *flags],
        cwd=folder,
        env=os.environ | {"TD_CACHE": str(folder / "cache")},
        stdout=sys.stderr,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"td {command} failed.")
    wall, cpu = (time.perf_counter() - start) / 60, (usage.ru_utime + usage.ru_stime) / 60
    return f"{wall:.1f} min, {cpu:.1f} CPU min, {usage.ru_maxrss / 1e6:.1f} GB"


def row(folder: Path, products: int, flags: list[str]) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    write_project(folder, products)
    reading = "cached" if (folder / "cache").exists() else measured(folder, "inspect")
    fitting = measured(folder, "fit", "--test_after_fit=true", *flags)
    latest = max(folder.glob("runs/*/test_metrics.json"), key=os.path.getmtime)
    scores = json.loads(latest.read_text())
    cached = sum(file.stat().st_size for file in (folder / "cache").rglob("*.npy")) / 1e9
    ratio = scores["test/mae"] / scores["test/seasonal/mae"]
    return [f"{STORES * products:,}", reading, f"{cached:.2f} GB", fitting, f"{ratio:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `td fit`.")
    parser.add_argument("--products", type=int, nargs="+", default=[3000, 30_000])
    parser.add_argument("--from-scratch", action="store_true", help="name the default backbone")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the tables and the runs")
    options, flags = parser.parse_known_args()
    if options.from_scratch:
        flags = ["--model.backbone", json.dumps(DEFAULT_BACKBONE), *flags]
    header = ["Series", "First read", "Cached table", "Fit and test", "MAE over seasonal"]
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.keep or Path(temporary)).absolute()
        rows = (row(root / str(products), products, flags) for products in options.products)
        table(f"{STORES} stores, {DAYS} days", header, rows)


if __name__ == "__main__":
    main()
