"""Run folders, stored configs and the score table, without a trainer."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from io import BytesIO, TextIOWrapper
from pathlib import Path
from unittest import mock

import pytest

from td_core.files import replacing
from td_lightning.cli import configs, portable
from td_lightning.cli.imports import import_modules
from td_lightning.cli.main import main
from td_lightning.outputs import folder
from td_lightning.outputs.console import score_table


def test_runs_that_start_together_get_a_folder_each_and_numbers_sort_as_numbers():
    root = Path("runs")
    with ThreadPoolExecutor(6) as pool:
        made = list(pool.map(folder.new_run, [root] * 12))
    assert sorted(made) == sorted(root / f"version_{n}" for n in range(12))
    for number in (9, 10):
        with replacing(folder.checkpoint(root / f"version_{number}", "last")) as partial:
            partial.touch()
    assert folder.latest_checkpoint(root, "last") == root / "version_10/checkpoints/last.ckpt"
    assert folder.latest_checkpoint(root, "best") is None


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other():
    path = Path("kept/file")
    with replacing(path) as partial:
        assert partial.parent == path.parent
        partial.write_text("old")
    with pytest.raises(OSError), replacing(path) as partial:
        partial.write_text("ne")
        raise OSError
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


def test_a_stored_config_makes_paths_absolute_and_leaves_other_words(project):
    for name in ("date", "train", "images"):
        Path(name).mkdir()
    Path("labels.npy").touch()
    words = {"time": "date", "split": "train", "other_path": "example://flights"}
    paths = {"path": "sal*.csv", "targets": "labels.npy", "data_dir": "images"}
    source = {**words, **paths, "data_files": {"train": ["sales.csv"]}}
    stored = portable.portable({"data": source, "trainer": {"default_root_dir": "runs"}}, ["json"])
    assert stored["data"] == {
        **words,
        **{key: str(project / value) for key, value in paths.items()},
        "data_files": {"train": [str(project / "sales.csv")]},
    }
    assert stored["imports"] == ["json"]


def test_a_config_saved_by_notepad_reads_like_any_other():
    Path("marked.yaml").write_bytes("\ufefftrainer:\r\n  max_epochs: 3\r\n".encode())
    assert configs.read(Path("marked.yaml")) == {"trainer": {"max_epochs": 3}}


def test_a_file_to_import_may_lie_in_a_package_and_may_not_shadow_a_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("code/own_kit").mkdir(parents=True)
    for name, text in {"__init__": "", "a": "N = 3", "b": "from .a import N"}.items():
        Path(f"code/own_kit/{name}.py").write_text(text)
    Path("code/json.py").touch()
    with mock.patch.dict(sys.modules):
        import_modules(["code/own_kit/b.py"])
        assert sys.modules["own_kit.b"].N == 3
        with pytest.raises(ValueError, match="Rename the file"):
            import_modules(["code/json.py"])


def test_the_score_table_puts_baselines_in_columns():
    table = score_table({"test/mae": 0.25, "test/forward_fill/mae": 1.5, "test/windows": 1200.0})
    assert table.splitlines() == [
        "                model   forward fill",
        "test/mae       0.2500         1.5000",
        "test/windows    1,200",
    ]


def test_a_name_outside_the_consoles_code_page_is_printed_escaped():
    Path("pl.csv").write_text(Path("sales.csv").read_text().replace("units", "sprzedaż"), "utf-8")
    flags = ["--data.source.path", "pl.csv", "--data.source.targets", "[sprzedaż]"]
    with redirect_stdout(TextIOWrapper(printed := BytesIO(), "cp1252")) as stream:
        assert main(["inspect", "--config", "sales.yaml", *flags]) == 0
        stream.flush()
    assert rb"sprzeda\u017c" in printed.getvalue()
