"""An absurd size gets one message, and nothing large is allocated."""

from pathlib import Path

import pytest
import torch

from td_core import mixers
from td_lightning.training.resources import cgroups, memory
from tests.td_lightning.cli.support import BRIEF, td

IMPUTER = "--model td_lightning.Imputer --data.horizon 0 --data.input_len 6"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--model.backbone.d_model 10000000", "model.backbone"),
        ("--model.backbone.d_model 10000000000000", "model.backbone"),
        (f"--model.backbone.d_model {10**30}", "model.backbone"),
        ("--model.backbone.n_layers 10000000", "model.backbone.n_layers"),
        ("--model.backbone.mlp_ratio 1e12", "model.backbone"),
        ("--model.backbone.kind mamba_nd --model.backbone.d_state 100000000000", "d_state"),
        ("--model.backbone.kind s4 --model.backbone.d_state 40000", "d_state"),
        ("--model.backbone.kind tcn --model.backbone.levels 10000000", "levels"),
        ("--model.backbone.kind tcn --model.backbone.levels 30", "One item"),
        ("--model.backbone.memory.key_dim 10000000", "memory"),
        ("--model.encoder.size.time 100000000000", "model.encoder"),
        (f"{IMPUTER} --model.encoder.size.time 100000000000", "model.encoder"),
        (f"{IMPUTER} --model.max_gap 100000000000", "max_gap"),
        ("--data.input_len 100000000000", "input_len"),
        ("--data.horizon 100000000000", "horizon"),
        ("--horizon 100000000000", "--horizon"),
    ],
)
def test_it_is_refused_with_one_message(flags, named, monkeypatch):
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [8 * 10**9])
    outcome = td(f"fit --config sales.yaml {flags}")
    assert outcome.status == 2 and named in outcome.err, outcome.err
    assert outcome.err.count("error:") == 1 and not Path("runs").exists()


def test_a_batch_is_judged_by_the_windows_that_it_would_hold(monkeypatch):
    wide = f"fit --config sales.yaml {BRIEF} --model.backbone.d_model 2 --data.batch_size"
    td(f"{wide} 100000000000").ok()  # The split has 17 windows.
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [75_000])
    outcome = td(f"{wide} 100000000000")
    assert outcome.status == 2 and "batch of 17" in outcome.err, outcome.err
    td(f"{wide} {outcome.err.split('data.batch_size to ')[1].split('.')[0]}").ok()


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_limit_is_found(line, file, tmp_path, monkeypatch):
    files = {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": "4096\n"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "proc/self/cgroup")
    monkeypatch.setattr(cgroups, "_GROUPS", tmp_path / "sys/fs/cgroup")
    assert cgroups.memory_limits() == [4096]


@pytest.mark.parametrize("mixer", [mixers.GRUMixer, mixers.LSTMMixer])
def test_every_step_of_a_long_recurrence_is_counted(mixer):
    with torch.device("meta"):
        model, x = torch.nn.Sequential(mixer(5), torch.nn.Linear(5, 1)), torch.ones(1, 10**6, 5)
    with pytest.raises(ValueError, match=r"batch of 100 needs at least 4\.0 GB"):  # Two inputs.
        memory.check_batch(model, lambda: model(x), 100, 10**9)
