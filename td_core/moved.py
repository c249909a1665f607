"""Keeps a module's earlier import path working, for programs, configs and pickles that name it."""

import importlib
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Redirect(MetaPathFinder, Loader):
    def __init__(self, moves: Mapping[str, str]) -> None:
        self.moves = moves

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.moves else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in sys.modules afterwards, so both paths give one module.
        sys.modules[module.__name__] = importlib.import_module(self.moves[module.__name__])


def redirect(package: str, moves: Mapping[str, str]) -> None:
    """Within ``package``, make importing each key of ``moves`` give the module in its value."""
    full = {f"{package}.{old}": f"{package}.{new}" for old, new in moves.items()}
    sys.meta_path.insert(0, _Redirect(full))
