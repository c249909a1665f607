"""Runs the reproductions and studies, and writes their tables into docs/results.md.

A run that has finished is not repeated, so the same command continues after an interruption.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.reproduce import report, runs
from scripts.reproduce.experiments import DATA, Experiment
from scripts.reproduce.tables import ALL_TABLES


def main() -> int:
    tables = {name: table.experiments for name, table in ALL_TABLES.items()}
    single = {each.name: [each] for group in tables.values() for each in group}
    parser = argparse.ArgumentParser(prog="python -m scripts.reproduce", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"tables ({', '.join(tables)}) or experiments ({', '.join(single)}); default all",
    )
    for name in dict.fromkeys(DATA.values()):
        parser.add_argument(f"--{name}", metavar="PATH", help=f"see `td configs {name}`")
    parser.add_argument("--seeds", type=int, help="run only this many seeds of each experiment")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the cores")
    parser.add_argument("--root", type=Path, default=Path("runs/reproduce"), help="for the runs")
    parser.add_argument("--page", type=Path, default=report.PAGE, help="the page to rewrite")
    arguments = parser.parse_args()

    groups = single | tables
    if unknown := set(arguments.names) - groups.keys():
        parser.error(f"no table or experiment is named {', '.join(sorted(unknown))}")
    chosen = dict.fromkeys(each for name in arguments.names or tables for each in groups[name])
    shared = max(1, (os.cpu_count() or 1) // arguments.jobs)
    threads = int(os.environ.get("OMP_NUM_THREADS", shared))
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        fits = [
            pool.submit(runs.fit, each, seed, arguments.root, _path(arguments, each), threads)
            # Every experiment's first seed comes before any second one.
            for seed in sorted({seed for each in chosen for seed in each.seeds})
            for each in chosen
            if seed in each.seeds[: arguments.seeds] and not runs.find(each, seed, arguments.root)
        ]
        failures = sum(not fit.result() for fit in fits)
    finally:
        pool.shutdown(cancel_futures=True)
    report.rewrite(arguments.page, arguments.root)
    return 1 if failures else 0


def _path(arguments: argparse.Namespace, experiment: Experiment) -> str | None:
    return getattr(arguments, DATA[experiment.config]) if experiment.config in DATA else None


if __name__ == "__main__":
    sys.exit(main())
