"""Refits, backtests and comparisons from the command line."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import td_core
from tests.td_lightning.cli.support import (
    FIRST,
    SECOND,
    THIRD,
    assert_same_weights,
    checkpoint,
    sabotage,
    scores,
    td,
    td_process,
    write_sales,
    write_samples,
)

REFIT = "fit --config sales.yaml --refit true --model.quantiles [0.1,0.9]"


def test_a_refit_trains_on_everything_and_is_tested_only_on_what_came_after():
    td(f"{REFIT} --test_after_fit true --predict_after_fit true").ok()
    # 17 training windows, and 33 in all the data.
    chosen = checkpoint(FIRST, "best")["global_step"]
    assert checkpoint(SECOND, "best")["global_step"] == -(-chosen * 33 // 17)
    assert scores(SECOND) == scores(FIRST) and (SECOND / "forecast.csv").exists()
    before, after = (td_core.load(run / "model.safetensors").calibration for run in (FIRST, SECOND))
    # Eight steps of validation, and then sixteen with the test: up to three horizons of two.
    assert len(before.stretch) == len(after.stretch) == 6 and before != after

    for command in ("test", "validate"):
        refused = td(f"{command} --ckpt_path best")
        assert refused.status == 2 and "refitted on all the steps before 2024-02-18" in refused.err
        assert str(FIRST) in refused.err and not THIRD.exists()
    write_sales(Path("sales.csv"), days=52)
    td("test --ckpt_path best", '--data.split=["2024-02-18","2024-02-18"]').ok()
    assert scores(THIRD)["test/windows"] == 3


@pytest.mark.full
def test_a_refit_that_was_stopped_resumes_exactly():
    longer = f"{REFIT} --save_every_steps 1 --trainer.max_epochs 1"
    td(f"{longer} --trainer.default_root_dir whole").ok()
    # The first fit takes five steps and the refit ten, so this is in the refit.
    assert td(longer, sabotage("interrupt", 7)).status == 130
    td(f"{longer} --ckpt_path last").ok()
    assert_same_weights(THIRD, Path("whole/version_1"))
    models = (td_core.load(run / "model.safetensors") for run in (THIRD, Path("whole/version_1")))
    assert len({model.calibration for model in models}) == 1


@pytest.mark.full
def test_two_ranks_refit_and_score_totals_as_one_does():
    line = f"{REFIT} --test_after_fit true --model.totals [[store]] --model.features.block_cells 2"
    td(f"{line} --trainer.default_root_dir one").ok()
    td_process(f"{line} --data.batch_size 2 --trainer.devices 2 --trainer.strategy ddp").ok()
    assert scores(SECOND) == pytest.approx(scores(Path("one/version_1")), rel=1e-3)
    assert_same_weights(SECOND, Path("one/version_1"), tolerance=1e-4)


def test_a_backtest_writes_its_table_scores_and_picture():
    flags = "--origins 2 --spacing 5 --horizon 3 --refit_each_origin true --output out.parquet"
    printed = td(f"backtest --config sales.yaml {flags}").ok().out
    assert printed.count("Training the Forecaster") == 2 and "backtest/mase" in printed
    rows = pd.read_parquet("out.parquet")
    assert rows["origin"].unique().strftime("%d").tolist() == ["10", "15"]
    assert rows["date"].max() == pd.Timestamp("2024-02-17") and len(rows) == 2 * 4 * 3
    error = (rows["units"] - rows["units_actual"]).abs().mean()
    assert scores(FIRST, "backtest")["backtest/mae"] == pytest.approx(error, rel=1e-5)
    assert len(pd.read_csv(FIRST / "backtest_by_lead.csv")) == 3
    assert (FIRST / "worst.png").exists() and not SECOND.exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("backtest --config samples.yaml", "needs a Forecaster"),
        ("fit --config samples.yaml --refit true", "refit is for a Forecaster"),
        ("backtest --config sales.yaml --origins 12", "Before 2024-01-25: The series is too short"),
        ("backtest --config sales.yaml --ckpt_path best", "no effect"),
        ("compare .", "has no scores"),
    ],
)
def test_a_mistake_leaves_no_folder(line, message):
    write_samples()
    refused = td(line)
    assert refused.status == 2 and message in refused.err and not FIRST.exists()


def test_compare_shows_scores_and_settings_and_warns_of_other_data(trained):
    for name in "abc":
        shutil.copytree(trained[0], name)
    config = Path("b/config.yaml")
    config.write_text(config.read_text().replace("lr: 0.003", "lr: 0.5"))
    Path("b/test_metrics.json").write_text(json.dumps(scores("a") | {"test/mase": 0.125}))
    same = td("compare a b").ok()
    rows = {line.split()[0]: line.split()[1:] for line in same.out.splitlines() if line}
    assert rows["mase"][:2] == [f"{scores('a')['test/mase']:.4f}", "0.1250"]
    assert rows["model.lr"] == ["0.003", "0.5"] and "patience" not in rows and not same.err

    sales = Path("sales.csv")
    sales.write_text(sales.read_text().rstrip() + "1\n")
    td(
        "test --config c/config.yaml --data.source.path sales.csv --trainer.default_root_dir runs"
    ).ok()
    assert "checksum of the targets" in td(f"compare a {FIRST}").ok().err
    Path("c/test_data.json").unlink()  # as in a run of the first release
    assert not td("compare a c").ok().err
    Path("c/test_metrics.json").write_text(json.dumps(scores("a") | {"test/windows": 9}))
    assert "scored on different data" in td("compare a c").ok().err
