"""Keeping to a container's CPU quota. This imports no torch, as it must act before torch loads."""

import math
import os

from td_lightning.training.resources.cgroups import cpu_quota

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
