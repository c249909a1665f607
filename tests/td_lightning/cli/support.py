"""A tiny table and config, ways to run `td` on them, and readers for what a run leaves."""

import csv
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from datetime import date, timedelta
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from lightning.pytorch import Callback

from td_lightning.__main__ import main

REPO = Path(__file__).resolve().parents[3]
BRIEF = "--trainer.max_epochs 1 --trainer.limit_train_batches 1 --trainer.limit_val_batches 1"
THREE_LAYERS = (
    "--model.backbone.n_layers 3 --model.backbone.plan.type cyclic "
    "--model.backbone.plan.bidirectional false"
)
FIRST, SECOND, THIRD = (Path(f"runs/version_{n}") for n in range(3))
CELLS = [("north", "tea"), ("north", "rye"), ("south", "tea"), ("west", "rye")]


def write_sales(path, cells=CELLS, days=48):
    """Daily sales with a third of the rows missing, so that batches differ in observed targets."""
    noise = torch.rand(len(CELLS) + 1, days, 2, generator=torch.Generator().manual_seed(1))
    rows = ["store,product,date,units"]
    for cell in cells:
        i = CELLS.index(cell) if cell in CELLS else len(CELLS)
        for day in range(days):
            if noise[i, day, 0] > 0.33 or day in (0, days - 1):
                units = 10 + 3 * i + day % 7 + float(noise[i, day, 1])
                rows.append(f"{','.join(cell)},{date(2024, 1, 1) + timedelta(day)},{units:.3f}")
    Path(path).write_text("\n".join(rows) + "\n")


def write_project(folder):
    """sales.csv and sales.yaml: 17 training windows in 5 batches, 7 to validate and 7 to test."""
    write_sales(folder / "sales.csv")
    table = {
        "path": "sales.csv",
        "axes": ["store", "product"],
        "time": "date",
        "targets": ["units"],
    }
    config = {
        "model": {
            "class_path": "td_lightning.Forecaster",
            "init_args": {"backbone": {"kind": "gru", "d_model": 8, "n_layers": 6}},
        },
        "data": {
            "class_path": "data_modules.SeriesDataModule",
            "init_args": {
                "source": {"class_path": "data_modules.TableSource", "init_args": table},
                "input_len": 14,
                "horizon": 2,
                "split": [32, 8, 8],
                "batch_size": 4,
            },
        },
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
    }
    (folder / "sales.yaml").write_text(yaml.safe_dump(config))


def write_samples():
    """samples.yaml, a classifier of 31 small grids, and its two arrays, in the current folder."""
    grids = np.random.default_rng(0).normal(size=(31, 2, 3, 1)).astype("float32")
    np.save("grids.npy", grids)
    np.save("labels.npy", np.arange(31) % 3)
    source = {"class_path": "data_modules.ArraySource", "init_args": {"path": "grids.npy"}}
    config = {
        "model": {
            "class_path": "td_lightning.Classifier",
            "init_args": {"backbone": {"kind": "gru", "d_model": 8}},
        },
        "data": {
            "class_path": "data_modules.SampleDataModule",
            "init_args": {"source": source, "targets": "labels.npy"},
        },
        "trainer": {"max_epochs": 1, "accelerator": "cpu"},
    }
    Path("samples.yaml").write_text(yaml.safe_dump(config))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self


def _words(line, extra):
    return [*line.split(), *map(str, extra)]


