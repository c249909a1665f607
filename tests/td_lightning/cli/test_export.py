import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch

import td_core
from tests.td_lightning.cli.support import BRIEF, FIRST, THREE_LAYERS, td, write_samples

STORED = Path(__file__).parents[1] / "stored"


def served(path):
    session = onnxruntime.InferenceSession(path)
    entries = session.get_modelmeta().custom_metadata_map
    return session, {key: json.loads(text) for key, text in entries.items()}


def test_the_file_forecasts_from_the_table_as_td_predict_does():
    td(f"fit --config sales.yaml {BRIEF} {THREE_LAYERS} --output forecast.csv").ok()
    outcome = td(f"export {FIRST} --output out/model.onnx --history").ok()
    assert "values: float32 (batch, 14, 3, 2, 1)" in outcome.out and outcome.err == ""
    onnx.checker.check_model("out/model.onnx")
    assert str(Path(td_core.__file__).parent).encode() not in Path("out/model.onnx").read_bytes()

    session, about = served("out/model.onnx")
    assert about["values"] == ["units"] and about["axes"] == {"store": 3, "product": 2}
    assert [x.shape[0] for x in (*session.get_inputs(), *session.get_outputs())] == ["batch"] * 4
    sales = pd.read_csv("sales.csv", parse_dates=["date"])
    cells = pd.MultiIndex.from_product(about["labels"].values())
    wide = sales.pivot(index="date", columns=["store", "product"], values="units")
    wide = wide.asfreq("D").reindex(columns=cells)
    series = wide.to_numpy("float32").reshape(1, -1, 3, 2, 1)
    times = wide.index[-14:].as_unit("s").asi8[None]
    inputs = {"values": series[:, -14:], "history": series[:, :-14], "times": times}
    (forecast,) = session.run(["forecast"], {k: x.repeat(5, 0) for k, x in inputs.items()})
    for (store, product), rows in pd.read_csv("forecast.csv").groupby(["store", "product"]):
        at = about["labels"]["store"].index(store), about["labels"]["product"].index(product)
        np.testing.assert_allclose(forecast[4, :, *at, 0], rows["units"], rtol=1e-4)


@pytest.mark.full
def test_a_classifier_as_a_program():
    write_samples()
    td(f"fit --config samples.yaml {BRIEF}").ok()
    td(f"export {FIRST}/model.safetensors --output model.pt2").ok()
    about = {"outputs": ""}
    program = torch.export.load("model.pt2", extra_files=about)
    assert len(json.loads(about["outputs"])) == 3
    assert not [node for node in program.graph.nodes if str(node.target).startswith("td.")]
    grids = torch.from_numpy(np.load("grids.npy"))
    expected = td_core.load(FIRST / "model.safetensors")(grids)
    torch.testing.assert_close(program.module()(values=grids), expected)


@pytest.mark.full
@pytest.mark.parametrize("task", ["classifier", "forecaster", "imputer"])
def test_stored_runs_of_each_task(task):
    assert "Wrote model.onnx" in td("export", STORED / f"v1/{task}/version_0").ok().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no run folder or model file"),
        ([STORED / "v1/imputer"], "Give one run, such as"),
        ([STORED / "v1/imputer/version_0/checkpoints/best.ckpt"], "Give its run's folder"),
        ([STORED / "v1/imputer/version_0/model.safetensors"], "--steps 28"),
        ([STORED / "v1/classifier/version_0", "--steps", 3], "no time axis"),
        ([STORED / "v1/imputer/version_0", "--output", "sales.csv"], "ends in .onnx or .pt2"),
        (["backbone.safetensors"], "not a task's whole model"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message):
    td_core.save(td_core.GRU(4, 1), "backbone.safetensors")
    outcome = td("export", *arguments)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("td_lightning.exporting.writing.find_spec", lambda name: None)
    assert "td-lightning[export]" in td("export", STORED / "v1/imputer/version_0").err
