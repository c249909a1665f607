"""Strict conversion between plain config values and blocks.

A block is a dataclass, and its fields are its schema. ``create`` checks a mapping against them and
calls the class; ``describe`` reads the fields back. A value object may instead offer
``from_dict(plain, path)`` and ``to_dict()``. A field whose ``metadata`` has ``parse`` and ``dump``
functions converts itself.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, Union

from td_core import registry
from td_core.checks import nearest, plain_value

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def create(category: str, spec: object, path: str, **fixed: Any) -> Any:
    """Build the registered part that ``spec``, ``{"kind": ..., **options}``, describes.

    ``fixed`` holds the arguments that the caller decides, which the config may not set.
    """
    part, options = split(category, spec, path)
    arguments = parse_arguments(part, options, path, fixed)
    try:
        built = part(**arguments, **fixed)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not has_fields(part):
        built._td_spec = {"kind": registry.kind_of(category, part), **options}
    return built


def describe(category: str, block: Any, omit: Collection[str] = ()) -> dict[str, Any]:
    """The spec from which ``create`` builds ``block`` again, less the fields in ``omit``."""
    if hasattr(block, "_td_spec"):
        return {key: dump(value) for key, value in block._td_spec.items() if key not in omit}
    kind = registry.kind_of(category, type(block))
    if not has_fields(type(block)):
        raise ValueError(
            f"The arguments of this {type(block).__name__} are not known, so it cannot be "
            "described. Make the class a dataclass, or build it from a config."
        )
    return {"kind": kind, **dump_fields(block, omit)}


def split(category: str, spec: object, path: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The registered part that ``spec`` names, and its options. A bare name has no options."""
    if isinstance(spec, str):
        spec = {"kind": spec}
    if not isinstance(spec, Mapping) or "kind" not in spec:
        raise ValueError(
            f"{path} needs the key 'kind', one of: {', '.join(registry.kinds(category))}. "
            f"Got {spec!r}."
        )
    options = dict(spec)
    return registry.lookup(category, options.pop("kind"), f"{path}.kind"), options


def parse_arguments(
    part: Callable[..., Any], options: Mapping[str, Any], path: str, fixed: Collection[str] = ()
) -> dict[str, Any]:
    """``options`` as keyword arguments of ``part``; unknown, missing or mistyped ones raise."""
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(part).parameters.items()
        if name not in fixed
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    for key in options:
        if key in fixed:
            raise ValueError(f"{path}.{key} follows from the rest of the config; remove it.")
        if key not in parameters:
            raise ValueError(f"Unknown key {path}.{key}. {nearest(key, parameters)}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            raise ValueError(f"{path}.{name} is missing.")
    # A user's plain class has no schema beyond its argument names.
    fields = {f.name: f for f in dataclasses.fields(part)} if has_fields(part) else {}  # type: ignore[arg-type]
    hints = typing.get_type_hints(part) if fields else {}
    return {
        key: fields[key].metadata["parse"](value, f"{path}.{key}")
        if key in fields and "parse" in fields[key].metadata
        else parse(hints.get(key, Any), value, f"{path}.{key}")
        for key, value in options.items()
    }


def parse(hint: Any, value: Any, path: str) -> Any:
    """``value`` as the type ``hint``, or a ``ValueError`` that names ``path``."""
    if isinstance(hint, dataclasses.InitVar):
        hint = hint.type
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if type(value).__module__ == "numpy":
        value = plain_value(value)
    if origin in (Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        return _parse_any_of([a for a in arguments if a is not type(None)], value, path)
    if origin is Literal:
        if any(value == a and type(value) is type(a) for a in arguments):
            return value
        raise ValueError(f"{path} cannot be {value!r}. {nearest(value, map(str, arguments))}")
    if hint is tuple:
        origin = tuple
    if origin in (tuple, list, Sequence):
        if not isinstance(value, list | tuple):
            raise ValueError(f"{path} must be a list, not {value!r}.")
        if origin is not tuple or not arguments or arguments[-1] is ...:
            arguments = (arguments[0] if arguments else Any,) * len(value)
        if len(value) != len(arguments):
            raise ValueError(f"{path} must be a list of {len(arguments)} items, not {value!r}.")
        items = [parse(arguments[i], item, f"{path}[{i}]") for i, item in enumerate(value)]
        return items if origin is list else tuple(items)
    if origin in (dict, Mapping):
        return {
            parse(arguments[0], key, f"A key of {path}"): parse(arguments[1], item, f"{path}.{key}")
            for key, item in _mapping(value, path).items()
        }
    if hint in _WORDS:
        accepted = (int, float) if hint is float else hint
        if not isinstance(value, accepted) or isinstance(value, bool) != (hint is bool):
            raise ValueError(f"{path} must be {_WORDS[hint]}, not {value!r}.")
        return hint(value)
    if isinstance(value, origin or hint):
        return value
    if hasattr(hint, "from_dict"):
        return hint.from_dict(_mapping(value, path), path)
    if has_fields(hint):
        return hint(**parse_arguments(hint, _mapping(value, path), path))
    raise ValueError(f"{path} must be a {getattr(hint, '__name__', hint)}, not {value!r}.")


def dump(value: Any) -> Any:
    """``value`` as numbers, strings, lists and dicts."""
    if type(value).__module__ == "numpy":
        value = plain_value(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    if has_fields(type(value)):
        return dump_fields(value)
    raise ValueError(f"A config holds numbers, text, lists and mappings; not {value!r}.")


def dump_fields(block: Any, omit: Collection[str] = ()) -> dict[str, Any]:
    """The dataclass ``block``'s arguments as plain values."""
    return {
        field.name: field.metadata.get("dump", dump)(getattr(block, field.name))
        for field in dataclasses.fields(block)
        if field.init and field.name not in omit
    }


def has_fields(part: object) -> bool:
    """Whether dataclass fields are ``part``'s arguments: a subclass's own __init__ hides them."""
    if not isinstance(part, type):
        return False
    owner = next(base for base in part.__mro__ if "__init__" in vars(base))
    return "__dataclass_fields__" in vars(owner)


def _mapping(value: object, path: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{path} must be a mapping of keys to values, not {value!r}.")
    return value


def _parse_any_of(hints: list[Any], value: Any, path: str) -> Any:
    errors = []
    for hint in hints:
        try:
            return parse(hint, value, path)
        except ValueError as error:
            errors.append(str(error))
    raise ValueError(" Or: ".join(errors))
