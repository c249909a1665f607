"""One `td fit` of an experiment, and what its folder says afterwards."""

import csv
import json
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

import td_core as td
from scripts.reproduce.experiments import Experiment
from td_lightning.cli import configs
from td_lightning.cli.imports import import_modules

_RECORD = "reproduction.json"
_TESTS = "other_tests"  # in a run's folder: a root for each further test set


@dataclass(frozen=True)
class Run:
    """A finished run. ``scores`` has the best checkpoint's ``val/`` scores, and any ``test/``."""

    scores: dict[str, float]
    parameters: int
    seconds: float
    hardware: str


def find(experiment: Experiment, seed: int, root: Path) -> Path | None:
    """The folder of a finished run, if there is one with the experiment's present settings."""
    records = sorted(_root(experiment, seed, root).glob(f"version_*/{_RECORD}"))
    current = [r for r in records if json.loads(r.read_text())["settings"] == experiment.settings()]
    return current[-1].parent if current else None


def fit(experiment: Experiment, seed: int, root: Path, path: str | None, threads: int) -> bool:
    """Run `td fit`, logged to W&B, with ``path`` as the data. False if it failed."""
    root = _root(experiment, seed, root)
    root.mkdir(parents=True, exist_ok=True)
    command = experiment.arguments(path)
    command += ["--seed_everything", str(seed), "--trainer.default_root_dir", str(root)]
    command += ["--config", "wandb", "--wandb.group", experiment.name]
    command += ["--wandb.name", f"{experiment.name}-{seed}"]
    with (root / "output.txt").open("w") as output:
        status, seconds = _td(command, output, threads)
        for name in experiment.files[2:] if not status else ():
            folder = _latest(root)
            test = ["test", "--ckpt_path", str(folder / "checkpoints" / "best.ckpt")]
            test += ["--data.test_source.path", str(Path(path or ".", name))]
            test += ["--trainer.default_root_dir", str(folder / _TESTS / Path(name).stem)]
            test += ["--wandb.name", f"{experiment.name}-{seed}-{Path(name).stem}"]
            status = status or _td(test, output, threads)[0]
    outcome = f"failed; see {output.name}" if status else f"{seconds:.0f} s"
    print(f"{experiment.name}, seed {seed}: {outcome}", flush=True)
    if not status:
        record = {"settings": experiment.settings(), "seconds": seconds, "on": _hardware(threads)}
        (_latest(root) / _RECORD).write_text(json.dumps(record, indent=2) + "\n")
    return not status


def _td(arguments: list[str], output: TextIO, threads: int) -> tuple[int, float]:
    """The exit status of `td`, and its CPU time, which the machine's other runs do not add to."""
    command = [sys.executable, "-m", "td_lightning", *arguments]
    env = os.environ | {"OMP_NUM_THREADS": str(threads)}
    process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    _, status, usage = os.wait4(process.pid, 0)
    return status, usage.ru_utime + usage.ru_stime


def _latest(root: Path) -> Path:
    return max(root.glob("version_*"), key=lambda run: int(run.name.partition("_")[2]))


def read(folder: Path) -> Run:
    """What the files of a finished run say."""
    record = json.loads((folder / _RECORD).read_text())
    with (folder / "metrics.csv").open(newline="") as file:
        checks = [row for row in csv.DictReader(file) if row["val/loss"]]
    best = min(checks, key=lambda row: float(row["val/loss"]))
    scores = {key: float(value) for key, value in best.items() if key.startswith("val/")}
    if (tested := folder / "test_metrics.json").exists():
        scores |= json.loads(tested.read_text())
    for other in folder.glob(f"{_TESTS}/*"):
        found = json.loads((_latest(other) / "test_metrics.json").read_text())
        scores |= {key.replace("/", f"/{other.name}/", 1): x for key, x in found.items()}
    import_modules(configs.imports_of(configs.read(folder / "config.yaml")))
    size = sum(weight.numel() for weight in td.load(folder).parameters())
    return Run(scores, size, record["seconds"], record["on"])


def _root(experiment: Experiment, seed: int, root: Path) -> Path:
    return root / experiment.name / f"seed_{seed}"


def _hardware(threads: int) -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{named[1] if named else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
