"""Methods and mixers as config values: by registry name in a file, as code in a model."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from td_core import registry, schema
from td_core.compose.contract import Mixer, as_factory

Method = Callable[..., Any]


def parse_method(value: Any, path: str) -> Method | None:
    """A function, a registered name, or ``{"kind": name, **options}``."""
    if value is None or callable(value):
        return value
    method, options = schema.split("method", value, path)
    given = [*list(inspect.signature(method).parameters)[:4], "absent"]
    options = schema.parse_arguments(method, options, path, given)
    return partial(method, **options) if options else method


def dump_method(method: Method | None) -> Any:
    """Undo ``parse_method``."""
    if isinstance(method, partial) and not method.args:
        return {"kind": registry.kind_of("method", method.func), **schema.dump(method.keywords)}
    return None if method is None else registry.kind_of("method", method)


def bare(method: Method) -> Method:
    """``method`` without its options."""
    return method.func if isinstance(method, partial) else method


def accepts_absent(method: Method) -> bool:
    """Whether ``method`` can close holes, which it shows by taking ``absent``."""
    return "absent" in inspect.signature(method).parameters


def parse_mixer(value: Any, path: str) -> Any:
    """Check a mixer's spec now, while its place in the config is known."""
    if value is not None and not callable(value):
        mixer, options = schema.split("mixer", value, path)
        schema.parse_arguments(mixer, options, path, ["d_model"])
    return value


def _is_registered(mixer: object) -> bool:
    return any(registry.lookup("mixer", kind, "mixer") is mixer for kind in registry.kinds("mixer"))


class MixerSource:
    """Makes each layer's mixer and remembers them, to describe them when the model is saved."""

    def __init__(self, mixer: Mixer | str | Mapping[str, Any], d_model: int, shared: bool) -> None:
        self.shared = shared or isinstance(mixer, nn.Module)
        self.d_model = d_model
        self.built: list[nn.Module] = []
        self._copies = 0
        self._make: Callable[[], nn.Module] | None
        # A plain class keeps no record of its arguments, but a call by keywords is one.
        self._call: partial[nn.Module] | None = None
        if callable(mixer):
            self._make = as_factory(mixer, d_model)
            call = partial(self._make)
            if not call.args and (isinstance(call.func, type) or _is_registered(call.func)):
                self._call = call
        else:
            part, _ = schema.split("mixer", mixer, "mixer")
            fixed = {"d_model": d_model} if "d_model" in inspect.signature(part).parameters else {}
            self._make = partial(schema.create, "mixer", mixer, "mixer", **fixed)

    def __call__(self) -> nn.Module:
        if self._make is None:  # dataclasses.replace is building the model again.
            self._copies += 1
            return copy.deepcopy(self.built[(self._copies - 1) % len(self.built)])
        mixer = self.built[0] if self.shared and self.built else self._make()
        width = getattr(mixer, "d_model", self.d_model)
        if width != self.d_model:
            raise ValueError(f"The mixer has d_model={width}, and the model {self.d_model}.")
        self.built.append(mixer)
        return mixer

    def close(self) -> None:
        """Let go of the factory, which may be a lambda that pickle cannot hold."""
        self._make = None

    def to_dict(self) -> dict[str, Any]:
        """The one spec that builds every layer's mixer."""
        if self._call is not None and not schema.has_fields(self._call.func):
            options = {k: v for k, v in self._call.keywords.items() if k != "d_model"}
            return {"kind": registry.kind_of("mixer", self._call.func), **schema.dump(options)}
        first, *others = [schema.describe("mixer", m, omit=["d_model"]) for m in self.built]
        distinct = len({id(mixer) for mixer in self.built})
        if any(spec != first for spec in others) or not (self.shared or distinct > len(others)):
            raise ValueError(
                "A file describes one mixer for all layers, but this factory varies or reuses "
                "them. Put that logic in a registered nd_method."
            )
        return first
