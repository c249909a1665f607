import math
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from td_core.internals import numba_cache
from td_core.ops.cpu import threads
from td_lightning.outputs.console import quiet
from td_lightning.training.resources import cgroups, cores, quota
from td_lightning.training.trainer import build_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def nothing_set():
    with mock.patch.dict(os.environ), mock.patch.object(quota, "_limit", None):
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
            os.environ.pop(name, None)
        yield


@pytest.mark.parametrize(
    ("taken", "spare", "asleep"),
    [
        ([0, 0.2, 0], 0, "000"),
        ([1, 0, 0, 0, 0, 0, 1], 0, "1111001"),
        ([1, 0, 0, 0, 1, 0, 0, 0], 0, "11111111"),
        ([2, 6, 7], 6, "001"),
        ([0, 1], -2, "01"),
    ],
)
def test_threads_sleep_from_the_first_crowded_look_to_the_fourth_calm_one(
    taken, spare, asleep, monkeypatch
):
    entered, seen = [], []

    @contextmanager
    def recorded():
        entered.append(1)
        yield
        entered.pop()

    def looks():
        for share in taken:
            yield share
            seen.append(len(entered))

    monkeypatch.setattr(cores, "brief_spinning", recorded)
    cores._give_way(looks(), spare)
    assert "".join(map(str, seen)) == asleep and not entered


def test_only_other_programs_on_our_own_cores_count(tmp_path, monkeypatch):
    rows = [
        "cpu  9 9 9 9",
        "cpu0 100 20 30 5000 7",
        "cpu1 900 0 0 0 0",
        "cpu10 50 0 0 1 1",
        "ctxt 3",
    ]
    (tmp_path / "stat").write_text("\n".join(rows))
    monkeypatch.setattr(cores, "_STAT", tmp_path / "stat")
    monkeypatch.setattr(cores.time, "process_time", lambda: 0.5)
    assert cores._seconds_of_others({0, 10}) == 200 / os.sysconf("SC_CLK_TCK") - 0.5


@pytest.mark.parametrize(
    ("n_threads", "chosen", "watched"),
    [
        (2, None, True),
        (1, None, False),
        (2, "OMP_WAIT_POLICY", False),
        (2, "GOMP_SPINCOUNT", False),
    ],
)
def test_the_users_own_choice_is_left_alone(n_threads, chosen, watched, nothing_set, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    os.environ.update({chosen: "1"} if chosen else {})
    before = set(threading.enumerate())
    with cores.sharing_cores():
        started = set(threading.enumerate()) - before
    assert bool(started) == watched and not any(thread.is_alive() for thread in started)


@pytest.mark.skipif(threads._parallel is None, reason="torch has no GNU OpenMP")
def test_brief_spinning_holds_more_threads_than_there_are_cores():
    before = set(os.listdir("/proc/self/task"))
    with threads.brief_spinning():
        assert len(set(os.listdir("/proc/self/task")) - before) > len(os.sched_getaffinity(0))


def write_groups(monkeypatch, folder, own, files):
    for name, text in {"own": own, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", folder / "own")
    monkeypatch.setattr(cgroups, "_GROUPS", folder)


@pytest.mark.parametrize(
    ("own", "files", "allowed"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, math.inf),
        ("0::/", {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_groups_above(own, files, allowed, tmp_path, monkeypatch):
    write_groups(monkeypatch, tmp_path, own, files)
    assert cgroups.cpu_quota() == allowed


@pytest.mark.parametrize(
    ("allowed", "chosen", "alone", "of_two"),
    [(0.5, None, "1", "1"), (6.5, None, "6", "3"), (64, None, None, None), (2, "9", "9", "9")],
)
def test_ranks_share_the_quota(allowed, chosen, alone, of_two, nothing_set, monkeypatch):
    monkeypatch.setattr(quota, "cpu_quota", lambda: allowed)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    os.environ.update({"OMP_NUM_THREADS": chosen} if chosen else {})
    quota.keep_to_quota()
    assert os.environ.get("OMP_NUM_THREADS") == alone
    for _ in range(2):  # A refit builds a second trainer.
        build_trainer({"accelerator": "cpu", "devices": 2, "strategy": "ddp"}, [], [], None)
    assert os.environ.get("OMP_NUM_THREADS") == of_two


def test_the_command_keeps_to_the_quota_before_it_imports_anything(nothing_set, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core needs no quota")
    (tmp_path / "told.py").write_text("import os; print(os.environ['OMP_NUM_THREADS'])")
    program = (
        "import gc; from td_lightning.training.resources import quota\n"
        "quota.cpu_quota = lambda: 1.5\n"
        "from td_lightning.cli.main import main; main(['--import', 'told', 'configs', 'ddp'])\n"
        "print(gc.isenabled())"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[4])}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment
    )
    assert (printed.split()[0], printed.split()[-1]) == (b"1", b"True")


@pytest.mark.parametrize(("rank", "printed"), [(0, "Compiling.\n"), (1, "")])
def test_the_first_rank_prints_what_compiles(rank, printed, monkeypatch, capsys, caplog):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    with quiet():
        with quiet():
            pass
        numba_cache._log.warning("Compiling.")
    assert capsys.readouterr().out == printed and not caplog.messages
    numba_cache._log.warning("Compiling.")
    assert caplog.messages == ["Compiling."]
