import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_the_wheel_holds_all_that_the_command_needs(tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*install, Path(__file__).parents[1]], check=True)
    env = os.environ | {"PYTHONPATH": str(site), "BROWSER": "true"}
    for arguments in ("fit --config quickstart --trainer.max_steps 2", "view runs/version_0"):
        command = [sys.executable, site / "bin/td", *arguments.split()]
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
    written = {path.name for path in (tmp_path / "runs/version_0").iterdir()}
    assert {"model.safetensors", "forecast.csv", "forecast.png"} <= written
