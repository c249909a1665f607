"""`td fit`, `validate`, `test`, `predict` and `inspect`, on Lightning's command-line interface."""

import json
import os
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.io import CheckpointIO

from data_modules import LatticeDataModule
from td_lightning.callbacks.checkpoints import AtomicCheckpointIO, Checkpoints
from td_lightning.callbacks.continuity import Patience, StepSeeds
from td_lightning.callbacks.progress import EpochLines, Throughput
from td_lightning.callbacks.watchdog import Watchdog
from td_lightning.run import folder, options, ranks, snapshot
from td_lightning.run.console import Stopped, complain, quiet, say
from td_lightning.run.messages import explain
from td_lightning.run.request import Request, prepare
from td_lightning.run.session import Session
from td_lightning.spreadsheet import check_table_path
from td_lightning.tasks.base import Task


def run(command: str, summary: str, arguments: Sequence[str], imports: Sequence[str]) -> None:
    """Carry out ``td COMMAND ARGUMENTS``. A mistake is a ``ValueError`` or an ``OSError``."""
    options.refuse_idle_flags(command, arguments)
    ranks.tie_to_first_rank()
    with quiet():
        try:
            cli = Command(command, summary, prepare(command, arguments, imports))
            if command == "inspect":
                cli.inspect()
            else:
                cli.execute()
        except MisconfigurationException as error:
            raise ValueError(str(error)) from error


