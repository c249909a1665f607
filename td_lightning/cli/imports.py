"""The user's own modules, which register what a config names."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path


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


def loose_file(module: str) -> str | None:
    """The file of ``module``, if only the current folder makes it importable."""
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or top in ("td_core", "data_modules", "td_lightning"):
        return None
    path = Path(file).resolve()
    here = Path.cwd() / top
    return str(path) if path == here.with_suffix(".py") or here in path.parents else None
