"""What is run: the shipped reproductions, and what each part of a recipe adds."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from td_lightning.cli import configs

# The flag of this script that gives each config's data.
DATA = {name: name for name in ("etth1", "beijing", "ostia", "darcy", "era5")}
DATA |= {name: name for name in ("cifar10", "hippocampus", "vowels", "flow", "austen")}
SCALED = ("scaled_mse", "scaled_mae")


@dataclass(frozen=True)
class Experiment:
    """A shipped config with some flags, and the scores to report for it.

    Args:
        files: For data in a folder: the file to train on, the file to test on, and any others that
            the same model is then tested on.
    """

    name: str
    config: str
    flags: tuple[str, ...] = ()
    metrics: tuple[str, ...] = SCALED
    seeds: tuple[int, ...] = (0, 1, 2)
    files: tuple[str, ...] = ()

    def arguments(self, path: str | None = None) -> list[str]:
        """The arguments of `td`, with ``path`` for the config's own."""
        data = ["--data.source.path", path] if path else []
        if path and self.files:
            train, test = (f"{path}/{name}" for name in self.files[:2])
            data = ["--data.source.path", train, "--data.test_source.path", test]
        return ["fit", "--config", self.config, *data, *self.flags]

    def settings(self) -> dict[str, Any]:
        """All that a run depends on, apart from its seed, its data and the code."""
        return {"config": configs.read(configs.locate(self.config)), "flags": list(self.flags)}


@dataclass(frozen=True)
class Table:
    """Experiments by their label, and the split whose scores are shown.

    Rows that differ in their data each get the ``baselines`` beside them: the usual two, or those
    that are named. A table of test scores shows the ``commands`` that give them.
    """

    heading: str
    split: Literal["val", "test"]
    rows: dict[str, Experiment]
    baselines: bool | tuple[str, ...] = False
    commands: bool = True

    @property
    def experiments(self) -> list[Experiment]:
        """Row by row."""
        return list(self.rows.values())


@dataclass(frozen=True)
class Comparison:
    """Validation scores, with an experiment for each row and column."""

    heading: str
    rows: dict[str, dict[str, Experiment]]

    @property
    def experiments(self) -> list[Experiment]:
        """Row by row."""
        return [each for row in self.rows.values() for each in row.values()]


def as_flags(settings: dict[str, Any]) -> tuple[str, ...]:
    """The flags of `td` that set these keys."""
    return tuple(word for key, x in settings.items() for word in (f"--{key}", json.dumps(x)))


def _untuned(config: str, metrics: tuple[str, ...], name: str = "", *own: str) -> Experiment:
    """One run on a config's data, horizon and split, with all else set back to its default."""
    unset = ("backbone", "encoder", "readout", "features", "loss")
    model = {**dict.fromkeys(unset), "lr": 0.003}
    flags: tuple[str, ...] = ("--model.init_args", json.dumps(model))
    for key in ("input_len", "batch_size", "cap_epochs", "scaling"):
        flags += (f"--data.{key}", "null")
    flags += ("--trainer.max_epochs", "null")
    return Experiment(f"untuned_{config}{name}", config, flags + own, metrics, (0,))


def _for_epochs(epochs: int) -> tuple[str, ...]:
    return as_flags({"trainer.check_val_every_n_epoch": epochs, "trainer.max_epochs": epochs})


def _short(name: str, config: str, metric: str, epochs: int, *flags: str) -> Experiment:
    """One short run of a config, which never sees the test split."""
    flags += (*_for_epochs(epochs), "--test_after_fit", "false")
    return Experiment(name, config, flags, (metric,), (0,))


def _timed(config: str, metric: str, epochs: int) -> Experiment:
    """A config in about a peer's time. The peers look at a test sample once, and so does this."""
    return Experiment(f"{config}_short", config, _for_epochs(epochs) + NO_MIRROR, (metric,), (0,))


def _recipe(name: str, *flags: str, **parts: Any) -> Experiment:
    """A smaller `cifar10` on a ninth of its images, with other flags or parts of the model."""
    small = {
        "backbone": {"kind": "s4_nd", "d_model": 128, "n_layers": 2, "d_state": 8, "local_conv": 3},
        "encoder": {"kind": "conv", "size": _TOKEN, "channels": [32, 64]},
    }
    own = ["--data.split", "[5000, 5000]", "--data.batch_size", "128"]
    for part, spec in (small | parts).items():
        own += [f"--model.{part}", json.dumps(spec)]
    return _short(f"recipe_{name}", "cifar10", "accuracy", 12, *own, *flags)


