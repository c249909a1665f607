"""A stack that has no kernel runs its own layers, so this only serves checks and derivatives."""

from td_core.ops.add_norm.reference import run

__all__ = ["run"]
