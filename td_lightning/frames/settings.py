"""A ``TableForecaster``'s options: who takes each, and how they read as a config of `td`."""

import inspect
import pkgutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer, seed_everything

from data_modules import SeriesDataModule, TableSource
from td_core import schema
from td_core.checks import nearest
from td_core.models.backbone import Backbone
from td_lightning.forecasting.backtest import require_one_device
from td_lightning.outputs.config_file import FORMAT_VERSION, defaults_of
from td_lightning.tasks.forecaster import Forecaster
from td_lightning.training.run import Run
from td_lightning.training.trainer import TRAINER_DEFAULTS

# By the key of each part: its class, and its name in a config.
_PARTS: dict[str, tuple[type, str]] = {
    "source": (TableSource, "data_modules.TableSource"),
    "data": (SeriesDataModule, "data_modules.SeriesDataModule"),
    "model": (Forecaster, "td_lightning.Forecaster"),
}
# A stored run's trainer arguments that describe its machine or its logs, and not its training.
_OF_THE_MACHINE = ("default_root_dir", "devices", "num_nodes", "strategy", "accelerator", "logger")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of the table, the data module, the task and the run."""

    source: dict[str, Any]
    data: dict[str, Any]
    model: dict[str, Any]
    trainer: dict[str, Any]
    refit: bool
    patience: int | None
    seed: int

    @classmethod
    def of(cls, options: Mapping[str, Any], **run: Any) -> "Settings":
        """Hand each of ``options`` to the class that has it, and have them all checked."""
        owners = {
            name: key
            for key, (part, _) in _PARTS.items()
            for name in inspect.signature(part).parameters
            if name not in ("path", "source")
        }
        parts: dict[str, Any] = {key: {} for key in _PARTS}
        of_trainer = inspect.signature(Trainer).parameters
        for name, value in options.items():
            if name in of_trainer and name not in owners:
                raise ValueError(f"{name} is the trainer's. Pass trainer={{{name!r}: {value!r}}}.")
            if name not in owners:
                raise ValueError(f"Unknown option {name!r}. {nearest(name, owners)}")
            parts[owners[name]][name] = value
        for name in run["trainer"]:
            if name not in of_trainer:
                raise ValueError(f"Unknown key trainer.{name}. {nearest(name, of_trainer)}")
        settings = cls(**parts, **run)
        require_one_device(TRAINER_DEFAULTS | settings.trainer)
        settings.new_data("unread.csv"), settings.new_task()
        return settings

    def new_data(self, table: Any) -> SeriesDataModule:
        """The data module of a frame or a path."""
        return SeriesDataModule(TableSource(table, **self.source), **self.data)

    def new_task(self) -> Forecaster:
        """A task with no model yet."""
        return Forecaster(**self.model)

    def new_run(self, data: SeriesDataModule, root: Path | None) -> Run:
        """A seeded run on ``data``, whose folder goes under ``root`` if that is given."""
        seed_everything(self.seed, workers=True, verbose=False)
        trainer = self.trainer | ({"default_root_dir": str(root)} if root else {})
        return Run(self.new_task(), data, trainer=trainer, patience=self.patience)

    def config(self, path: object) -> dict[str, Any]:
        """The config with which `td fit` does the same on the table at ``path``."""

        def block(key: str, **more: object) -> dict[str, Any]:
            return {"class_path": _PARTS[key][1], "init_args": more | _plain(getattr(self, key))}

        return {
            "format_version": FORMAT_VERSION,
            "model": block("model"),
            "data": block("data", source=block("source", path=path)),
            "trainer": _plain(self.trainer),
            "refit": self.refit,
            "patience": self.patience,
            "seed_everything": self.seed,
        }


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in options.items():
        if isinstance(value, Backbone):  # It would be dumped without its kind and its weights.
            raise ValueError(
                "A saved config cannot hold a built backbone. Write it with td_core.save, and give "
                "that file as weights."
            )
        try:
            plain[name] = schema.dump(str(value) if isinstance(value, Path) else value)
        except ValueError:
            raise ValueError(
                f"A config cannot hold the object given as {name}. Give its import path instead, "
                "or a mapping of class_path and init_args."
            ) from None
    return plain


def options_in(config: Mapping[str, Any], where: Path) -> tuple[dict[str, Any], Any]:
    """The arguments of the ``TableForecaster`` that a stored config describes, and its table."""
    data = config.get("data") or {}
    blocks = {"model": config.get("model"), "data": data}
    blocks["source"] = data.get("init_args", {}).get("source")
    options: dict[str, Any] = {}
    for key, block in blocks.items():
        part, name = _PARTS[key]
        found = (block or {}).get("class_path", "none")
        package, _, rest = found.partition(".")
        if (package, rest.rpartition(".")[2]) != (name.partition(".")[0], part.__name__):
            raise ValueError(
                f"A TableForecaster has a {name}, and {where} has {found}. Use `td predict`."
            )
        options |= _changed(part, (block or {}).get("init_args", {}))
    if "." in str(options.get("scaling")):
        options["scaling"] = pkgutil.resolve_name(options["scaling"])
    trainer = _changed(Trainer, config.get("trainer") or {}, TRAINER_DEFAULTS)
    objects = [key for key in ("callbacks", "plugins", "profiler") if trainer.pop(key, None)]
    objects += [key for key in ("optimizer", "lr_scheduler", "ema") if config.get(key)]
    if objects:
        warnings.warn(
            f"A new fit or backtest will go without the run's {', '.join(objects)}.",
            stacklevel=3,
        )
    options.pop("source")
    seed = config.get("seed_everything", 0)
    run = {"refit": config.get("refit", False), "patience": config.get("patience", 5)}
    run["trainer"] = {key: value for key, value in trainer.items() if key not in _OF_THE_MACHINE}
    return options | run | {"seed": int(seed)}, options.get("path")


def _changed(
    part: type, arguments: Mapping[str, Any], defaults: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The ``arguments`` that are not the class's defaults. A stored config spells out all."""
    usual = defaults_of(part) | dict(defaults)
    return {name: value for name, value in arguments.items() if value != usual.get(name)}
