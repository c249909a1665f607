import os
from contextlib import chdir

import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.td_lightning.cli.support import td, write_project


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder, holding sales.csv and sales.yaml, with no launcher or W&B account."""
    for name in os.environ.copy():
        if name.startswith(
            ("WANDB_", "SLURM_", "TORCHELASTIC_", "MASTER_", "LOCAL_RANK", "NODE_RANK")
        ):
            monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def blank_pictures(monkeypatch):
    """Pictures are built, but saved blank, as rendering one takes longer than these fits."""
    blank = Image.new("RGB", (8, 8))
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: blank.save(path, "png"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of an unbroken, tested run of sales.yaml in one process, and what it printed."""
    folder = tmp_path_factory.mktemp("trained")
    write_project(folder)
    with chdir(folder):
        outcome = td("fit --config sales.yaml --test_after_fit true --predict_after_fit true").ok()
    return folder / "runs" / "version_0", outcome
