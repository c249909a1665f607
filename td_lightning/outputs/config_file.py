"""A run's config.yaml: writing it, reading an earlier release's, and comparing two."""

import inspect
import pkgutil
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

FORMAT_VERSION = 1
_OUR_PATH = re.compile(r"(data_modules|td_lightning)(\.\w+)+\.(\w+)")
# Besides the two packages, the modules whose classes and functions a config can name.
_NAMED_IN_CONFIGS = (
    "data_modules.reading.scaling",
    *(f"td_lightning.training.callbacks.{name}" for name in ("progress", "resume")),
)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 3e-4, which jsonargparse, unlike PyYAML, would read back as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def as_yaml(config: Mapping[str, Any]) -> str:
    """``config`` as text that `td` reads back unchanged."""
    return yaml.dump(dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def store(config: Mapping[str, Any], run: Path) -> None:
    """Write ``run``'s config.yaml."""
    from td_core.files import replacing  # Listing the configs needs no torch.

    with replacing(run / "config.yaml") as partial:
        partial.write_text(as_yaml(config), encoding="utf-8")


def migrated(value: Any) -> Any:
    """A config of any release, with today's import paths for our classes and functions."""
    if isinstance(value, dict):
        return {key: migrated(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(migrated, value))
    if isinstance(value, str) and (path := _OUR_PATH.fullmatch(value)):
        for module in (value.rpartition(".")[0], path[1], *_NAMED_IN_CONFIGS):
            with suppress(ImportError):
                if hasattr(import_module(module), path[3]):
                    return f"{module}.{path[3]}"
    return value


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a config, each under the dotted name that its flag has."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from flatten(item, key if name == "init_args" else f"{key}.{name}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        yield from flatten(dict(enumerate(value)), key)
    else:
        yield key, value


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings that differ between two configs, each with its old and its new value.

    A key that a later release added to the command or to one of our classes is not a change.
    """
    old, new = dict(flatten(migrated(before))), dict(flatten(after))
    added = {k for k in new.keys() - old.keys() if "." not in k or new[k] == _default(k, new)}
    return {
        key: (old.get(key), new.get(key))
        for key in old | new
        if old.get(key) != new.get(key) and key not in added
    }


def _default(key: str, settings: Mapping[str, Any]) -> Any:
    """The default of the class argument ``key``, or None if it is no such argument."""
    owner, _, name = key.rpartition(".")
    path = settings.get(f"{owner}.class_path")
    return defaults_of(pkgutil.resolve_name(path)).get(name) if path else None


def defaults_of(part: type) -> dict[str, Any]:
    """The defaults of a class's arguments, as a config spells them."""
    usual = {name: p.default for name, p in inspect.signature(part).parameters.items()}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in usual.items()}
