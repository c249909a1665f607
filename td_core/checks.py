"""Argument checks, so that every refusal reads alike."""

import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import wraps
from itertools import starmap
from numbers import Integral
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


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
    """``value`` with any NumPy, pandas or torch values in it as Python's own numbers and lists."""
    if type(value) in (list, tuple):
        return type(value)(map(plain_value, value))
    if type(value) is dict:
        return {plain_value(key): plain_value(item) for key, item in value.items()}
    if not hasattr(value, "tolist") or isinstance(value, type):
        return value
    # A date would become a count of nanoseconds, and a float32's 0.1 would be 0.10000000149.
    kind = getattr(getattr(value, "dtype", None), "str", "")[1:3]
    if kind in ("M8", "f2", "f4"):
        if value.ndim:
            return [plain_value(item) for item in getattr(value, "values", value)]
        return str(value) if kind == "M8" else float(str(value))
    return value.tolist()


def plain_arguments(*data: str) -> Callable[[Function], Function]:
    """Give a method the ``plain_value`` of each argument, except those named as its ``data``."""

    def decorate(method: Function) -> Function:
        names = list(inspect.signature(method).parameters)
        as_given = {0, *data, *map(names.index, data)}

        def plain(key: int | str, value: object) -> object:
            return value if key in as_given else plain_value(value)

        @wraps(method)
        def call(*values: object, **named: object) -> Any:
            named = {name: plain(name, value) for name, value in named.items()}
            return method(*starmap(plain, enumerate(values)), **named)

        return cast(Function, call)

    return decorate


def positive(**values: object) -> None:
    """Refuse any value that is not a whole number of at least 1."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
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