NO_MIRROR = ("--model.features.mirror", "[]")
_TOKEN = {"height": 8, "width": 8}
_ACCURACY, _IN_UNITS = ("accuracy",), ("mse", "mae")

TABLES = {
    "reproductions": Table(
        "Config",
        "test",
        {
            "`quickstart`": Experiment("quickstart", "quickstart", metrics=_IN_UNITS),
            "`etth1`": Experiment("etth1", "etth1"),
            "`beijing`": Experiment("beijing", "beijing"),
            "`ostia`": Experiment("ostia", "ostia", metrics=_IN_UNITS),
        },
        baselines=True,
    ),
    "images": Table(
        "Config",
        "test",
        {
            "`cifar10`": Experiment("cifar10", "cifar10", metrics=_ACCURACY, seeds=(0,)),
            "`cifar10`, 4 epochs, no `mirror`": _timed("cifar10", "accuracy", 4),
        },
        commands=False,
    ),
    "recipe": Table(
        "Recipe",
        "val",
        {
            "All of it": _recipe("all"),
            "Patches, with no stem": _recipe("patches", encoder={"kind": "patch", "size": _TOKEN}),
            "AdamW, not Muon": _recipe(
                "adamw", "--model.optimizer", "adamw", "--model.lr", "0.005"
            ),
            "No augmentation or `mirror`": _recipe("plain", "--data.augment", "[]", *NO_MIRROR),
            "No label smoothing": _recipe("hard", "--model.label_smoothing", "0"),
            "One direction": _recipe("one_way", "--model.backbone.bidirectional", "false"),
            "No backbone": _recipe(
                "stem",
                *("--import", "scripts.reproduce.no_backbone"),
                backbone={"kind": "no_backbone", "d_model": 128},
            ),
            "No `local_conv`": _recipe("global", "--model.backbone.local_conv", "0"),
            "No `mirror`": _recipe("one_view", *NO_MIRROR),
        },
    ),
    "recordings": Table(
        "Config",
        "test",
        {
            "`vowels`": Experiment(
                "vowels",
                "vowels",
                metrics=_ACCURACY,
                files=("JapaneseVowels_TRAIN.ts", "JapaneseVowels_TEST.ts"),
            )
        },
        commands=False,
    ),
    "scans": Table(
        "Config",
        "test",
        {
            "`hippocampus`": Experiment("hippocampus", "hippocampus", (), ("dice",), (0,)),
            "`hippocampus`, 7 epochs, no `mirror`": _timed("hippocampus", "dice", 7),
        },
        commands=False,
    ),
    "stages": Table(
        "Backbone",
        "val",
        {
            "A U of three stages": _short("three_stages", "hippocampus", "dice", 10),
            "One resolution, of four layers": _short(
                "one_stage",
                "hippocampus",
                "dice",
                10,
                *("--model.backbone.stages", "null", "--model.backbone.n_layers", "4"),
            ),
        },
    ),
    "flow": Table(
        "Config",
        "test",
        {"`flow`": Experiment("flow", "flow", metrics=("relative_l2",), seeds=(0,))},
        baselines=("last_value",),
        commands=False,
    ),
    "darcy": Table(
        "Config",
        "test",
        {
            "`darcy`": Experiment(
                "darcy",
                "darcy",
                metrics=("relative_l2", "darcy_test_32/relative_l2"),
                files=("darcy_train_16.nc", "darcy_test_16.nc", "darcy_test_32.nc"),
            )
        },
        commands=False,
    ),
    "era5": Table(
        "Config",
        "test",
        {"`era5`": Experiment("era5", "era5", metrics=("rmse", "acc"), seeds=(0,))},
        baselines=("last_value", "seasonal", "climatology", "ridge"),
        commands=False,
    ),
    "untuned": Table(
        "Data",
        "test",
        {
            "Flights": _untuned("quickstart", _IN_UNITS),
            "ETTh1": _untuned("etth1", SCALED),
            "ETTh1, from 96 hours, with `loss: mse`": _untuned(
                "etth1", SCALED, "_96", "--data.input_len", "96", "--model.loss", "mse"
            ),
            "Beijing": _untuned("beijing", SCALED),
        },
        baselines=True,
        commands=False,
    ),
}
