"""The flags that `td` adds to Lightning's."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from jsonargparse import ActionConfigFile, Namespace
from jsonargparse.typing import PositiveFloat, PositiveInt
from lightning.pytorch.cli import LightningArgumentParser

from td_lightning.run import configs
from td_lightning.run.tracking import WandbSettings

MAX_EPOCHS = 20

TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "devices": 1,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
    # The data modules shard by themselves, without the padding that would skew scores.
    "use_distributed_sampler": False,
}

# These belong to one command, and would surprise the next that reads its stored config.
PASSING = ("ckpt_path", "output", "horizon")

_LOADING = ("fit", "validate", "test", "predict")
_ALL = (*_LOADING, "inspect")

# name: (the commands that use it, type, default, help)
_OPTIONS: dict[str, tuple[tuple[str, ...], Any, Any, str]] = {
    "ckpt_path": (
        _LOADING,
        str | None,
        None,
        "The checkpoint to resume or evaluate: a path, or `last` or `best` for the latest run's.",
    ),
    "test_after_fit": (("fit",), bool, False, "Then test the best checkpoint."),
    "predict_after_fit": (("fit",), bool, False, "Then write the best checkpoint's predictions."),
    "patience": (
        ("fit",),
        PositiveInt | None,
        5,
        "Stop after this many validations with no better val/loss; null never stops early.",
    ),
    "save_every_seconds": (
        ("fit",),
        PositiveFloat,
        300.0,
        "Within an epoch, also save last.ckpt this often.",
    ),
    "save_every_steps": (
        ("fit",),
        PositiveInt | None,
        None,
        "Within an epoch, also save last.ckpt at multiples of this step.",
    ),
    "output": (
        ("fit", "predict"),
        str | None,
        None,
        "Where to put the predictions besides the run folder: .csv, .tsv, .parquet or .xlsx.",
    ),
    "horizon": (
        ("fit", "predict"),
        PositiveInt | None,
        None,
        "How many steps to forecast. Past the trained horizon, forecasts are fed back as inputs.",
    ),
    "imports": (_ALL, list[str], [], "In a config: modules to import first, as --import does."),
    "format_version": (_ALL, int, configs.FORMAT_VERSION, "In a config: its format's version."),
}


def add_options(parser: LightningArgumentParser, command: str) -> None:
    """Add every command's options, as one config serves them all, and show only ``command``'s."""
    for name, (commands, kind, default, text) in _OPTIONS.items():
        shown = text if command in commands else argparse.SUPPRESS
        parser.add_argument(f"--{name}", type=kind, default=default, help=shown)
    parser.add_class_arguments(WandbSettings, "wandb", instantiate=False)


def lasting(config: Namespace) -> dict[str, Any]:
    """The options that a stored config keeps, as plain values; the parser dumps no hidden one."""
    return json.loads(json.dumps({name: config[name] for name in _OPTIONS if name not in PASSING}))


def refuse_idle_flags(command: str, arguments: Sequence[str]) -> None:
    """Refuse a flag on the command line that ``command`` would ignore."""
    for argument in arguments:
        flag = argument.partition("=")[0]
        commands = _OPTIONS.get(flag[2:], ((),))[0] if flag.startswith("--") else ()
        if commands and command not in commands:
            users = " and ".join(f"`td {name}`" for name in commands)
            raise ValueError(f"{flag} has no effect on `td {command}`. It belongs to {users}.")


class NamedConfig(ActionConfigFile):
    """``--config``, which also takes a shipped config's name."""

    def __call__(self, parser: Any, cfg: Any, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, cfg, str(configs.locate(values)), option_string)
