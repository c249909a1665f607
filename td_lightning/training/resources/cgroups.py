"""The limits that Docker, Kubernetes and SLURM set through Linux's control groups."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """The cores' worth of time that this process may use, or infinity."""
    limits = _limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    return min((allowed / period for allowed, period in limits), default=math.inf)


def memory_limits() -> list[int]:
    """In bytes."""
    return [limit for (limit,) in _limits("memory", ["memory.limit_in_bytes"], "memory.max")]


def _limits(controller: str, version_1: Sequence[str], version_2: str) -> Iterator[list[int]]:
    """The numbers in those files, for this process's group and each above it that has a limit."""
    for line in _OWN_GROUPS.read_text().splitlines() if os.access(_OWN_GROUPS, os.R_OK) else ():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 2 names no controllers. In a container, the mount may begin at its own group.
        root, files = (_GROUPS / controller, version_1) if controllers else (_GROUPS, [version_2])
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            paths = [root / group / file for file in files]
            if all(os.access(path, os.R_OK) for path in paths):
                words = " ".join(path.read_text() for path in paths).split()
                if words[0] not in ("max", "-1"):
                    yield list(map(int, words))
