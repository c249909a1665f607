"""Sequences in the ``.ts`` format of the UEA and UCR archives."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from data_modules.sources.grids import Grid, GridSource
from data_modules.sources.info import SourceInfo, numbered
from data_modules.sources.paths import absolute
from data_modules.sources.ragged import Ragged, of_any_size, stacked, with_times
from td_core.checks import plain_arguments

_STAMPED = re.compile(r"\(([^(),]*),([^(),]*)\)")
_BETWEEN_CHANNELS = re.compile(r":(?![^()]*\))")  # A stamp's own colons lie in brackets.


class TsSource(GridSource):
    """A ``.ts`` file as samples along the axis ``step``, of any length, with their classes.

    Args:
        path: The file. If it has time stamps, the model is told the gaps between the steps.
    """

    @plain_arguments()
    def __init__(self, path: str | Path) -> None:
        self.path = absolute(path)

    def _open(self) -> Grid:
        header, cases = _sections(self.path)
        labelled, *classes = header.get("classlabel") or ["false"]
        if [word.lower() for word in header.get("targetlabel", ())] == ["true"]:
            raise ValueError(f"{self.path} has a number to regress for each sample, not a class.")
        stamped = [word.lower() for word in header.get("timestamps", ())] == ["true"]
        arrays, times, labels = [], [], []
        for number, line in cases:
            channels = _BETWEEN_CHANNELS.split(line) if stamped else line.split(":")
            if labelled.lower() == "true":
                labels.append(channels.pop().strip())
            try:
                values, stamps = _stamped(channels) if stamped else (_plain(channels), None)
                if labels and classes and labels[-1] not in classes:
                    raise ValueError(f"its class {labels[-1]!r} is not in the header")
            except ValueError as error:
                raise ValueError(f"{self.path}, line {number}, is no sample: {error}.") from None
            arrays.append(values)
            times.append(stamps)
        rows = Ragged.of(arrays, str(self.path))
        info = SourceInfo(targets=numbered("channel", rows.shape[2]), time_axis="step")
        grid = Grid(read=rows.__getitem__, length=len(rows), shape=rows.shape[1:2], info=info)
        grid.names, grid.targets, grid.classes = ["step"], labels or None, tuple(classes) or None
        grid = of_any_size(grid, rows.shapes)
        return with_times(grid, times) if stamped else grid


def _sections(path: Path) -> tuple[dict[str, list[str]], list[tuple[int, str]]]:
    """The header's words by key, and each sample's line with its number."""
    header: dict[str, list[str]] = {}
    cases = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        line = line.strip()
        if line.startswith("@"):
            key, *words = line.split()
            header[key[1:].lower()] = words
        elif line and not line.startswith(("#", "%")) and "data" in header:
            cases.append((number, line))
    if not cases:
        raise ValueError(f"{path} has no samples after a line @data, as a .ts file does.")
    return header, cases


def _numbers(words: list[str]) -> np.ndarray:
    return np.array([word.strip().replace("?", "nan") or "nan" for word in words], float)


def _plain(channels: list[str]) -> np.ndarray:
    """``(steps, channels)``."""
    columns = [_numbers(channel.split(",")) for channel in channels]
    return stacked(columns, [max(map(len, columns))]).T


def _stamped(channels: list[str]) -> tuple[np.ndarray, Any]:
    """The same, with a step for each stamp that any channel has; and those stamps."""
    columns = []
    for channel in channels:
        stamps, values = np.reshape(_STAMPED.findall(channel), (-1, 2)).T
        try:
            index: Any = stamps.astype(float)
        except ValueError:
            index = pd.to_datetime(stamps, format="ISO8601", utc=True).tz_localize(None)
        columns.append(pd.Series(_numbers(values.tolist()), index))
    frame = pd.concat(columns, axis=1, sort=False).sort_index()
    return frame.to_numpy(), frame.index.to_numpy()
