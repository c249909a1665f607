"""Keeping to a container's CPU quota. This imports no torch, as it must act before torch loads."""

import math
import os
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_limit: int | None = None  # The threads that `keep_to_quota` set, if it did.


def keep_to_quota() -> None:
    """Have libraries that load from now on start no more threads than the quota pays for.

    They count the host's cores, and threads beyond the quota only get the process throttled.
    """
    global _limit
    if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return
    if math.isfinite(quota := cpu_quota()) and quota < len(os.sched_getaffinity(0)):
        _limit = max(1, math.floor(quota))
        os.environ["OMP_NUM_THREADS"] = str(_limit)


def share_among(ranks: int) -> None:
    """Divide those threads among this machine's ranks, as Lightning would divide the cores."""
    import torch

    if _limit is not None and ranks > 1:
        threads = max(1, _limit // ranks)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for the ranks that this one starts
        torch.set_num_threads(min(threads, torch.get_num_threads()))


def cpu_quota() -> float:
    """The cores' worth of time that this process' control groups allow it, or infinity."""
    quota = math.inf
    for line in _OWN_GROUPS.read_text().splitlines() if os.access(_OWN_GROUPS, os.R_OK) else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controllers. In a container, the mount may begin at its own group.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            paths = [_GROUPS / ("cpu" if controllers else "") / group / file for file in files]
            if all(os.access(path, os.R_OK) for path in paths):
                allowed, period = " ".join(path.read_text() for path in paths).split()
                if allowed not in ("max", "-1"):
                    quota = min(quota, int(allowed) / int(period))
    return quota
