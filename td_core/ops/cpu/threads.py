"""Running a few jobs at once on the threads that torch itself uses.

After each torch op its OpenMP workers spin for a while, so threads of our own would fight them for
the cores: that made whole steps up to twice as slow.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from td_core import internals

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Looked up through torch's own library, so that it is the runtime that torch is linked to.
_parallel = getattr(ctypes.CDLL(internals.LIBRARY), "GOMP_parallel", None)
_importer = os.getpid()


def at_once(job: Callable[[int], None], n_jobs: int) -> None:
    """Call ``job(0)`` to ``job(n_jobs - 1)``, which release the GIL, and wait for all."""
    if n_jobs == 1:
        return job(0)
    if _parallel is None or os.getpid() != _importer:  # OpenMP's workers do not survive a fork.
        with ThreadPoolExecutor(n_jobs) as pool:
            list(pool.map(job, range(n_jobs)))
        return None

    waiting, unfinished = iter(range(n_jobs)), set(range(n_jobs))
    failures: list[BaseException] = []

    def take_jobs(_: object) -> None:
        try:
            for number in waiting:
                job(number)
                unfinished.remove(number)
        except BaseException as failure:  # It cannot pass through the C frames.
            failures.append(failure)

    # Always torch's full team, as OpenMP would end the workers that a smaller one leaves out.
    _parallel(_Callback(take_jobs), None, torch.get_num_threads(), 0)
    if failures or unfinished:
        raise failures[0] if failures else RuntimeError("A CPU kernel was interrupted.")
    return None


@contextmanager
def brief_spinning() -> Iterator[None]:
    """Within this context, all of OpenMP's workers go to sleep almost as soon as they wait.

    GNU's OpenMP reads its wait policy only when it is loaded. But as its manual says under
    GOMP_SPINCOUNT, it spins 100 times and not 300,000 while it has more threads than there are
    cores. So this keeps a second team asleep, which ends with the thread that started it.
    """
    with ThreadPoolExecutor(1) as owner:
        if _parallel is not None:
            size = len(os.sched_getaffinity(0)) + 1
            owner.submit(_parallel, _Callback(lambda _: None), None, size, 0).result()
        yield
