"""Run folders, ``<root>/version_N``, and the files in them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from td_core.locations import MODEL
from td_lightning.outputs.console import SCRATCH

_NAME = re.compile(r"version_(\d+)")


def runs(root: Path) -> dict[int, Path]:
    """The run folders under ``root`` by number, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in root.glob("version_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def new_run(root: Path) -> Path:
    """Create the next run folder. Commands that start together get one each."""
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"Cannot keep runs in {root}: {error.strerror}. Set --trainer.default_root_dir."
        ) from None
    number = max(runs(root), default=-1) + 1
    while True:
        try:
            (root / f"version_{number}").mkdir()
        except FileExistsError:
            number += 1
        else:
            return root / f"version_{number}"


def checkpoint(run: Path, name: str) -> Path:
    """Where ``run`` keeps its ``best`` or ``last`` checkpoint."""
    return run / "checkpoints" / f"{name}.ckpt"


def latest_checkpoint(root: Path, name: str) -> Path | None:
    """The ``best`` or ``last`` checkpoint of the latest run under ``root`` that has one."""
    paths = (checkpoint(run, name) for run in reversed(runs(root).values()))
    return next((path for path in paths if path.is_file()), None)


def require_finished(run: Path, other_ways: str = "") -> None:
    """Refuse a run whose fit has not ended: its best checkpoint is only the best so far."""
    if checkpoint(run, "last").is_file() and not (run / MODEL).is_file():
        raise ValueError(
            f"The fit in {run} was stopped or is still running, so it has no final model. To "
            f"finish it, run `td fit --ckpt_path {checkpoint(run, 'last')}`.{other_ways}"
        )


def files_of_test(run: Path) -> list[Path]:
    """What a forecaster's test has left in ``run``."""
    names = ["test_metrics.json", "test_data.json", "forecast.png", "worst.png"]
    names += [f"test_by_{each}.csv" for each in ("lead", "label", "series", "variable")]
    return [run / name for name in names if (run / name).is_file()]


@contextmanager
def scratch() -> Iterator[Path]:
    """A root for runs that are not kept. No message names a file in it."""
    with TemporaryDirectory(prefix=SCRATCH) as root:
        yield Path(root)


def is_kept(path: Path) -> bool:
    """Whether ``path`` lies outside any ``scratch``."""
    return not any(parent.name.startswith(SCRATCH) for parent in path.parents)


def belongs_to_a_run(path: Path) -> bool:
    """Whether ``path`` lies in some run's folder."""
    return any(
        _NAME.fullmatch(parent.name) and (parent / "config.yaml").is_file()
        for parent in path.resolve().parents
    )
