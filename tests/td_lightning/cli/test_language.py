from pathlib import Path

import pandas as pd
import pytest

from td_lightning.cli.parser import Parsed
from tests.td_lightning.cli.support import (
    FIRST,
    SECOND,
    THIRD,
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
    prompt = 'ROMEO: "1811" # é\n'
    outcome = td("predict --ckpt_path best --model.top_k 3 --data.prompt", prompt).ok()
    assert f"[{prompt}]" in outcome.out
    assert continuations(THIRD)["prompt"].tolist() == [prompt]


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        (["--data.prompt", "1811"], ["1811"]),
        (["--data.init_args.prompt=None"], ["None"]),
        (["--data.prompt", "[5, 17]"], [5, 17]),
        (["--data.prompt", '["a:", "7"]'], ["a:", "7"]),
        (["--config", "prompt.yaml"], "ROMEO:"),
    ],
)
def test_a_prompt_is_text_unless_it_is_a_list(flags, prompt):
    Path("prompt.yaml").write_text("data: {init_args: {prompt: 'ROMEO:'}}")
    assert Parsed("predict", ["--config", "austen", *flags], []).build("data").data.prompt == prompt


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
