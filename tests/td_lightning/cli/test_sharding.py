"""The fsdp overlay on two real ranks, against ddp."""

import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import td_core
from tests.td_lightning.cli.support import (
    CELLS,
    THREE_LAYERS,
    assert_same_weights,
    checkpoint,
    logged,
    sabotage,
    scores,
    td,
    td_in_turn,
    write_sales,
    write_samples,
)

TWO = "--trainer.accelerator cpu --trainer.devices 2 --data.batch_size 2"
# The gradient's norm is above this limit, and this decay moves each matrix well past the tolerance.
DEMANDING = (
    "--trainer.gradient_clip_val 0.003 --model.weight_decay 3 "
    "--trainer.accumulate_grad_batches 2 --model.backbone.memory.key_dim 4"
)
AFTER = "--test_after_fit true --predict_after_fit true"
CLOSE = 1e-4


def fit(strategy, root, flags="", *extra, config="sales.yaml"):
    start = f"fit --config {config} --config {strategy} {TWO} --trainer.default_root_dir {root}"
    return [f"{start} {flags}", *extra]


def run(root, number=0):
    return Path(root, f"version_{number}")


def assert_same_results(ours, theirs, table="forecast.csv", tolerance=CLOSE):
    assert_same_weights(ours, theirs, tolerance=tolerance)
    states = [checkpoint(run)["optimizer_states"][0]["state"].values() for run in (ours, theirs)]
    # Adam's steps hardly depend on the gradients' scale, so its moments must show the clipping.
    for key in next(iter(states[1])):
        mine, wanted = (torch.cat([each[key].flatten() for each in state]) for state in states)
        torch.testing.assert_close(mine, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())
    exported = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    torch.testing.assert_close(*exported, rtol=0, atol=tolerance)
    assert scores(ours) == pytest.approx(scores(theirs), rel=tolerance)
    tables = (pd.read_csv(folder / table) for folder in (ours, theirs))
    pd.testing.assert_frame_equal(*tables, rtol=tolerance)


MAMBA = f"{DEMANDING} {AFTER} --model.backbone.kind mamba_nd --model.backbone.d_state 4"
MAMBA += f" {THREE_LAYERS}"


def test_it_equals_ddp_resumes_under_either_and_reports_a_dead_rank():
    again = f"{MAMBA} --ckpt_path last"
    outcomes = td_in_turn(
        {
            "ddp": fit("ddp", "ddp", MAMBA),
            "fsdp": fit("fsdp", "fsdp", MAMBA),
            "stopped": fit("fsdp", "mixed", MAMBA, sabotage("terminate", 0, rank=1)),
            "stopped again": fit("ddp", "mixed", again, sabotage("terminate", 3)),
            "resumed": fit("fsdp", "mixed", again),
            "bereft": fit("fsdp", "bereft", "--save_every_steps 1", sabotage("die", 1, rank=1)),
        }
    )
    bereft = outcomes.pop("bereft")
    for name, outcome in outcomes.items():
        assert outcome.status == (128 + signal.SIGTERM) * ("stopped" in name), (name, outcome)
    assert outcomes["fsdp"].err == "" and "on 2 x cpu" in outcomes["fsdp"].out
    assert_same_results(run("fsdp"), run("ddp"))
    assert logged(run("fsdp"), "val/loss") == pytest.approx(logged(run("ddp"), "val/loss"), CLOSE)
    groups = (checkpoint(run(s))["optimizer_states"][0]["param_groups"] for s in ("fsdp", "ddp"))
    assert next(groups) == next(groups)
    assert (run("fsdp") / "forecast.png").is_file()

    assert [checkpoint(run("mixed", n))["global_step"] for n in range(3)] == [1, 4, 6]
    assert_same_results(run("mixed", 2), run("ddp"))

    assert bereft.status == 1 and "another rank has died" in bereft.err
    assert checkpoint(run("bereft"))["global_step"] == 1


@pytest.mark.full
def test_it_equals_ddp_in_blocks_and_with_a_new_cell():
    # The ranks' batches hold one block or two, and often not as many.
    blocks = f"--model.features.block_cells 2 {THREE_LAYERS} {AFTER} --trainer.max_epochs 1"
    write_sales("grown.csv", [*CELLS, ("east", "tea")])
    grown = f"{MAMBA} --data.source.path grown.csv --trainer.max_epochs 3"
    grown += " --ckpt_path ddp/version_0/checkpoints/last.ckpt"
    outcomes = td_in_turn(
        {
            "ddp": fit("ddp", "ddp", MAMBA),
            "blocks, ddp": fit("ddp", "blocks", blocks),
            "blocks, fsdp": fit("fsdp", "blocks", blocks),
            "new cell, ddp": fit("ddp", "grown", grown),
            "new cell, fsdp": fit("fsdp", "grown", grown),
        }
    )
    assert not any(outcome.status for outcome in outcomes.values()), outcomes
    assert "in 2 blocks" in outcomes["blocks, fsdp"].out
    assert_same_results(run("blocks", 1), run("blocks"))
    assert "east" in (run("grown", 1) / "forecast.csv").read_text()
    assert checkpoint(run("grown", 1))["global_step"] == 9
    assert_same_results(run("grown", 1), run("grown"))


