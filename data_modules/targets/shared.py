"""The classes, or the numbers to regress, that training, test and a checkpoint must share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from data_modules.targets.labels import Targets
from data_modules.utils import listed
from td_core.data.table import natural_key


@dataclass
class SharedTargets:
    """What every set's targets are served as.

    Args:
        classes: The name of each class number; None if the targets are numbers to regress.
        value_names: The names of those numbers.
        colours: The colour of each class that masks show.
        misnamed: Why the user's names do not fit the colours. It matters only for training, as a
            checkpoint brings its own names.
    """

    classes: tuple[str, ...] | None = None
    value_names: tuple[str, ...] | None = None
    colours: dict[str, str] = field(default_factory=dict)
    misnamed: str | None = None


def share(
    given: Sequence[Targets], signature: Mapping[str, Any] | None, names: Sequence[str] | None
) -> SharedTargets:
    """Have all the ``given`` targets served as a signature's were, or else as the first are.

    ``names`` are the user's names for the classes.
    """
    if len({(each.cells is None, each.classes is None) for each in given}) > 1:
        raise ValueError("source and test_source have different kinds of target; use one kind.")
    if signature:
        classes, values = (signature[key] for key in ("classes", "target_names"))
        colours = dict(signature.get("colours", {}))
        shared = SharedTargets(classes and tuple(classes), values and tuple(values), colours)
        for targets in given:
            targets.match_colours(colours)
    elif not given:
        return SharedTargets()
    elif given[0].classes is None:
        shared = SharedTargets(value_names=given[0].value_names)
    else:
        shared = _all_classes(given, names)
    for targets in given:
        if (targets.classes is None) != (shared.classes is None):
            raise ValueError(
                "The model was trained on numbers per cell, and the data's targets are classes. "
                "Give it numbers per cell, and leave classes out."
            )
        if shared.classes is None:
            targets.order_by(shared.value_names or ())
        else:
            targets.number_by(shared.classes)
    return shared


def _all_classes(given: Sequence[Targets], names: Sequence[str] | None) -> SharedTargets:
    first = given[0]
    classes, colours, misnamed = first.classes or (), first.colours, None
    if names and first.named_by_colour:
        shown = sorted(colours.values(), key=natural_key)
        if len(names) == len(shown):
            classes = tuple(names)
            colours = dict(zip(names, names if set(names) == set(shown) else shown, strict=True))
        else:
            misnamed = (
                f"classes has {len(names)} names, and the masks have {len(shown)} colours: "
                f"{listed(shown, 20)}. Give a name for each, in that order."
            )
    for targets in given:
        targets.match_colours(colours)
    if not set(given[-1].classes or ()) <= set(classes):
        classes = tuple(sorted({*classes, *(given[-1].classes or ())}, key=natural_key))
    return SharedTargets(classes, None, given[-1].colours | colours, misnamed)
