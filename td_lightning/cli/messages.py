"""jsonargparse's errors, cut down to the key and the cause.

It reports every type that a value failed to be, at every level of nesting, and then the whole
enclosing config. The cause is one line among those.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from td_core.checks import nearest

_NOISE = re.compile(
    r"Parser key |Does not validate against|Subtypes: |Errors:|Given value|Expected a path but "
    r"|Expected a <class 'NoneType'>|Problem with given class_path"
)
_UNKNOWN = re.compile(
    r"Option '(?P<key>.*)' is not accepted"
    r"|Group '(?P<group>.*)' does not accept option '(?P<member>.*)'"
    r"|unrecognized arguments: --(?P<flag>[^ =]+)"
)
_ACTIONS = ("help", "print_config", "print_shtab")
_PLAIN = {
    r"Expected a <class 'int'>": "Expected a whole number",
    r"Expected a <class 'float'>": "Expected a number",
    r"Expected a <class 'bool'>": "Expected true or false",
    r"Expected a <class 'str'>": "Expected text",
    r"Expected a <class '(?:\w+\.)*(\w+)'>": r"Expected a \1",
    r"Expected a typing.Literal\[(.*)\]": r"Expected one of \1",
    r"Expected a dot import path string: .*": "Expected an import path",
    r"Not of type Positive\w+: .*": "Expected a number above 0",
    r"the following arguments are required: (.*)": r"Give its \1",
    r"\. Got value: ": ", not ",
}


def explain(message: str, flags: Iterable[str], classes: Mapping[str, str]) -> str:
    """``message`` as one line.

    Args:
        message: What jsonargparse said.
        flags: The parser's dotted keys.
        classes: The class path that the configs give each key, such as ``data.source``.
    """
    path = ".".join(re.findall(r'Parser key "(.*?)"', message))
    if unknown := _UNKNOWN.search(message):
        parts = filter(None, (path, *unknown.groups()))
        return _unknown(".".join(parts).replace(".init_args.", "."), list(flags), classes)
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    causes = list(dict.fromkeys(line for line in lines if line and not _NOISE.match(line)))
    for pattern, plain in _PLAIN.items():
        causes = [re.sub(pattern, plain, cause) for cause in causes]
    text = " ".join(c if c.endswith((".", "?", ":")) else f"{c}." for c in causes) or message
    text = text.replace(". Expected ", ", or ")
    given = re.search(r"Given value: (.{1,60})$", message, re.MULTILINE)
    if given and text.startswith("Expected") and ", not " not in text:
        text = f"{text[:-1]}, not {given[1]}."
    if "has no attribute" in text or "No module named" in text:
        text += " Check the class_path."
    return f"{path}: {text}" if path else text


def _unknown(key: str, flags: list[str], classes: Mapping[str, str]) -> str:
    """Name the first part of ``key`` that does not exist, and what could stand there."""
    names = key.split(".")
    for depth, name in enumerate(names):
        prefix = "".join(f"{part}." for part in names[:depth])
        known = [flag[len(prefix) :].partition(".")[0] for flag in flags if flag.startswith(prefix)]
        if prefix[:-1] in classes:
            with suppress(ImportError, AttributeError, ValueError):
                known = list(
                    inspect.signature(pkgutil.resolve_name(classes[prefix[:-1]])).parameters
                )
        if name not in known:
            choices = [option for option in dict.fromkeys(known) if option not in _ACTIONS]
            if choices:
                return f"Unknown key {prefix}{name}. {nearest(name, choices)}"
            break
    return f"Unknown key {key}. `td fit --help` lists the keys."
