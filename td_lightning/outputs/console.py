"""The package's logger, and what it prints. Users' text is printed as it is, never as markup."""

import logging
import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

_warned: set[str] = set()  # The warnings shown since `quiet` began.
SCRATCH = "td-scratch-"  # begins the name of a folder that will not be kept
# The errors by which a baseline can win, the most telling first.
_ERRORS = {"mase": "MASE", "wape": "WAPE", "mae": "MAE", "mse": "MSE", "vrmse": "VRMSE"}


class _Console(logging.Handler):
    """Prints at once, as a cluster's log file is otherwise buffered for minutes.

    Progress goes to standard output, from the first rank alone, unless it names a file that will
    not be kept. The core warns only that it is compiling, which here is progress.
    """

    shows_progress = True

    def emit(self, record: logging.LogRecord) -> None:
        text, ranks = record.getMessage(), sys.modules.get("torch.distributed")
        rank = ranks.get_rank() if ranks and ranks.is_available() and ranks.is_initialized() else 0
        if record.levelno >= logging.WARNING and record.name == log.name:
            print(text, file=sys.stderr, flush=True)
        elif self.shows_progress and not rank and SCRATCH not in text:
            print(text, flush=True)


log, _console = logging.getLogger("td_lightning"), _Console()
log.addHandler(_console)
log.setLevel(logging.INFO)
log.propagate = False


def not_yet_shown(notes: Iterable[str]) -> list[str]:
    """The data's ``notes``, less those that were just shown as warnings."""
    return [note for note in notes if note not in _warned]


def show_notes(notes: Iterable[str]) -> None:
    """Print the data's ``notes`` that are ``not_yet_shown``."""
    for note in not_yet_shown(notes):
        log.info(f"Note: {note}")


def _show_warning(message: object, *_: object) -> None:
    _warned.add(str(message))
    log.warning(f"warning: {message}")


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


@contextmanager
def quiet(progress: bool = True) -> Iterator[None]:
    """Hide Lightning's banners and tips, and show any other warning as one line."""
    core = logging.getLogger("td_core")
    earlier = core.handlers, core.propagate, _console.shows_progress
    levels = {
        "lightning.pytorch": logging.WARNING,
        "lightning.fabric": logging.WARNING,
        "lightning.pytorch.profilers": logging.INFO,
        # It says which rank has died, just before it kills the others.
        "lightning.fabric.strategies.launchers.subprocess_script": logging.INFO,
    }
    before = {name: logging.getLogger(name).level for name in levels}
    with warnings.catch_warnings():
        for advice in (
            ".*does not have many workers",
            ".*is smaller than the logging interval",
            ".*your dataloader is not resumable",  # The data module resumes it.
            ".*LeafSpec",
            "The ``compute`` method of metric .* was called before",  # A rank had only fillers.
            "FSDP2-wrapped module .* returned a view",  # Nothing here changes one in place.
            ".*callbacks used to create the checkpoint",  # A resumed fit lists what changed.
            "Total length of `list` across ranks is zero",  # A split with no validation.
            ".*recommended to use `self.log.*sync_dist=True",
            ".*it is recommended to use `Trainer\\(devices=1",  # Our shards are not padded.
        ):
            warnings.filterwarnings("ignore", message=advice)
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            core.handlers, core.propagate = [_console], False
            _console.shows_progress &= progress
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
            yield
        finally:
            _warned.clear()
            core.handlers, core.propagate, _console.shows_progress = earlier
            for name, level in before.items():
                logging.getLogger(name).setLevel(level)
