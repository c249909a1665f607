"""Argument checks, so that every refusal reads alike."""

from collections.abc import Iterable
from difflib import get_close_matches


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


def positive(**values: object) -> None:
    """Refuse any value that is not a whole number of at least 1."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
