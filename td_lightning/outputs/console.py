"""What the command prints. Users' text is printed as it is, never as markup."""

import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

_warned: set[str] = set()  # The warnings shown since `quiet` began.


def say(text: str) -> None:
    """Print ``text`` at once, as a cluster's log file is otherwise buffered for minutes."""
    print(text, flush=True)


def complain(text: str) -> None:
    """Print ``text`` to standard error."""
    print(text, file=sys.stderr, flush=True)


def not_yet_shown(notes: Iterable[str]) -> list[str]:
    """The data's ``notes``, less those that were just shown as warnings."""
    return [note for note in notes if note not in _warned]


def _show_warning(message: object, *_: object) -> None:
    _warned.add(str(message))
    complain(f"warning: {message}")


def score_table(scores: Mapping[str, float]) -> str:
    """One row for each ``split/metric``, with a column for each ``split/baseline/metric``."""
    columns: dict[str, dict[str, str]] = {"model": {}}
    for key, value in scores.items():
        split, *middle, metric = key.split("/")
        columns.setdefault("/".join(middle) or "model", {})[f"{split}/{metric}"] = _figure(value)
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    rows = [["", *(title.replace("_", " ") for title in columns)]]
    rows += [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def _figure(value: float) -> str:
    """A score in any units, with enough digits to compare and few enough to read."""
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
        return f"{value:.3e}"
    whole = abs(value) >= 1e4 or (float(value).is_integer() and value > 1)
    return f"{value:,.0f}" if whole else f"{value:.4f}"


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Lightning's banners and tips, and show any other warning as one line."""
    levels = {
        "lightning.pytorch": logging.WARNING,
        "lightning.fabric": logging.WARNING,
        "lightning.pytorch.profilers": logging.INFO,
    }
    before = {name: logging.getLogger(name).level for name in levels}
    with warnings.catch_warnings():
        for advice in (
            ".*does not have many workers",
            ".*is smaller than the logging interval",
            ".*your dataloader is not resumable",  # The data module resumes it.
            ".*LeafSpec",
            ".*callbacks used to create the checkpoint",  # A resumed fit lists what changed.
            "Total length of `list` across ranks is zero",  # A split with no validation.
            ".*recommended to use `self.log.*sync_dist=True",
            ".*it is recommended to use `Trainer\\(devices=1",  # Our shards are not padded.
        ):
            warnings.filterwarnings("ignore", message=advice)
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
            yield
        finally:
            _warned.clear()
            for name, level in before.items():
                logging.getLogger(name).setLevel(level)
