"""The names by which configs and model files refer to code."""

from collections.abc import Callable
from typing import Any, TypeVar

from td_core.checks import nearest, one_of

Part = TypeVar("Part", bound=Callable[..., Any])

_PARTS: dict[str, dict[str, Callable[..., Any]]] = {
    category: {} for category in ("model", "mixer", "method", "encoder", "readout")
}


def _table(category: str) -> dict[str, Callable[..., Any]]:
    one_of("category", category, _PARTS)
    return _PARTS[category]


def register(category: str, kind: str) -> Callable[[Part], Part]:
    """A decorator that lets configs and model files name a class or function as ``kind``.

    Args:
        category: ``model``, ``mixer``, ``method``, ``encoder`` or ``readout``.
        kind: The name. One that is taken is refused, as stored files rely on its meaning;
            defining the same class again, as a notebook does, replaces it.
    """
    table = _table(category)

    def add(part: Part) -> Part:
        if kind in table and _origin(table[kind]) != _origin(part):
            raise ValueError(f"The {category} {kind!r} is already registered; choose another name.")
        table[kind] = part
        return part

    return add


def kinds(category: str = "model") -> list[str]:
    """The registered names of a category, sorted."""
    return sorted(_table(category))


def lookup(category: str, kind: object, path: str) -> Callable[..., Any]:
    """The part registered as ``kind``, which a config gave at ``path``."""
    if not isinstance(kind, str) or kind not in _table(category):
        raise ValueError(
            f"Unknown {category} {kind!r} at {path}. {nearest(kind, kinds(category))} "
            f"One of your own must be registered first, with td_core.register({category!r}, ...)."
        )
    return _table(category)[kind]


def kind_of(category: str, part: object) -> str:
    """The name under which ``part`` is registered."""
    for kind, known in _table(category).items():
        if known is part:
            return kind
    raise ValueError(
        f"The {category} {getattr(part, '__name__', part)} is not registered, so a file cannot "
        f"name it. Put @td_core.register({category!r}, 'some_name') above its definition."
    )


def _origin(part: object) -> tuple[object, object]:
    return getattr(part, "__module__", None), getattr(part, "__qualname__", part)
