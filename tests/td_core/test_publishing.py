"""Models in folders, and in the repositories of a mock hub."""

import json
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import torch

import td_core as td

LATTICE = td.Lattice((2, 2), valid=torch.tensor([[True, False], [True, True]]))


@pytest.fixture
def model():
    spec = {"kind": "gru", "d_model": 4, "lattice": LATTICE}
    return td.build({"model": spec, "encoder": "linear"}).eval()


def test_a_folder_holds_the_model_its_config_and_a_card_that_is_kept(model, tmp_path):
    td.save_pretrained(model, tmp_path)
    x = torch.randn(1, 2, 2, 1)
    torch.testing.assert_close(td.load(tmp_path)(x), model(x), rtol=0, atol=0, equal_nan=True)
    assert td.build(json.loads((tmp_path / "config.json").read_text())).lattice == LATTICE
    assert (
        huggingface_hub.ModelCard.load(tmp_path / "README.md").data.library_name == "td-lightning"
    )
    (tmp_path / "README.md").write_text("Mine")
    td.save_pretrained(model, tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine"


def test_a_folder_with_no_model_says_what_to_give(model, tmp_path):
    with pytest.raises(FileNotFoundError, match="finished fit"):
        td.load(tmp_path)
    td.save_pretrained(model, tmp_path / "version_0")
    with pytest.raises(FileNotFoundError, match=r"such as .*version_0"):
        td.load(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(FileNotFoundError, match="stopped"):
        td.load(tmp_path)


def test_a_model_goes_to_a_repository_and_comes_back(model, tmp_path, monkeypatch):
    def upload(*, repo_id, folder_path, ignore_patterns):
        skipped = shutil.ignore_patterns(*ignore_patterns or ())
        shutil.copytree(folder_path, tmp_path / repo_id, ignore=skipped, dirs_exist_ok=True)
        return SimpleNamespace(oid="abc")

    api = create_autospec(huggingface_hub.HfApi)
    api().create_repo.return_value.repo_id = "me/net"
    api().file_exists.side_effect = lambda name, file: (tmp_path / name / file).exists()
    api().upload_folder.side_effect = upload
    download = create_autospec(huggingface_hub.hf_hub_download)
    download.side_effect = lambda name, file, revision: str(tmp_path / name / file)
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    assert td.push_to_hub(model, "net") == "hf://me/net@abc"
    api().create_repo.assert_called_once_with("net", private=True, exist_ok=True)
    torch.testing.assert_close(td.load("hf://me/net@abc").state_dict(), model.state_dict())
    download.assert_called_once_with("me/net", "model.safetensors", revision="abc")
    (tmp_path / "me/net/README.md").write_text("Mine")
    td.push_to_hub(model, "me/net")
    assert (tmp_path / "me/net/README.md").read_text() == "Mine"


def test_only_a_repository_needs_the_library(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    td.save_pretrained(model, tmp_path)
    assert td.load(tmp_path).lattice == LATTICE
    with pytest.raises(ImportError, match="pip install huggingface_hub"):
        td.load("hf://me/net")
