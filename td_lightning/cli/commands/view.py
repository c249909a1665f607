"""`td view`: the viewer's page for a config, a model file or a run."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from td_core import viz
from td_core.checkpoint import BUILTIN
from td_core.config import read_yaml
from td_core.locations import MODEL
from td_lightning.cli import configs
from td_lightning.cli.imports import import_modules
from td_lightning.outputs import folder
from td_lightning.outputs.console import log

_MODEL_FILES = (".safetensors", ".pt", ".pth")


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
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
        help="a config file, a name from `td configs`, a model file, a run folder or `builtin`",
    )
    parser.add_argument(
        "-c", "--config", action="append", default=[], metavar="TARGET", help="the same as TARGET"
    )
    parser.add_argument("--output", metavar="PAGE.html", help="by default a temporary file")
    parser.add_argument("--no-open", action="store_true", help="only write the page")
    parser.add_argument(
        "--shape",
        type=int,
        nargs="+",
        metavar="N",
        help="the sizes to draw, for a model with dim or for `builtin`",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="the time steps to draw")
    options = parser.parse_args(arguments)
    names = [name for name in (options.target, *options.config) if name is not None]
    if len(names) != 1:
        raise ValueError("Give one config, model file or run folder, as in: td view quickstart")
    target = _resolve(names[0])
    page = viz.show(
        target, options.output, open=not options.no_open, shape=options.shape, n_steps=options.steps
    )
    log.info(f"Wrote {page}")
    return 0


def _resolve(name: str) -> str | Path | Mapping[str, Any] | nn.Module:
    """What ``viz.show`` needs for ``name``: weights, a core config or a built model."""
    if name in BUILTIN:
        return name
    path = Path(name).expanduser()
    if path.suffix == ".ckpt":
        raise ValueError(f"{path} is a checkpoint. Give its run's folder instead.")
    if path.suffix in _MODEL_FILES:
        return path
    config, exported = path / "config.yaml", path / MODEL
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

    if exported.is_file():
        import_modules(configs.imports_of(configs.read(config)))
        return exported
    return _untrained_model(config)


def _untrained_model(config: Path) -> nn.Module:
    """The model that `td fit` would start from. Its lattice comes from reading the data."""
    from td_lightning.cli.parser import Parsed  # Lightning takes seconds to import.

    parsed = Parsed("inspect", ["--config", str(config)], [])
    for key in ("model", "data"):
        if parsed.config.get(key) is None:
            raise ValueError(
                f"The config has no `{key}`, so there is no model to view. "
                "`td configs quickstart` prints a complete one."
            )
    built = parsed.build("model", "data")
    built.data.prepare_data()
    # A table that is too short to train on can still be forecast.
    built.data.setup("predict" if built.model.needs_no_fit else "fit")
    built.model.build(built.data)
    return built.model.model


def _is_core(config: Mapping[str, Any]) -> bool:
    """Whether ``config`` is for ``td_core.build``: its ``model`` is no task, and it has no data."""
    model = config.get("model")
    is_task = isinstance(model, dict) and not model.keys().isdisjoint({"class_path", "init_args"})
    return model is not None and not is_task and "data" not in config
