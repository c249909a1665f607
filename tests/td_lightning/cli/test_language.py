from pathlib import Path

import pandas as pd
import pytest

from tests.td_lightning.cli.support import (
    FIRST,
    SECOND,
    assert_same_weights,
    sabotage,
    scores,
    td,
    td_in_turn,
)

FIT = (
    "fit --config austen --model.backbone.n_layers 2 --model.backbone.d_model 8 "
    "--model.new_tokens 5 --data.input_len 8 --data.split [0.8,0.1,0.1] "
    "--trainer.max_steps 4 --trainer.val_check_interval 2 --trainer.accelerator cpu"
)


@pytest.fixture(autouse=True)
def text():
    Path("austen.txt").write_text("It is a truth universally acknowledged. " * 8)


def continuations(run):
    return pd.read_csv(run / "continuations.csv", dtype=str, keep_default_na=False)


def test_a_fit_resumes_exactly_and_predict_continues_a_prompt_as_it_was_typed():
    quiet = f"{FIT} --test_after_fit false --predict_after_fit false"
    td(f"{quiet} --trainer.default_root_dir whole").ok()
    assert td(quiet, sabotage("terminate", 2)).status
    td(f"{quiet} --ckpt_path last").ok()
    assert_same_weights(SECOND, "whole/version_0")
    for number, prompt in enumerate(["1811", "[aside] Note: None, "], 2):
        outcome = td("predict --ckpt_path best --model.top_k 3 --data.prompt", prompt).ok()
        assert f"[{prompt}]" in outcome.out
        assert continuations(Path(f"runs/version_{number}"))["prompt"].tolist() == [prompt]


@pytest.mark.full
def test_ddp_and_fsdp_equal_one_process():
    td(f"{FIT} --data.batch_size 6").ok()
    two = "--trainer.devices 2 --data.batch_size 3 --trainer.default_root_dir"
    commands = {name: [f"{FIT} --config {name} {two} {name}"] for name in ("ddp", "fsdp")}
    for name, outcome in td_in_turn(commands).items():
        outcome.ok()
        run = Path(name, "version_0")
        assert_same_weights(run, FIRST, tolerance=1e-4)
        assert scores(run) == pytest.approx(scores(FIRST), rel=1e-4)
        assert continuations(run).equals(continuations(FIRST))
