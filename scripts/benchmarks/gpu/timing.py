"""Timing contenders in turn, and holding a speed against its target."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")
# Triton's interpreter cannot multiply bfloat16 matrices.
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
LONGEST_SHORT_LINE = 64
Work = Callable[[], object]


def milliseconds(contenders: Sequence[Work], rounds: int) -> list[float]:
    """Each one's median over alternating rounds, each of ``rounds`` passes in a row."""
    times: list[list[float]] = [[] for _ in contenders]
    finish = torch.get_device_module(DEVICE).synchronize
    for _ in range(rounds):
        for work, record in zip(contenders, times, strict=True):
            finish()
            start = time.perf_counter()
            for _ in range(rounds):
                work()
            finish()
            record.append((time.perf_counter() - start) * 1000 / rounds)
    return [statistics.median(record) for record in times]


class Result(NamedTuple):
    """One comparison. ``times`` is ours and theirs in milliseconds, or why there are none."""

    work: str
    size: str
    rival: str
    target: float | None  # the least that our speed should be, as a multiple of theirs
    times: Sequence[float] | str
    details: Sequence[str] = ()  # further columns
    lacking: str = ""  # the rival's own parts that it ran without, so that there is no verdict

    @property
    def verdict(self) -> str:
        if self.target is None:
            return "no target"
        if (
            isinstance(self.times, str)
            or len(self.times) < 2
            or self.lacking
            or DEVICE.type != "cuda"
        ):
            return "not measured"
        return "met" if self.times[1] >= self.target * self.times[0] else "MISSED"

    def __str__(self) -> str:
        if isinstance(self.times, str):
            figures = [self.times, "", ""]
        else:
            figures = [*(f"{ms:.3f}" for ms in self.times), "", ""][:3]
            if len(self.times) == 2:
                figures[2] = f"{self.times[1] / self.times[0]:.2f}"
        rival = f"{self.rival}, WITHOUT {self.lacking}" if self.lacking else self.rival
        target = "" if self.target is None else f"{self.target:g}"
        return (
            f"| {' | '.join([*self[:2], rival, *figures, target, self.verdict, *self.details])} |"
        )


def prepared(whose: str, prepare: Callable[[], Work]) -> Work | str:
    """``prepare()``, or why it failed. A failure must not cost later rows."""
    try:
        return prepare()
    except Exception as failure:  # A package may be absent, broken, or unfit for this GPU.
        reason = str(failure).partition("\n")[0]
        return f"{whose} did not run: {reason}"


def measured(
    ours: Callable[[], Work], theirs: Callable[[], Work], rounds: int
) -> list[float] | str:
    """Both contenders' times, or which one failed and why."""
    if isinstance(rival := prepared("theirs", theirs), str):
        return rival
    if isinstance(own := prepared("ours", ours), str):
        return own
    return milliseconds([own, rival], rounds)
