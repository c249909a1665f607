"""What the command prints. Users' text is printed as it is, never as markup."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

_warned: set[str] = set()  # The warnings shown since `quiet` began.
_omitted: list[str] = []
# The errors by which a baseline can win, the most telling first.
_ERRORS = {"mase": "MASE", "wape": "WAPE", "mae": "MAE", "mse": "MSE"}


def say(text: str) -> None:
    """Print ``text`` at once, as a cluster's log file is otherwise buffered for minutes."""
    if not any(part in text for part in _omitted):
        print(text, flush=True)


@contextmanager
def omitting(part: str) -> Iterator[None]:
    """Do not ``say`` what has ``part`` in it, such as the name of a temporary folder."""
    _omitted.append(part)
    try:
        yield
    finally:
        _omitted.pop()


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
        columns.setdefault("/".join(middle) or "model", {})[f"{split}/{metric}"] = figure(value)
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    rows = [["", *(title.replace("_", " ") for title in columns)]]
    rows += [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return aligned(rows)


def score_report(scores: Mapping[str, float]) -> str:
    """``score_table``, and a sentence on each baseline that beats the model."""
    found = {key.partition("/")[2]: value for key, value in scores.items()}
    errors = [name for name in _ERRORS if name in found and not (name == "mae" and "wape" in found)]
    lines = [score_table(scores)]
    for baseline in dict.fromkeys(key.rpartition("/")[0] for key in found if "/" in key):
        wins = [
            f"{_ERRORS[name]} ({figure(theirs)} against {figure(found[name])})"
            for name in errors
            if (theirs := found.get(f"{baseline}/{name}", math.inf)) < found[name]
        ]
        if wins:
            name = baseline.replace("_", " ")
            lines += [""] * (len(lines) == 1)
            lines.append(f"The {name} baseline beats the model on {' and on '.join(wins)}.")
    return "\n".join(lines)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows as lines, with the first column set to the left and the others to the right."""
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def figure(value: float) -> str:
    """A score in any units, with enough digits to compare and few enough to read."""
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
        return f"{value:.3e}"
    whole = abs(value) >= 1e4 or (float(value).is_integer() and value > 1)
    return f"{value:,.0f}" if whole else f"{value:.4f}"


def _say_instead(record: logging.LogRecord) -> bool:
    if not int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))):
        say(record.getMessage())
    return False


@contextmanager
def _saying_what_compiles() -> Iterator[None]:
    """The core logs that it is compiling. Here that is progress, for one rank to print."""
    loggers = [
        logging.getLogger(name)
        for name in ("td_core.internals.numba_cache", "td_core.ops.dispatch.backends")
    ]
    loggers = [logger for logger in loggers if _say_instead not in logger.filters]
    for logger in loggers:
        logger.addFilter(_say_instead)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(_say_instead)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Lightning's banners and tips, and show any other warning as one line."""
    levels = {
        "lightning.pytorch": logging.WARNING,
        "lightning.fabric": logging.WARNING,
        "lightning.pytorch.profilers": logging.INFO,
        # It says which rank has died, just before it kills the others.
        "lightning.fabric.strategies.launchers.subprocess_script": logging.INFO,
    }
    before = {name: logging.getLogger(name).level for name in levels}
    with warnings.catch_warnings(), _saying_what_compiles():
        for advice in (
            ".*does not have many workers",
            ".*is smaller than the logging interval",
            ".*your dataloader is not resumable",  # The data module resumes it.
            ".*LeafSpec",
            "FSDP2-wrapped module .* returned a view",  # Nothing here changes one in place.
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
