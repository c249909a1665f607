"""A small sales table, and helpers to write and compare tables."""

import re

import pandas as pd
import pytest
import torch
import yaml

from data_modules import TableSource

SALES = {"axes": ["store", "product"], "time": "date", "targets": ["units"]}
CELLS = [("007", "Café"), ("007", "tea"), ("North Side", "tea")]


def sales(days=14):
    """Cell ``c`` sells ``1000 c + day + 0.5`` on each day from 5 January 2024."""
    dates = pd.date_range("2024-01-05", periods=days).strftime("%Y-%m-%d")
    rows = [
        (*cell, date, 1000 * c + day + 0.5)
        for day, date in enumerate(dates)
        for c, cell in enumerate(CELLS)
    ]
    return pd.DataFrame(rows, columns=["store", "product", "date", "units"])


def assert_is_sales(source):
    assert source.lattice.labels == {"store": ("007", "North Side"), "product": ("Café", "tea")}
    assert source.lattice.coords.tolist() == [[0, 0], [0, 1], [1, 1]]
    assert (source.info.timeline.label(0), source.info.timeline.step) == ("2024-01-05", "day")
    expected = torch.arange(14)[:, None] + torch.tensor([0.5, 1000.5, 2000.5])
    assert torch.equal(source[:], expected[..., None])


def csv_source(folder, text, **options):
    """A source over ``text``; by default with the axis s, the time t and the target y."""
    path = folder / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return TableSource(path, **{"axes": ["s"], "time": "t", "targets": ["y"]} | options)


def series(folder, times, **options):
    """One series with the values 0, 1, 2, ... at ``times``."""
    rows = "".join(f'a,"{time}",{i}\n' for i, time in enumerate(times))
    return csv_source(folder, "s,t,y\n" + rows, **options)


def listed(values):
    """A tensor's values in a flat list, with None for NaN."""
    return [None if value != value else value for value in values.flatten().tolist()]


def assert_refused(source, *phrases):
    with pytest.raises(ValueError) as caught:
        len(source)
    assert [phrase for phrase in phrases if phrase not in str(caught.value)] == [], caught.value


def advised(message, option):
    """The setting of ``option`` that a message gives, as if pasted into a config."""
    return yaml.safe_load(re.search(f"`({option}: .*?)`", str(message))[1])
