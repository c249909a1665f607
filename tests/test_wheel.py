"""The package as users install it, away from the checkout and with no network."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("This run has no network.")

sys.addaudithook(refuse)
"""
CONFIG = """
model: {class_path: td_lightning.Forecaster, init_args: {weights: builtin}}
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source: {class_path: data_modules.TableSource, init_args: {path: sales.csv, time: date}}
    horizon: 7
"""

pytestmark = pytest.mark.full


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def wheel(folder):
    pip("wheel", ROOT, "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_package_holds_all_that_the_command_needs(package, tmp_path):
    site = tmp_path / "site"
    pip("install", package(tmp_path), "--target", site)
    (site / "sitecustomize.py").write_text(OFFLINE)
    env = os.environ | {"PYTHONPATH": str(site), "BROWSER": "true"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert str(site) in python("-c", "import td_core; print(td_core.__file__)").stdout
    assert "no network" in python("-c", "import sys; sys.audit('socket.connect', 0, 0)").stderr

    sales = pd.DataFrame({"date": pd.date_range("2025-01-06", periods=56)})
    sales["units"] = 20 + 10 * (sales["date"].dt.day_of_week == 5) + sales.index % 3
    sales.to_csv(tmp_path / "sales.csv", index=False)
    (tmp_path / "sales.yaml").write_text(CONFIG)
    for arguments in (
        "fit --config quickstart --trainer.max_steps 2",
        "view runs/version_0",
        "predict --config sales.yaml --output next.csv",
    ):
        done = python(site / "bin/td", *arguments.split())
        assert done.returncode == 0, done.stderr
    written = {path.name for path in (tmp_path / "runs/version_0").iterdir()}
    assert {"model.safetensors", "forecast.csv", "forecast.png"} <= written
    forecast = pd.read_csv(tmp_path / "next.csv")["units"].tolist()
    assert forecast == pytest.approx([21, 21, 21, 21, 21, 31, 21], abs=2)
