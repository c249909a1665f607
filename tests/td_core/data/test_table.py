import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from td_core.data import from_table

TABLE = {
    "store": ["s10", "s2", "s2", "s1"],
    "size": [1, 2, 2, 2],
    "week": [5, 5, 8, 6],
    "units": [1.5, 2, None, 4],
}


def read(table=TABLE, **options):
    return from_table(table, ["store", "size"], "week", ["units"], **options)


@pytest.mark.parametrize(("missing_rows", "gap"), [("unobserved", torch.nan), ("zero", 0.0)])
def test_rows_land_in_their_cell_and_step_in_any_order(missing_rows, gap):
    order = random.Random(0).sample(range(4), 4)
    want = torch.tensor([[gap, 2, 1.5], [4, gap, gap], [gap, gap, gap], [gap, torch.nan, gap]])
    for table in TABLE, {name: [column[i] for i in order] for name, column in TABLE.items()}:
        source = read(table, missing_rows=missing_rows)
        assert source.lattice.labels == {"store": ("s1", "s2", "s10"), "size": (1, 2)}
        assert source.lattice.coords.tolist() == [[0, 1], [1, 1], [2, 0]]
        assert_close(source[:][..., 0], want, equal_nan=True)


def test_a_table_with_no_axis_is_one_series():
    source = from_table({"t": torch.tensor([1, 0]), "y": [7, 3]}, [], "t", ["y"])
    assert source.lattice.rank == 0 and source[:].tolist() == [[[3]], [[7]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"week": [5, 5, 5, 6]}, "1 row.*'store': 's2'.*'week': 5"),
        ({"week": [5, 5, 8, 10**12]}, "past the limit"),
        ({"week": [5, 5, 8.5, 6]}, "whole step numbers"),
        ({"store": ["a", None, "b", "c"]}, "Row 1 has None"),
        ({"units": [1, 2, "n/a", 4]}, "Row 2 has 'n/a'"),
        ({"units": [1]}, "one length"),
    ],
)
def test_bad_tables_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        read(TABLE | change)


def test_a_missing_column_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'units'"):
        from_table(TABLE, ["store"], "week", ["unit"])


def test_the_package_needs_neither_numpy_nor_pandas():
    script = f"""
import sys
sys.modules.update(numpy=None, pandas=None)
from td_core.data import LatticeWindow, from_table
source = from_table({TABLE}, ["store"], "week", ["units"])
assert LatticeWindow(source, 2, 1).batch([0, 1])["values"].shape == (2, 2, 3, 1)
"""
    root = {"PYTHONPATH": str(Path(__file__).parents[3])}
    subprocess.run([sys.executable, "-c", script], env=os.environ | root, check=True, timeout=300)
