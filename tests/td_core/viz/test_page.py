import tempfile
import webbrowser
from types import SimpleNamespace

import pytest
import torch
import yaml

import td_core as td
from tests.td_core.viz.support import pretend_notebook, scene_in

CONFIG = {"model": {"kind": "gru", "d_model": 4, "lattice": {"shape": [2, 3]}}}


@pytest.fixture(autouse=True)
def opened(monkeypatch, tmp_path):
    urls = []
    monkeypatch.setattr(webbrowser, "open", urls.append)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return urls


@pytest.mark.parametrize("config", [CONFIG, CONFIG | {"readout": "per_cell"}])
def test_every_kind_of_target_gives_the_same_page(config, tmp_path):
    model = td.build(config)
    td.save(model, "m.safetensors")
    td.save(model, "m.pt")
    (tmp_path / "m.YML").write_text(yaml.safe_dump(config), encoding="utf-8-sig", newline="\r\n")
    before = torch.get_rng_state()
    targets = [model, config, "m.YML", tmp_path / "m.safetensors", "m.pt"]
    assert len({td.viz.show(target).read_bytes() for target in targets}) == 1
    assert torch.equal(torch.get_rng_state(), before)


def test_the_page_is_written_and_opened(opened, tmp_path):
    first, second = td.viz.show(CONFIG), td.viz.show(CONFIG, "a folder/page #1.html")
    assert second == tmp_path / "a folder" / "page #1.html"
    assert scene_in(first)["title"] == "GRU"
    td.viz.show(CONFIG, open=False)
    assert opened == [first.as_uri(), second.as_uri()]


@pytest.mark.parametrize(("shell", "inline"), [({"kernel": 1}, True), ({}, False)])
def test_only_a_notebook_shows_it_inline(monkeypatch, opened, shell, inline):
    shown = pretend_notebook(monkeypatch, SimpleNamespace(**shell))
    td.viz.show(CONFIG)
    td.viz.show(CONFIG, open=False)
    assert (len(shown), len(opened)) == (inline, not inline)


def test_mistakes_are_named(tmp_path):
    (tmp_path / "fit.yaml").write_text("model: {class_path: x}\ndata: {}")
    with pytest.raises(ValueError, match=r"training config.*td view"):
        td.viz.show("fit.yaml")
    with pytest.raises(ValueError, match=r"must end in \.html"):
        td.viz.show(CONFIG, "fit.yaml")
    with pytest.raises(FileNotFoundError, match=r"no config or model file at none\.yaml"):
        td.viz.show("none.yaml")
    with pytest.raises(FileNotFoundError, match=r"its model\.safetensors"):
        td.viz.show(tmp_path)
    with pytest.raises(ValueError, match="not a Linear"):
        td.viz.show(torch.nn.Linear(2, 2))
    assert [path.name for path in tmp_path.iterdir()] == ["fit.yaml"]
