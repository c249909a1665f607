"""`td fit` on two cores, idle and beside two busy processes. It needs Linux and an idle machine.

"Spinning" is OpenMP's own behaviour, which setting GOMP_SPINCOUNT to its default restores.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from scripts.benchmarks.measuring import table
from scripts.benchmarks.timed_fit import Times, timed_fit

MOST_WHEN_BUSY, MOST_WHEN_IDLE = 2.5, 1.1
_SPINNING = {"GOMP_SPINCOUNT": "300000"}
_PATIENCE = 45  # seconds, for the one run that spins beside busy processes


@contextmanager
def busy_processes() -> Iterator[None]:
    """Two of them, which also end if this one is killed."""
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    processes = [subprocess.Popen([sys.executable, "-c", loop]) for _ in range(2)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    chosen = ("OMP_", "GOMP_", "MKL_", "OPENBLAS_")
    plain = {name: value for name, value in os.environ.items() if not name.startswith(chosen)}

    timed_fit(1, plain)  # It fills the caches.
    runs: dict[str, list[Times]] = defaultdict(list)
    for _ in range(options.rounds):
        runs["Idle, spinning"].append(timed_fit(options.steps, plain | _SPINNING))
        runs["Idle"].append(timed_fit(options.steps, plain))
        with busy_processes():
            runs["Busy"].append(timed_fit(options.steps, plain))
    unfinished = []
    with busy_processes():
        try:
            runs["Busy, spinning"] = [
                timed_fit(options.steps, plain | _SPINNING, timeout=_PATIENCE)
            ]
        except subprocess.TimeoutExpired:
            unfinished.append(["Busy, spinning", f"over {_PATIENCE}", ""])

    whole = {name: statistics.median(t.wall for t in times) for name, times in runs.items()}
    steps = {name: statistics.median(t.after_first_step for t in ts) for name, ts in runs.items()}
    rows = [[name, f"{whole[name]:.1f}", f"{steps[name]:.2f}"] for name in runs]
    table("Seconds", ["Machine", "Whole command", "After the first step"], rows + unfinished)
    print()
    missed = False
    for ours, other, most in (
        ("Busy", "Idle", MOST_WHEN_BUSY),
        ("Idle", "Idle, spinning", MOST_WHEN_IDLE),
    ):
        ratios = [seconds[ours] / seconds[other] for seconds in (whole, steps)]
        missed |= max(ratios) > most
        print(f"{ours} over {other}: {ratios[0]:.2f} and {ratios[1]:.2f} (target: at most {most})")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
