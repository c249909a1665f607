"""`td compare`: runs' scores side by side, with the settings that differ."""

import argparse
import json
import math
import pkgutil
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from td_lightning.cli import configs
from td_lightning.cli.options import option_defaults
from td_lightning.cli.summaries import COMMANDS
from td_lightning.outputs.config_file import defaults_of, flatten
from td_lightning.outputs.console import aligned, figure, log
from td_lightning.training.trainer import TRAINER_DEFAULTS

_KINDS = ("backtest", "test", "val")
# These say where a run was put or what it wrote, and change no score.
_UNIMPORTANT = (
    "trainer.default_root_dir",
    "format_version",
    "test_after_fit",
    "predict_after_fit",
    "wandb.",
)


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td compare RUN RUN ...``."""
    parser = argparse.ArgumentParser(prog="td compare", description=COMMANDS["compare"])
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a folder such as runs/version_0")
    runs = {name: Path(name).expanduser() for name in parser.parse_args(arguments).runs}
    kinds = _kinds(runs)
    scores = {name: _scores(run, kinds[name]) for name, run in runs.items()}
    prints = {name: _read(run / f"{kinds[name]}_data.json") for name, run in runs.items()}
    differences = _data_differences(kinds, prints, scores)

    columns = {name: _column(found, "") for name, found in scores.items()}
    if not differences:  # The baselines are then the same, but for the window that ridge reads.
        first = next(iter(scores.values()))
        for baseline in dict.fromkeys(key.rpartition("/")[0] for key in first if "/" in key):
            found = [_column(each, baseline) for each in scores.values()]
            if _alike(found):
                columns[baseline.replace("_", " ")] = found[0]
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[n, *(figure(c[n]) if n in c else "" for c in columns.values())] for n in names]
    log.info(aligned([["", *columns], *rows]))

    if differing := _differing(_settings(runs)):
        log.info(f"\n{aligned([['Settings that differ', *runs], *differing])}")
    elif len(runs) > 1:
        log.info("\nNo setting differs.")
    if differences:
        log.error(
            "\nwarning: These runs were scored on different data, so their scores do not compare.\n"
            + aligned([["", *runs], *differences])
        )
    return 0


def _kinds(runs: Mapping[str, Path]) -> dict[str, str]:
    """Which scores to show for each run: of one kind, if all have that."""
    held = {}
    for name, run in runs.items():
        if not run.is_dir():
            raise FileNotFoundError(f"There is no folder {name}. Give runs, as in runs/version_0.")
        held[name] = [kind for kind in _KINDS if (run / f"{kind}_metrics.json").is_file()]
        if not held[name]:
            raise ValueError(
                f"{name} has no scores. Give the folder that `td test` or `td backtest` made, or "
                "fit with --test_after_fit true."
            )
    shared = [kind for kind in _KINDS if all(kind in kinds for kinds in held.values())]
    return {name: (shared or kinds)[0] for name, kinds in held.items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text()) if path.is_file() else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}.") from None


def _scores(run: Path, kind: str) -> dict[str, float]:
    stored = _read(run / f"{kind}_metrics.json").items()
    return {key.partition("/")[2]: math.nan if x is None else x for key, x in stored}


def _column(scores: Mapping[str, float], baseline: str) -> dict[str, float]:
    parts = ((*key.rpartition("/"), x) for key, x in scores.items())
    return {name: x for under, _, name, x in parts if under == baseline}


def _alike(columns: Sequence[Mapping[str, float]]) -> bool:
    shared = [key for key in columns[0] if all(key in column for column in columns)]
    return bool(shared) and all(
        math.isclose(c[key], columns[0][key], rel_tol=1e-4) or math.isnan(c[key])
        for c in columns
        for key in shared
    )


def _data_differences(
    kinds: Mapping[str, str],
    prints: Mapping[str, Mapping[str, str]],
    scores: Mapping[str, Mapping[str, float]],
) -> list[list[str]]:
    """A row for each way in which the runs' data differs."""
    facts = {name: {"scored by": kind} for name, kind in kinds.items()}
    for name, found in scores.items():
        if all(prints.values()):
            facts[name] |= prints[name]
        else:  # An older run has no fingerprint, but its counts and a baseline's error tell.
            signs = ("windows", "samples", "last_value/mae", "forward_fill/mae", "mean/mae")
            facts[name] |= {key: figure(found[key]) for key in signs if key in found}
    return _differing(facts)


def _settings(runs: Mapping[str, Path]) -> dict[str, dict[str, str]]:
    """Each run's settings, as text. A saved forecaster's config leaves out the defaults."""
    paths = {name: run / "config.yaml" for name, run in runs.items()}
    stored = {n: dict(flatten(configs.read(p))) if p.is_file() else {} for n, p in paths.items()}
    keys = dict.fromkeys(k for each in stored.values() for k in each)
    settings: dict[str, dict[str, str]] = {name: {} for name in runs}
    for key, (name, own) in product(keys, stored.items()):
        value = own[key] if key in own else _default(key, own)
        if value is not None and not key.startswith(_UNIMPORTANT):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            settings[name][key] = text
    return settings


def _default(key: str, settings: Mapping[str, Any]) -> Any:
    owner, _, name = key.rpartition(".")
    if not owner:
        return option_defaults().get(key)
    if owner == "trainer":
        return (defaults_of(Trainer) | TRAINER_DEFAULTS).get(name)
    path = settings.get(f"{owner}.class_path", "")
    # Comparing runs imports no code that they name.
    ours = path.startswith(("td_lightning.", "data_modules."))
    default = defaults_of(pkgutil.resolve_name(path)).get(name) if ours else None
    return default if isinstance(default, str | int | float | list) else None


def _differing(facts: Mapping[str, Mapping[str, str]]) -> list[list[str]]:
    keys = dict.fromkeys(key for each in facts.values() for key in each)
    rows = ([key, *(each.get(key, "not set") for each in facts.values())] for key in keys)
    return [row for row in rows if len(set(row[1:])) > 1]
