"""Real fits on a GPU. `scripts/gpu` runs these, and rehearses them with ``TD_TEST_DEVICE=cpu``."""

import os
import signal

import pytest
import torch
from lightning.pytorch import Callback

import td_core
from tests.td_lightning.cli.support import (
    FIRST,
    SECOND,
    THIRD,
    assert_same_weights,
    logged,
    sabotage,
    scores,
    td,
    td_process,
)

DEVICE = os.environ.get("TD_TEST_DEVICE", "cuda")
ON_IT = f"--trainer.accelerator {DEVICE}"
FIT = f"fit --config sales.yaml {ON_IT} --test_after_fit true --predict_after_fit true"
# Adam would magnify the rounding of gradients near zero.
MAMBA = "--model.backbone.kind mamba_nd --model.backbone.memory.key_dim 4"
PLAIN = f"{FIT} {MAMBA} --optimizer SGD --optimizer.lr 0.05"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.mark.parametrize("overlays", ["", "--config bf16-mixed"], ids=["float32", "bf16"])
def test_the_quick_start_beats_the_seasonal_forecast(overlays):
    brief = "--trainer.max_epochs 2" * (DEVICE == "cpu")
    printed = td(f"fit --config quickstart {overlays} {ON_IT} {brief}").ok()
    print(printed.out, printed.err, logged(FIRST, "train/samples_per_second"))
    assert f"on 1 x {DEVICE}" in printed.out
    assert scores(FIRST)["test/mae"] < scores(FIRST)["test/seasonal/mae"]
    assert td_core.load(FIRST / "model.safetensors").scale.mean.is_cpu


def test_a_stopped_fit_resumes_to_the_weights_of_a_whole_one_on_the_cpu():
    td(f"{PLAIN} --trainer.accelerator cpu").ok()
    assert td(PLAIN, sabotage("terminate", 2)).status == 128 + signal.SIGTERM
    td(f"{PLAIN} --ckpt_path last").ok()
    assert_same_weights(THIRD, FIRST, tolerance=1e-3)


class Backend(Callback):
    def on_train_start(self, trainer, task):
        print(f"The backend is {torch.distributed.get_backend()}.")


@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_a_process_group_of_one_equals_no_group(overlay):
    td(PLAIN).ok()
    flags = f"--config {overlay} --trainer.devices 1 --trainer.callbacks+={__name__}.Backend"
    printed = td_process(f"{PLAIN} {flags}").ok().out
    assert f"backend is {'nccl' if DEVICE == 'cuda' else 'gloo'}" in printed
    assert_same_weights(SECOND, FIRST, tolerance=1e-4)
    assert scores(SECOND) == pytest.approx(scores(FIRST), rel=1e-3)


class NoWaiting(Callback):
    """Has CUDA raise at any wait in steps 3 and 4, which log nothing and follow the compiling."""

    def on_train_batch_start(self, trainer, task, batch, number):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step in (2, 3) else "default")


@pytest.mark.gpu
def test_steps_that_log_nothing_do_not_wait(monkeypatch):
    monkeypatch.setattr("td_lightning.training.callbacks.watchdog._SECONDS_APART", 1e5)
    try:
        td(f"{FIT} {MAMBA} --trainer.callbacks+={__name__}.NoWaiting").ok()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_compiled_steps_are_cuda_graphs_and_equal_plain_ones():
    from torch._inductor.cudagraph_trees import get_manager

    td(PLAIN).ok()
    td(f"{PLAIN} --config compile").ok()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert get_manager(0, create_if_none_exists=False).roots, "no CUDA graph was recorded"
    assert_same_weights(SECOND, FIRST, tolerance=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_two_gpus_equal_one(overlay):
    td(PLAIN).ok()
    td_process(f"{PLAIN} --config {overlay} --trainer.devices 2 --data.batch_size 2").ok()
    assert_same_weights(SECOND, FIRST, tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_a_lattice_on_two_gpus_equals_one():
    whole = f"{PLAIN} --data.scaling cell --test_after_fit true"
    td(whole).ok()
    td_process(f"{whole} --config lattice-parallel --trainer.devices 2").ok()
    assert_same_weights(SECOND, FIRST, tolerance=1e-4)
