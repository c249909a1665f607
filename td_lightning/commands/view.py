"""`td view`: the viewer's page for a config, a model file or a run."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from td_core import viz
from td_core.config import read_yaml
from td_lightning.run import configs, folder
from td_lightning.run.console import quiet, say

_MODEL_FILES = (".safetensors", ".pt", ".pth")


def main(argv: Sequence[str]) -> int:
    """``td view TARGET [--output PAGE] [--no-open] [--shape N ...] [--steps N]``."""
    parser = argparse.ArgumentParser(
        prog="td view",
        description="Write a page that shows how a model sweeps its lattice, and open it.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "target",
        nargs="?",
        metavar="TARGET",
        help="a config file, a name from `td configs`, a model file or a run folder",
    )
    parser.add_argument(
        "-c", "--config", action="append", default=[], metavar="TARGET", help="the same as TARGET"
    )
    parser.add_argument("--output", metavar="PAGE.html", help="by default a temporary file")
    parser.add_argument("--no-open", action="store_true", help="only write the page")
    parser.add_argument(
        "--shape", type=int, nargs="+", metavar="N", help="the sizes to draw, for a model with dim"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="the time steps to draw")
    options = parser.parse_args(argv)
    names = [name for name in (options.target, *options.config) if name is not None]
    if len(names) != 1:
        raise ValueError("Give one config, model file or run folder, as in: td view quickstart")
    target = _resolve(names[0])
    with quiet():
        page = viz.show(
            target,
            options.output,
            open=not options.no_open,
            shape=options.shape,
            n_steps=options.steps,
        )
    say(f"Wrote {page}")
    return 0


def _resolve(name: str) -> Path | Mapping[str, Any] | nn.Module:
    """What ``viz.show`` needs for ``name``: a model file, a core config or a built model."""
    path = Path(name).expanduser()
    if path.suffix == ".ckpt":
        raise ValueError(f"{path} is a checkpoint. Give its run's folder instead.")
    if path.suffix in _MODEL_FILES:
        return path
    config, exported = path / "config.yaml", path / "model.safetensors"
    if not config.is_file():
        if exported.is_file():
            return exported
        if path.is_dir() and name not in configs.shipped():
            runs = list(folder.runs(path).values())
            hint = f"one run, such as {runs[-1]}" if runs else "a folder that `td fit` made"
            raise ValueError(f"{path} holds no model.safetensors or config.yaml. Give {hint}.")
        config = configs.locate(name)
    if _is_core(configs.read(config)):
        return read_yaml(config)

    from td_lightning.commands import untrained  # Lightning takes seconds to import.

    if exported.is_file():
        untrained.read_ahead(config)
        return exported
    return untrained.untrained_model(config)


def _is_core(config: Mapping[str, Any]) -> bool:
    """Whether ``config`` is for ``td_core.build``: its ``model`` is no task, and it has no data."""
    model = config.get("model")
    is_task = isinstance(model, dict) and not model.keys().isdisjoint({"class_path", "init_args"})
    return model is not None and not is_task and "data" not in config