STORED = """
trainer:
  accelerator: cuda
  devices: auto
  gradient_clip_algorithm: value
  strategy:
    class_path: lightning.pytorch.strategies.FSDPStrategy
    init_args: {accelerator: null, parallel_devices: null, cluster_environment: null,
      checkpoint_io: null, precision_plugin: null, process_group_backend: null, timeout: "0:30:00",
      cpu_offload: null, mixed_precision: null, auto_wrap_policy: null,
      activation_checkpointing: null, activation_checkpointing_policy: null,
      sharding_strategy: FULL_SHARD, state_dict_type: full, device_mesh: null}
"""


def test_a_config_that_names_lightnings_strategy_trains_and_tests_with_ours():
    Path("old.yaml").write_text(STORED)
    brief = "fit --config sales.yaml --trainer.max_steps 2 --trainer.gradient_clip_val 0.001"
    assert td(f"{brief} --config old.yaml --trainer.accelerator cpu").ok().err == ""
    td(f"{brief} --trainer.gradient_clip_algorithm value").ok()
    assert_same_weights(run("runs"), run("runs", 1), tolerance=1e-6)
    offload = "--trainer.strategy.cpu_offload=true"
    tested = td("test --config", run("runs") / "config.yaml", offload).ok()
    assert "ignores FSDPStrategy's cpu_offload." in tested.err


@pytest.mark.full
@pytest.mark.parametrize("varied", ["backbones", "settings"])
def test_every_backbone_and_setting_equals_ddp(varied):
    cases = {
        "recomputed": f"{DEMANDING} --model.backbone.checkpoint true --model.backbone.dropout 0.2",
        "bf16": "--config bf16-mixed --model.backbone.kind mamba_nd",
        "frozen": "--model.freeze [backbone]",
        "frozen-start": "--model.freeze [encoder]",
        "sgd": "--optimizer SGD --optimizer.lr 0.05 --optimizer.momentum 0.9",
        "by-value": "--trainer.gradient_clip_algorithm value --trainer.gradient_clip_val 0.001",
    }
    if varied == "backbones":
        cases = {
            kind: f"{DEMANDING} --model.backbone.kind {kind} --model.backbone.mlp_ratio 1"
            + " --model.backbone.mixer gru" * kind.startswith("axial")
            for kind in td_core.registry.kinds()
        }
    outcomes = td_in_turn(
        {
            f"{name}, {strategy}": fit(strategy, name, f"{flags} {AFTER} --trainer.max_epochs 1")
            for name, flags in cases.items()
            for strategy in ("ddp", "fsdp")
        }
    )
    assert not {name: outcome.err for name, outcome in outcomes.items() if outcome.status}
    for name in cases:
        assert_same_results(run(name, 1), run(name))


@pytest.mark.full
def test_in_float64_nothing_but_rounding_is_left():
    # In float32 at this rate, Adam turns the rounding of the memory's tiny gradients into 1e-4.
    flags = f"{DEMANDING} {THREE_LAYERS} --model.backbone.kind mamba_nd --model.backbone.d_state 4"
    flags += " --model.lr 0.01 --trainer.gradient_clip_val 0.01 --trainer.precision 64-true"
    for outcome in td_in_turn({name: fit(name, name, flags) for name in ("ddp", "fsdp")}).values():
        outcome.ok()
    assert_same_weights(run("fsdp"), run("ddp"), tolerance=1e-10)


@pytest.mark.full
def test_a_classifier_equals_ddp_and_a_bad_loss_on_one_rank_stops_both():
    write_samples()
    commands = {name: fit(name, name, AFTER, config="samples.yaml") for name in ("ddp", "fsdp")}
    commands["poisoned"] = fit("fsdp", "poisoned", "", sabotage("poison_loss", 2, rank=1))
    assert "not finite at step 3" in td_in_turn(commands)["poisoned"].err
    assert_same_results(run("fsdp"), run("ddp"), "predictions.csv")
