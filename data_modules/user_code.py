"""A user's own code, given as an object or named by class path."""

import pkgutil
from collections.abc import Mapping
from typing import Any


def resolve(spec: Any, key: str) -> Any:
    """What ``spec`` stands for: an import path, ``{class_path, init_args}``, or the object itself.

    A class is called with its ``init_args``. ``key`` names the argument in messages.
    """
    if isinstance(spec, str):
        spec = {"class_path": spec}
    if not isinstance(spec, Mapping):
        return spec() if isinstance(spec, type) else spec
    if "class_path" not in spec or spec.keys() - {"class_path", "init_args"}:
        raise ValueError(f"{key} takes class_path and init_args here, not {list(spec)}.")
    try:
        found, arguments = pkgutil.resolve_name(spec["class_path"]), spec.get("init_args") or {}
        return found(**arguments) if arguments or isinstance(found, type) else found
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise ValueError(
            f"{key}: cannot make {spec['class_path']} ({error}). Check its import path and its "
            "init_args."
        ) from None
