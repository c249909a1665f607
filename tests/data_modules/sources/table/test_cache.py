"""A table is parsed once, shared, and never stale."""

import inspect
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from data_modules import TableSource, Timeline
from data_modules.sources.table import cache
from data_modules.sources.table import source as module
from data_modules.sources.table.labels import natural_key
from td_core import Lattice
from tests.data_modules.sources.table.samples import (
    SALES,
    assert_is_sales,
    assert_refused,
    listed,
    sales,
)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path, root):
    sales().to_csv(tmp_path / "sales.csv", index=False)
    return tmp_path / "sales.csv"


@pytest.fixture
def parses(monkeypatch):
    calls, read_files = [], module.read_files
    monkeypatch.setattr(module, "read_files", lambda *a: calls.append(a) or read_files(*a))
    return calls


def entries(root):
    return [file.parent for file in root.glob("*/*/table.json")]


def test_readers_that_start_together_parse_once(path, parses):
    sources = [TableSource(path, **SALES) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_is_sales, sources))
    assert len(parses) == 1


def test_the_cache_gives_what_parsing_gives(tmp_path, root):
    frame = sales().drop(index=[3, 4, 5]).assign(w="rain")
    frame.to_parquet(tmp_path / "a.parquet")
    direct, cached = (
        TableSource(path, known_covariates="w", missing_rows="zero", **SALES)
        for path in (frame, tmp_path / "a.parquet")
    )
    assert (cached.lattice, cached.info) == (direct.lattice, direct.info)
    assert listed(cached[:]) == listed(direct[:])


def test_values_are_mapped_and_a_slice_is_a_copy(path, root):
    source = TableSource(path, **SALES)
    source[:].zero_()
    assert_is_sales(source)
    with (entries(root)[0] / "values.npy").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert source[:][-1, -1] == 0


def test_a_change_is_noticed_even_at_the_same_size_and_time(path, root):
    before, stat = TableSource(path, **SALES), path.stat()
    assert before[:][0, 0] == 0.5
    path.write_text(path.read_text().replace(",0.5", ",9.5"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert TableSource(path, **SALES)[:][0, 0] == 9.5
    assert len(entries(root)) == 1
    assert_is_sales(before)
    assert_refused(pickle.loads(pickle.dumps(before)), "changed while it was in use")


def test_other_options_and_a_new_file_in_a_glob_are_noticed(path):
    glob = str(path.parent / "*.csv")
    assert len(TableSource(glob, **SALES)) == 14
    assert len(TableSource(glob, step="12 hours", missing_rows="zero", **SALES)) == 27
    sales(15)[-3:].to_csv(path.with_name("more.csv"), index=False)
    assert len(TableSource(glob, **SALES)) == 15


def test_a_pickle_holds_no_rows_and_parses_nothing(path, parses):
    sales(500).to_csv(path, index=False)
    source = TableSource(path, **SALES)
    values, pickled = listed(source[:]), pickle.dumps(source)
    assert len(pickled) < 2000
    assert listed(pickle.loads(pickled)[:]) == values and len(parses) == 1


@pytest.mark.parametrize("file", ["values.npy", "table.json", "the folder"])
def test_a_damaged_or_half_written_entry_is_rebuilt(path, root, file):
    len(TableSource(path, **SALES))
    (entry,) = entries(root)
    if file == "the folder":
        shutil.move(entry, entry.with_suffix(".draft"))
    else:
        (entry / file).write_bytes((entry / file).read_bytes()[:140])
    assert_is_sales(TableSource(path, **SALES))


def test_only_entries_long_unused_are_removed(path, root):
    for step in ("day", "12 hours"):
        len(TableSource(path, step=step, **SALES))
    old, recent = entries(root)
    os.utime(old, (0, time.time() - 31 * 24 * 3600))
    len(TableSource(path, **SALES))
    assert not old.exists() and recent.exists()


def test_a_cache_that_cannot_be_written_is_done_without(path, root):
    root.write_text("a file, where a folder is needed")
    assert_is_sales(source := TableSource(path, **SALES))
    assert_is_sales(pickle.loads(pickle.dumps(source)))


def test_only_our_own_entries_are_cleared_away(path, root):
    len(TableSource(path, **SALES))
    (mine := next(root.glob("tables-*")) / "my-notes").mkdir()
    os.utime(mine, (0, 0))
    len(TableSource(path, **SALES, duplicates="last"))
    assert mine.is_dir()


def test_the_key_covers_all_code_that_shapes_a_table():
    shaping = (natural_key, Lattice, Timeline, module.assemble, module.settle, module.read_files)
    assert {Path(inspect.getfile(each)) for each in shaping} <= set(cache._READER)


@pytest.mark.full
def test_two_processes_parse_once(path):
    script = f"""
from data_modules.sources.table import source
read = source.read_files
source.read_files = lambda *a: print("parsed") or read(*a)
print(len(source.TableSource({str(path)!r}, **{SALES!r})))
"""
    command, repository = [sys.executable, "-c", script], Path(__file__).parents[4]
    ranks = [subprocess.Popen(command, cwd=repository, stdout=subprocess.PIPE) for _ in range(2)]
    printed = b"".join(rank.communicate(timeout=300)[0] for rank in ranks)
    assert sorted(printed.split()) == [b"14", b"14", b"parsed"]


def test_an_older_entry_stays_while_another_machine_may_have_it_mapped(path, root):
    len(TableSource(path, **SALES))
    (old,) = entries(root)
    (old / "on-another-machine").touch()
    for _ in range(2):
        path.write_text(path.read_text() + "\n")
        len(TableSource(path, **SALES))
    assert old.is_dir() and len(entries(root)) == 2
