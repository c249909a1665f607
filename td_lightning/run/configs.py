"""Config files: the shipped ones, reading one, and the form in which a run stores its own."""

import argparse
import glob
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

FORMAT_VERSION = 1

_PATH_KEY = re.compile(r"(^|_)(path|paths|dir|file|files|folder|root)$")


def shipped() -> dict[str, Path]:
    """The shipped configs by name: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(name: str) -> Path:
    """The file that ``--config name`` means: a path, or else the name of a shipped config."""
    path, known = Path(name).expanduser(), shipped()
    if path.is_file():
        return path
    if name in known:
        return known[name]
    close = get_close_matches(path.stem, known, n=1)
    raise FileNotFoundError(
        f"The config {name!r} is neither a file nor a shipped config. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + f"Shipped: {', '.join(known)}."
    )


def read(path: Path) -> dict[str, Any]:
    """The mapping in the config file ``path``, if this version of the command can use it."""
    from td_core.config import read_yaml  # Listing the configs needs no torch.

    config = read_yaml(path)
    if not isinstance(config, dict):
        raise ValueError(
            f"{path} must hold keys such as `model` and `data`. "
            "`td configs quickstart` prints an example."
        )
    if "parameters" in config and "method" in config:
        raise ValueError(f"{path} describes a W&B sweep. Start it with: wandb sweep {path}")
    if config.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {config['format_version']!r}, and this td-lightning reads "
            f"version {FORMAT_VERSION}. Upgrade td-lightning."
        )
    return config


def store(config: Mapping[str, Any], run: Path) -> None:
    """Write ``run``'s config.yaml."""
    text = yaml.dump(dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    (run / "config.yaml").write_text(text, encoding="utf-8")


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 3e-4, which jsonargparse, unlike PyYAML, would read back as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def import_modules(names: Iterable[str]) -> None:
    """Import modules, given by name or as .py files. The current folder is searched last."""
    _search(Path.cwd())
    for name in names:
        module = name
        if name.endswith(".py"):
            if not Path(name).is_file():
                raise FileNotFoundError(f"Cannot import {name}: there is no such file.")
            folder = Path(name).resolve().parent
            module = Path(name).stem
            while (folder / "__init__.py").is_file():
                module, folder = f"{folder.name}.{module}".removesuffix(".__init__"), folder.parent
            _search(folder)
        try:
            found = importlib.import_module(module).__file__
        except ModuleNotFoundError as error:
            raise ValueError(
                f"Cannot import {name}: {error}. Give an installed module, one in the current "
                "folder, or the path of a .py file."
            ) from None
        if name.endswith(".py") and not (found and Path(found).samefile(name)):
            raise ValueError(
                f"Cannot import {name}: the module {module!r} exists. Rename the file."
            )


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def portable(config: Mapping[str, Any], imports: Iterable[str]) -> dict[str, Any]:
    """``config`` as a run stores it, meaning the same from any folder."""
    classes = (value for key, value in flatten(config) if key.endswith("class_path"))
    loose = (_loose_file(name.rpartition(".")[0]) for name in classes)
    modules = [
        os.path.abspath(name) if name.endswith(".py") else _loose_file(name) or name
        for name in imports
    ]
    trainer = config["trainer"]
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


def _loose_file(module: str) -> str | None:
    """The file of ``module``, if only the current folder makes it importable."""
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or top in ("td_core", "data_modules", "td_lightning"):
        return None
    path = Path(file).resolve()
    here = Path.cwd() / top
    return str(path) if path == here.with_suffix(".py") or here in path.parents else None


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
    """The settings that differ between two configs, each with its old and its new value."""
    old, new = dict(flatten(before)), dict(flatten(after))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def main(argv: list[str]) -> int:
    """``td configs [NAME]``."""
    parser = argparse.ArgumentParser(
        prog="td configs", description="List the shipped configs, or print one to copy and edit."
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="the config to print")
    name = parser.parse_args(argv).name
    if name is not None:
        print(locate(name).read_text(encoding="utf-8"), end="")
        return 0
    for name, path in shipped().items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        print(f"{name:<12}{summary}")
    return 0
