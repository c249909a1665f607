"""Argument checks, so that every refusal reads alike."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


def nearest(word: object, options: Iterable[str]) -> str:
    """The end of a message about an unknown ``word``: the likeliest meaning, then all options."""
    options = list(options)
    if not options:
        return "There are none to choose from."
    close = get_close_matches(str(word), options, n=1, cutoff=0.5)
    listed = ", ".join(options[:30]) + (", ..." if len(options) > 30 else "")
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Choose from: {listed}."


def one_of(name: str, value: object, options: Iterable[str]) -> None:
    """Refuse a ``value`` that is not among ``options``."""
    options = list(options)
    if value not in options:
        raise ValueError(f"Unknown {name} {value!r}. {nearest(value, options)}")


def plain_value(value: Any) -> Any:
    """A NumPy or torch value as Python's own number or list; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def positive(**values: object) -> None:
    """Refuse any value that is not a whole number of at least 1."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def head_count(d_model: int, n_heads: int | None) -> int:
    """``n_heads`` if it divides ``d_model``; by default the most, up to 4, with even widths."""
    positive(d_model=d_model)
    if n_heads is None:
        return next((n for n in (4, 3, 2) if d_model % (2 * n) == 0), 1)
    positive(n_heads=n_heads)
    if d_model % n_heads:
        raise ValueError(f"n_heads={n_heads} must divide d_model={d_model}.")
    return n_heads
