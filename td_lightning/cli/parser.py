"""From configs and flags to a task and a data module, on Lightning's command-line interface."""

import json
import os
import pkgutil
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class

from data_modules import LatticeDataModule, SampleDataModule
from td_lightning import internals
from td_lightning.cli import options, portable
from td_lightning.cli.messages import explain
from td_lightning.cli.request import prepare
from td_lightning.cli.summaries import COMMANDS
from td_lightning.tasks.base import Task
from td_lightning.training.trainer import TRAINER_DEFAULTS


class Parsed(LightningCLI):
    """One command line, parsed. ``build`` then makes the objects that it describes.

    Lightning's own subcommands are not used, as they let a checkpoint's hyperparameters override
    the command line, and write config.yaml wherever the first logger points.

    Attributes:
        config: The settings.
        request: The checkpoint and the imports that they imply.
    """

    def __init__(self, command: str, arguments: Sequence[str], imports: Sequence[str]) -> None:
        arguments = options.prompts_as_typed(arguments)
        options.refuse_idle_flags(command, arguments)
        arguments = list(map(options.none_as_null, arguments))
        self.command, self.request = command, prepare(command, arguments, imports)
        super().__init__(
            Task,
            LatticeDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": f"td {command}", "description": COMMANDS[command]},
            args=self.request.arguments,
            run=False,
            load_from_checkpoint_support=False,
        )
        self.root = Path(self.config.trainer.default_root_dir or ".").expanduser()
        self.config.trainer.default_root_dir = str(self.root)

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = LightningArgumentParser(
            usage="%(prog)s --config CONFIG [--config OVERLAY ...] [--KEY VALUE ...]",
            epilog="Also: --import MODULE imports your own code first, and --traceback shows "
            "where an error was raised.",
            allow_abbrev=False,
            exit_on_error=False,
            **kwargs,
        )
        parser.add_argument(
            "-c",
            "--config",
            action=options.NamedConfig,
            help="A YAML file, or a name from `td configs`. Later configs and flags win.",
        )
        options.add_options(parser, self.command)
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, base in (("model", Task), ("data", LatticeDataModule)):
            parser.add_lightning_class_args(base, key, subclass_mode=True, required=False)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{k}": v for k, v in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        with self._plain_errors():
            self.config = parser.parse_args(options.fold_deep_flags(parser, args))

    def instantiate_classes(self) -> None:
        """Nothing is built while parsing: each command asks ``build`` for what it needs."""

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, ValueError) as error:
            flags = internals.flag_names(self.parser)
            raise ValueError(explain(str(error), flags, self.request.classes)) from error

    def require(self, *keys: str) -> None:
        """Refuse a config that lacks one of ``keys``."""
        for key in keys:
            if self.config.get(key) is None:
                raise ValueError(
                    f"The config has no `{key}`. Give one with --config; `td configs quickstart` "
                    "prints an example. Overlays such as ddp go after a complete config."
                )

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The config as the run stores it, taken at first use."""
        plain = json.loads(self.parser.dump(self.config, skip_unset=False, format="json"))
        plain = {key: value for key, value in plain.items() if key not in options.NOT_STORED}
        plain |= options.stored_options(self.config)
        if self.command != "fit" and self.request.checkpoint is not None:
            plain["ckpt_path"] = os.path.abspath(self.request.checkpoint)
        first = {key: plain.get(key) for key in ("format_version", "model", "data")}
        return portable.portable(first | plain, self.request.imports)

    def build(self, *keys: str) -> Any:
        """The objects under ``keys``, of ``model``, ``data`` and ``trainer``, as a namespace."""
        config = self.config.clone()
        for key in {"model", "data", "trainer"} - set(keys):
            config.pop(key, None)
        with self._plain_errors():
            built = self.parser.instantiate(config)
        if "model" in keys and built.get("optimizer"):
            own = built.model.optimisation
            if own.optimizer != "adamw" or own.layer_decay < 1:
                raise ValueError("--optimizer replaces model.optimizer and model.layer_decay.")
            chosen = built.optimizer, built.get("lr_scheduler")
            built.model.configure_optimizers = partial(_chosen_optimizer, built.model, *chosen)
        elif "model" in keys and built.get("lr_scheduler"):
            raise ValueError("--lr_scheduler needs --optimizer too; the task's own has a schedule.")
        if isinstance(built.get("data"), SampleDataModule) and self.config.get("model"):
            # `td inspect` and `td view` have no trainer to join the task to its data.
            task = pkgutil.resolve_name(self.config.model.class_path)
            if kind := getattr(task, "targets_are", None):
                built.data.read_targets_as(kind)
        return built


def _chosen_optimizer(task: LightningModule, optimizer: Any, scheduler: Any) -> Any:
    """``--optimizer``, built late: when Lightning would build it, a task has no parameters yet."""
    built = instantiate_class(task.parameters(), optimizer)
    schedule = instantiate_class(built, scheduler) if scheduler else None
    return LightningCLI.configure_optimizers(task, built, schedule)
