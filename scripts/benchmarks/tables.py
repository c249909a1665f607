"""Time and peak memory to load a shuffled CSV table, and how they grow with ten times the rows.

Each load is a new process with an empty cache. The time leaves out imports; the memory does not.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

DAYS = 1000


def write(path: Path, n_rows: int) -> None:
    """Daily sales on a sparse lattice of stores and products, every value different."""
    import duckdb

    rows = f"""
        SELECT 'store ' || (i // {DAYS} % 97) AS store, 'product ' || (i // {DAYS} // 5) AS product,
            DATE '2020-01-01' + (i % {DAYS})::INTEGER AS date, round(1000 * random(), 6) AS units
        FROM range({n_rows}) AS t(i) ORDER BY random()
    """
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.execute(f"COPY ({rows}) TO ? (FORMAT csv)", [str(path)])


def load(path: Path, n_rows: int) -> tuple[float, float, float]:
    """Seconds to parse, seconds to open again from the cache, and the peak memory in GB."""
    from data_modules import TableSource

    seconds = []
    with tempfile.TemporaryDirectory() as os.environ["TD_CACHE"]:
        for _ in range(2):
            start = time.perf_counter()
            source = TableSource(path, ["store", "product"], "date", ["units"])
            assert len(source) * source.lattice.n_valid == n_rows
            seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds[0], seconds[1], peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def in_new_process(function: Callable[[Path, int], Any], path: Path, n_rows: int) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, path, n_rows).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run on small tables")
    quick = parser.parse_args().quick
    sizes = (10_000, 100_000) if quick else (1_000_000, 10_000_000)
    with tempfile.TemporaryDirectory() as folder:
        paths = {n: Path(folder, f"{n}.csv") for n in sizes}
        for n, path in paths.items():
            in_new_process(write, path, n)
        rounds = [
            [in_new_process(load, path, n) for n, path in paths.items()]
            for _ in range(1 if quick else 3)
        ]
    print("| Rows | First load (s) | From the cache (s) | Peak memory (GB) |\n|---|---|---|---|")
    for n, runs in zip(sizes, zip(*rounds, strict=True), strict=True):
        medians = (statistics.median(figures) for figures in zip(*runs, strict=True))
        print(f"| {n:,} | " + " | ".join(f"{median:.2f}" for median in medians) + " |")
    ratio = statistics.median(large[0] / small[0] for small, large in rounds)
    print(f"Ten times the rows took {ratio:.1f} times as long.")


if __name__ == "__main__":
    main()
