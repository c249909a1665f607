"""The callbacks' earlier import paths, which a stored config may name. They are in ``training``."""

from td_core.moved import redirect

__path__: list[str] = []  # This lets it stand for a package.

_MODULES = ("checkpoints", "continuity", "progress", "watchdog")
redirect("td_lightning", {f"callbacks.{name}": f"training.{name}" for name in _MODULES})