class Command(LightningCLI):
    """One subcommand, parsed and built; ``execute`` or ``inspect`` then runs it.

    Lightning's own subcommands are not used, as they let a checkpoint's hyperparameters override
    the command line, and write config.yaml wherever the first logger points.
    """

    def __init__(self, command: str, summary: str, request: Request) -> None:
        self.command = command
        self.request = request
        self.watchdog: Watchdog | None = None
        super().__init__(
            Task,
            LatticeDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            trainer_defaults=options.TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": f"td {command}", "description": summary},
            args=request.arguments,
            run=False,
            load_from_checkpoint_support=False,
        )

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

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, ValueError) as error:
            flags = [action.dest for action in self.parser._actions]
            raise ValueError(explain(str(error), flags, self.request.classes)) from error

    def before_instantiate_classes(self) -> None:
        config, command, checkpoint = self.config, self.command, self.request.checkpoint
        for key in ("data",) if command == "inspect" else ("model", "data"):
            if config.get(key) is None:
                raise ValueError(
                    f"The config has no `{key}`. Give one with --config; `td configs quickstart` "
                    "prints an example. Overlays such as ddp go after a complete config."
                )
        if checkpoint is None and command not in ("fit", "inspect"):
            raise ValueError(
                f"`td {command}` needs trained weights. Give --ckpt_path "
                "RUN/checkpoints/best.ckpt, or --ckpt_path best for the latest run's."
            )
        self.root = Path(config.trainer.default_root_dir or ".").expanduser()
        config.trainer.default_root_dir = str(self.root)
        self.output = Path(config.output).expanduser() if config.output else None
        if command == "fit" and (self.output or config.horizon):
            config.predict_after_fit = True
        if command in ("fit", "predict"):
            self._check_prediction()

        plain = json.loads(self.parser.dump(config, skip_unset=False, format="json"))
        plain = {key: value for key, value in plain.items() if key not in options.PASSING}
        plain |= options.lasting(config)
        if command != "fit" and checkpoint is not None:
            plain["ckpt_path"] = os.path.abspath(checkpoint)
        first = {key: plain.get(key) for key in ("format_version", "model", "data")}
        self.stored = snapshot.portable(first | plain, self.request.imports)
        if command in ("fit", "predict") and config.horizon is not None:
            # Set only now, so that the run's config does not pass it on to later commands.
            config.model.init_args.predict_horizon = int(config.horizon)
        if self.output and snapshot.reads(self.stored["data"], self.output):
            raise ValueError(
                f"--output {self.output} is the data itself, or would be read as part of it next "
                "time. Choose another name or folder."
            )

    def _check_prediction(self) -> None:
        if self.config.horizon is not None:
            model = self.config.model
            if "predict_horizon" not in model.get("init_args", {}):
                raise ValueError(
                    f"--horizon is for a Forecaster, and the task is {model.class_path}."
                )
        if self.output is not None:
            check_table_path(self.output)
            if self.output.exists() and folder.belongs_to_a_run(self.output):
                raise ValueError(
                    f"--output {self.output} is a file of an earlier run. Choose another name."
                )

    def instantiate_classes(self) -> None:
        if self.command == "inspect":
            self.config.model = None
        with self._plain_errors():
            self.config_init = self.parser.instantiate(self.config)
        self.datamodule: Any = self.config_init.data
        if self.command == "inspect":
            return
        self.model: Any = self.config_init.model
        if self.config.get("optimizer"):
            self.model.configure_optimizers = self._chosen_optimizer
        elif self.config.get("lr_scheduler"):
            raise ValueError("--lr_scheduler needs --optimizer too; the task's own has a schedule.")
        self.trainer = self.instantiate_trainer()

    def _chosen_optimizer(self) -> Any:
        # Lightning builds --optimizer at once, when a task has no parameters yet.
        self._add_configure_optimizers_method_to_model(None)
        return self.model.configure_optimizers()

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        own = _listed(config["callbacks"])
        self.checkpoints = None
        if self.command == "fit" and config["enable_checkpointing"] is not False:
            self.checkpoints = Checkpoints()
        self.session = Session(self.command, self.stored, self.root, self.checkpoints)
        callbacks = [self.session, *own, *self._defaults(own, config["enable_progress_bar"])]
        plugins = _listed(config["plugins"])
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        config.update(
            ranks.layout(config["devices"], config["num_nodes"]),
            callbacks=callbacks,
            plugins=plugins,
            enable_checkpointing=self.checkpoints is not None or config["enable_checkpointing"],
            # The session adds the run's own loggers, once there is a folder for them.
            logger=False if config["logger"] in (None, True) else config["logger"],
        )
        if config["max_epochs"] is None and config["max_steps"] == -1:
            config["max_epochs"] = options.MAX_EPOCHS
        return ranks.make_trainer(config)

    def _defaults(self, own: list[Callback], progress: bool | None) -> list[Callback]:
        """Our callbacks, less those that one of the user's ``own`` replaces."""
        config, chosen = self.config, list[Callback]()
        if self.command == "fit":
            self.watchdog = Watchdog(
                self.checkpoints, config.save_every_seconds, config.save_every_steps
            )
            chosen += [StepSeeds(), Throughput(), self.watchdog]
            if config.patience and not any(isinstance(c, EarlyStopping) for c in own):
                chosen.append(Patience(int(config.patience)))
        if progress is not False and not any(isinstance(c, ProgressBar) for c in own):
            chosen.append(EpochLines())
        return chosen + _listed(self.checkpoints)

    def inspect(self) -> None:
        """Describe the data, in a run folder of its own."""
        from td_lightning.inspection import inspect

        self.datamodule.prepare_data()
        self.datamodule.lattice  # noqa: B018 - data that cannot be read must leave no folder.
        run = folder.new_run(self.root)
        snapshot.store(self.stored, run)
        inspect(self.datamodule, run)

    def execute(self) -> None:
        """Run the command's stages, and end all ranks together."""
        try:
            self._stages()
        except Stopped as stop:
            if self.trainer.is_global_zero:
                complain(str(stop))
            self.session.close(stop.status)
            ranks.leave_together(self.trainer)
            raise
        except BaseException:
            ranks.abandon(self.trainer)
            self.session.close(1)
            raise
        else:
            self.session.close(0)
            ranks.leave_together(self.trainer)
        finally:
            if self.watchdog is not None:
                self.watchdog.release()

    def _stages(self) -> None:
        trainer, session, config = self.trainer, self.session, self.config
        fit = self.command == "fit"
        given = {"model": self.model, "datamodule": self.datamodule, "weights_only": True}
        checkpoint = self.request.checkpoint
        if fit:
            if config.ckpt_path == "last" and checkpoint is None and trainer.is_global_zero:
                say(f"No run under {self.root} has a last.ckpt, so training starts afresh.")
            trainer.fit(ckpt_path=checkpoint, **given)
            session.export(trainer)
            checkpoint = self.checkpoints.best if self.checkpoints else None
            trainer.strategy.barrier()
        if self.command == "validate":
            scores = trainer.validate(ckpt_path=checkpoint, verbose=False, **given)
            session.report(trainer, "val", scores)
        if self.command == "test" or (fit and config.test_after_fit):
            scores = trainer.test(ckpt_path=checkpoint, verbose=False, **given)
            session.report(trainer, "test", scores)
        if self.command == "predict" or (fit and config.predict_after_fit):
            batches = trainer.predict(ckpt_path=checkpoint, return_predictions=True, **given)
            session.write_predictions(trainer, batches, self.output)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