def td(line, *extra):
    """Run `td` in this process, which is left as it was."""
    out, err = StringIO(), StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "path", list(sys.path)),
    ):
        try:
            status = main(_words(line, extra))
        except SystemExit as leaving:
            status = leaving.code
    return Outcome(status, out.getvalue(), err.getvalue())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(line, *extra, launcher=(), env=None, module="td_lightning"):
    """`td` in a process group of its own, all of which has ended on exit."""
    process = subprocess.Popen(
        [sys.executable, *launcher, "-m", module, *_words(line, extra)],
        env={
            **os.environ,
            "PYTHONPATH": str(REPO),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            **(env or {}),
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun passes this on to workers outside its group.
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def finished(process):
    """Its outcome. The pipes close only when every rank and worker has ended."""
    out, err = process.communicate(timeout=600)
    return Outcome(process.returncode, out, err)


def td_process(line, *extra, env=None):
    with started(line, *extra, env=env) as process:
        return finished(process)


def td_in_turn(commands):
    """Named commands, each a list of ``td``'s arguments, one after another in one set of ranks.

    Starting the ranks takes most of the time. Returns rank 0's outcome of each, by name.
    """
    words = {name: _words(line, extra) for name, (line, *extra) in commands.items()}
    with started("", json.dumps(words), module="tests.td_lightning.cli.in_turn") as process:
        printed = finished(process).ok().out
    return {name: Outcome(*outcome) for name, outcome in json.loads(printed).items()}


class Saboteur(Callback):
    """Does ``harm`` on one rank, in the first call of ``hook`` once ``step`` steps are done."""

    def __init__(self, harm: str, step: int, hook: str = "on_train_batch_start", rank: int = 0):
        self.pending = True

        def strike(trainer, task, *_):
            if self.pending and trainer.global_step >= step and trainer.global_rank == rank:
                self.pending = False
                getattr(self, harm)(task)

        setattr(self, hook, strike)

    def terminate(self, task):
        assert callable(signal.getsignal(signal.SIGTERM))  # Or this would end pytest.
        signal.raise_signal(signal.SIGTERM)

    def warn_of_the_limit(self, task):
        assert callable(signal.getsignal(signal.SIGUSR1))
        signal.raise_signal(signal.SIGUSR1)

    def interrupt(self, task):
        signal.raise_signal(signal.SIGINT)

    def terminate_group(self, task):
        os.killpg(0, signal.SIGTERM)

    def terminate_job(self, task):
        """As a scheduler does: this process and its children, of which W&B's service is one."""
        lists = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
        children = " ".join(lists).split()
        assert children
        for child in map(int, children):
            os.kill(child, signal.SIGTERM)
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        self.terminate(task)

    def interrupt_group(self, task):
        os.killpg(0, signal.SIGINT)

    def crash(self, task):
        raise OSError("the power went")

    def die(self, task):
        signal.raise_signal(signal.SIGKILL)

    def hang(self, task):
        time.sleep(120)

    def kill_while_saving(self, task):
        def write_half(path, data):
            with open(path, "wb") as file:
                file.write(data[: len(data) // 2])
            signal.raise_signal(signal.SIGKILL)

        Path.write_bytes = write_half

    def fill_disk(self, task):
        import resource

        # Real write errors, past a size that logs stay under and a checkpoint does not.
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))

    def poison_loss(self, task):
        step = task.training_step
        task.training_step = lambda *args: step(*args) * torch.nan

    def poison_gradient(self, task):
        next(task.parameters()).register_hook(lambda gradient: gradient * torch.nan)


def sabotage(harm, step, **where):
    spec = {
        "class_path": f"{__name__}.Saboteur",
        "init_args": {"harm": harm, "step": step, **where},
    }
    return f"--trainer.callbacks+={json.dumps(spec)}"


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.ckpt", "cpu", weights_only=True)


def assert_same_weights(run, reference, name="last", tolerance=0.0):
    ours, theirs = checkpoint(run, name), checkpoint(reference, name)
    assert ours["global_step"] == theirs["global_step"]
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=tolerance)


def scores(run, split="test"):
    return json.loads((Path(run) / f"{split}_metrics.json").read_text())


def logged(run, key):
    """``key``'s values in metrics.csv, by step."""
    with open(Path(run) / "metrics.csv") as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row.get(key)}


def stored_config(run):
    return yaml.safe_load((Path(run) / "config.yaml").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@dataclass
class OfflineRun:
    id: str
    project: str
    config: dict
    history: list
    artifacts: list
    exit_code: int | None

    def values(self, key):
        return [row[key] for row in self.history if key in row]


def read_wandb(run):
    """The one offline W&B run in the run folder ``run``, read back from its log."""
    (path,) = Path(run).glob("wandb/offline-run-*/*.wandb")
    records = list(_records(path.read_bytes()))

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    def plain(items):
        return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}

    config = plain(item for update in of("config") for item in update.update)
    history = [plain(row.item) for row in of("history")]
    exit_code = next((record.exit_code for record in of("exit")), None)
    head = of("run")[0]
    return OfflineRun(head.run_id, head.project, config, history, of("artifact"), exit_code)


def _records(log):
    """The log is a header, then pieces of records, of which none crosses a 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, pieces = 7, b""
    while at + 7 <= len(log):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", log, at)
        pieces += log[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
