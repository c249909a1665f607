"""The time from `td fit --config quickstart` to the end of its first step.

Cold is with no compiled kernel, and warm with all of them in the cache. Python's own bytecode is
cached in both. The floor is a process that only imports torch and Lightning.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from scripts.benchmarks.measuring import table
from scripts.benchmarks.timed_fit import CHECKOUT, timed_fit

_FLOOR = """
import gc, os, time
gc.disable()
import lightning
print(time.process_time(), flush=True)
os._exit(0)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beside", type=Path, help="another checkout, to take turns with this one")
    options = parser.parse_args()
    checkouts = {"": CHECKOUT} | (
        {", the other checkout": options.beside} if options.beside else {}
    )
    for checkout in checkouts.values():
        timed_fit(1, os.environ, checkout)  # It writes the bytecode.
    times = defaultdict(list)
    for _ in range(options.rounds):
        for suffix, checkout in checkouts.items():
            with tempfile.TemporaryDirectory() as cache:
                for name in ("Cold", "Warm"):
                    taken = timed_fit(1, os.environ | {"NUMBA_CACHE_DIR": cache}, checkout)
                    times[name + suffix].append((taken.wall, taken.cpu))
        began = time.time()
        cpu = float(subprocess.check_output([sys.executable, "-c", _FLOOR]))
        times["The floor"].append((time.time() - began, cpu))
    rows = (
        [name, *(f"{statistics.median(column):.1f}" for column in zip(*pairs, strict=True))]
        for name, pairs in times.items()
    )
    table("Seconds to the first step", ["Start", "Wall", "CPU"], rows)


if __name__ == "__main__":
    main()
