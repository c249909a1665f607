"""Making a config mean the same from any folder, and finding which files it reads."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from td_core.checkpoint import BUILTIN
from td_lightning.cli.imports import loose_file
from td_lightning.outputs.config_file import flatten

_PATH_KEY = re.compile(r"(^|_)(path|paths|dir|file|files|folder|root)$")


def portable(config: Mapping[str, Any], imports: Iterable[str]) -> dict[str, Any]:
    """``config`` as a run stores it, meaning the same from any folder."""
    classes = (value for key, value in flatten(config) if key.endswith("class_path"))
    loose = (loose_file(name.rpartition(".")[0]) for name in classes)
    modules = [
        os.path.abspath(name) if name.endswith(".py") else loose_file(name) or name
        for name in imports
    ]
    trainer, model = config["trainer"], config.get("model") or {}
    weights = model.get("init_args", {}).get("weights") or ""
    if weights not in BUILTIN and os.path.exists(weights):
        arguments = model["init_args"] | {"weights": os.path.abspath(weights)}
        config = {**config, "model": model | {"init_args": arguments}}
    return {
        **config,
        "imports": list(dict.fromkeys([*modules, *filter(None, loose)])),
        "data": _absolute("data", config["data"]),
        "trainer": {
            **trainer,
            "default_root_dir": os.path.abspath(trainer["default_root_dir"]),
            # The launcher decides this, and a stored 2 would make a later `td test` wait for ever.
            "num_nodes": 1,
        },
    }


def _absolute(key: str, value: Any) -> Any:
    """``value`` with the files that it names made absolute.

    A column called `date` must survive a folder called `date`, so a word counts as a path only
    under a key that says so, or when it has a suffix and is a file.
    """
    if isinstance(value, dict):
        inherited = key if _PATH_KEY.search(key) else ""
        return {name: _absolute(inherited or str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [_absolute(key, item) for item in value]
    if not isinstance(value, str) or key == "class_path":
        return value
    if _PATH_KEY.search(key):
        local = os.path.exists(value) or bool(glob.glob(value, recursive=True))
    else:
        local = bool(Path(value).suffix) and os.path.isfile(value)
    return os.path.abspath(value) if local else value


def reads(data: Mapping[str, Any], file: Path) -> bool:
    """Whether a ``portable`` config's ``data`` names ``file``, its folder, or a glob of it."""
    forms = {Path(os.path.abspath(file)), file.resolve()}
    leaves = (leaf if isinstance(leaf, list) else [leaf] for _, leaf in flatten(data))
    named = (Path(os.path.expanduser(str(name))) for names in leaves for name in names)
    return any(
        path.resolve() in (form, form.parent)
        or form.match(str(path))
        or ("**" in path.parts and fnmatch(str(form), str(path).replace(f"**{os.sep}", "*")))
        for path in named
        if path.is_absolute()
        for form in forms
    )
