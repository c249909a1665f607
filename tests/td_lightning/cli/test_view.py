import webbrowser
from pathlib import Path

import pytest
import yaml

import td_core
from tests.td_core.viz.support import scene_in
from tests.td_lightning.cli.support import BRIEF, td, write_project, write_sales

OWN_PART = """
import td_core

@td_core.register("model", "viewed_gru")
class ViewedGRU(td_core.GRU):
    pass
"""


@pytest.fixture(autouse=True)
def opened(monkeypatch, tmp_path):
    urls = []
    monkeypatch.setattr(webbrowser, "open", urls.append)
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    return urls


def viewed(arguments):
    outcome = td(f"view {arguments} --output page.html").ok()
    said = outcome.out.removeprefix("Starting from builtin-2, the built-in forecaster.\n")
    assert said == f"Wrote {Path('page.html').absolute()}\n"
    return scene_in(Path("page.html"))


def edit_config(**changes):
    config = yaml.safe_load(Path("sales.yaml").read_text())
    Path("sales.yaml").write_text(yaml.safe_dump(config | changes))


def test_a_core_config_and_a_model_file(opened):
    Path("core.yaml").write_text("model: {kind: lstm, d_model: 4, n_layers: 6, dim: 2, time: true}")
    scene = viewed("core.yaml --shape 3 5 --steps 7 --no-open")
    assert ([axis["size"] for axis in scene["axes"]], scene["steps"]) == ([3, 5], 7)
    assert not opened
    td_core.save(td_core.build_from_yaml("core.yaml"), "model.safetensors")
    assert viewed("model.safetensors --shape 3 5 --steps 7") == scene
    assert opened == [Path("page.html").absolute().as_uri()]


def test_a_run_shows_the_model_that_its_config_promised():
    planned = viewed("--config sales.yaml")
    assert planned["axes"][0]["labels"] == ["north", "south", "west"]
    assert not Path("runs").exists()
    td("fit --config sales.yaml --trainer.max_steps 1").ok()

    Path("sales.csv").rename("away.csv")
    assert viewed("runs/version_0") == planned
    assert "such as runs/version_0" in td("view runs").err
    Path("away.csv").rename("sales.csv")
    Path("runs/version_0/model.safetensors").unlink()
    assert viewed("runs/version_0") == planned


@pytest.mark.full
def test_the_builtin_forecaster_with_no_fit_and_after_one():
    data = yaml.safe_load(Path("sales.yaml").read_text())["data"]
    model = {"class_path": "td_lightning.Forecaster", "init_args": {"weights": "builtin"}}
    edit_config(model=model)
    planned = viewed("sales.yaml")
    assert [axis["labels"] for axis in planned["axes"]] == [
        ["north", "south", "west"],
        ["rye", "tea"],
        ["units"],
    ]
    assert (planned["inner"]["size"], planned["warnings"]) == (7, [])
    td("predict --config sales.yaml").ok()
    td(f"fit --config sales.yaml {BRIEF}").ok()
    assert viewed("runs/version_0") == planned
    fitted = viewed("runs/version_1")
    for key in ("axes", "coords", "steps", "inner", "layers", "notes"):
        assert fitted[key] == planned[key]

    write_sales("sales.csv", days=2)  # It can be forecast, though not trained on.
    del data["init_args"]["split"], data["init_args"]["input_len"]
    edit_config(data=data)
    assert viewed("sales.yaml")["axes"] == planned["axes"]


def test_the_bare_builtin_weights():
    assert viewed("builtin")["title"] == "Folded"
    assert [axis["size"] for axis in viewed("builtin-2 --shape 3 4")["axes"]] == [3, 4, 1]


def test_a_shipped_name():
    Path("quickstart").mkdir()
    assert [axis["name"] for axis in viewed("quickstart")["axes"]] == ["origin", "carrier", "dest"]


def test_a_config_for_other_hardware_with_a_part_of_its_own():
    Path("viewed_parts.py").write_text(OWN_PART)
    backbone = {"kind": "viewed_gru", "d_model": 4, "n_layers": 6}
    edit_config(
        imports=["viewed_parts.py"],
        model={"class_path": "td_lightning.Forecaster", "init_args": {"backbone": backbone}},
        trainer={"accelerator": "gpu", "devices": 8},
    )
    assert viewed("sales.yaml")["title"] == "ViewedGRU"


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        ("", {}, "Give one config"),
        ("sales.yaml --config ddp", {}, "Give one config"),
        ("quickstar", {}, "Did you mean 'quickstart'"),
        ("ddp", {}, "has no `model`"),
        ("best.ckpt", {}, "its run's folder"),
        ("none.safetensors", {}, "no config or model file"),
        (".", {}, "holds no model.safetensors"),
        ("sales.yaml", {"modle": 1}, "modle"),
        ("sales.yaml --output sales.yaml", {}, "must end in .html"),
    ],
)
def test_a_mistake_is_one_message(arguments, changes, message, opened):
    edit_config(**changes)
    outcome = td(f"view {arguments}")
    assert outcome.status == 2
    assert message in outcome.err
    assert outcome.err.count("\n") == 1
    assert not opened
