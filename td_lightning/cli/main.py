"""The `td` command: picks the subcommand, and turns a user's mistake into one message."""

import argparse
import gc
import importlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from io import TextIOWrapper

from td_lightning.cli.imports import import_modules
from td_lightning.cli.summaries import COMMANDS
from td_lightning.outputs.console import log, quiet
from td_lightning.training.resources.quota import keep_to_quota
from td_lightning.training.stopping import RankLost, Stop


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``td`` with ``argv``, by default the process's arguments, and return its exit status."""
    if isinstance(sys.stdout, TextIOWrapper):  # Windows redirects in a code page of few letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = sys.argv[1:] if argv is None else list(argv)
    options, unknown = _parser().parse_known_args(given or ["--help"])
    # The two options of `td` itself are also accepted after the subcommand.
    options, arguments = _shared().parse_known_args([*unknown, *options.arguments], options)
    try:
        with _starting():
            import_modules(options.imports)
            # Imported only now, as Lightning takes seconds and not every command needs it.
            command = importlib.import_module(f"td_lightning.cli.commands.{options.command}")
        with quiet():
            return command.main(arguments, options.imports)
    except Stop as stop:
        return stop.status
    except KeyboardInterrupt:
        return 130
    except RankLost as error:
        if options.traceback:
            raise
        log.error(f"error: {error}")
        return 1
    except (ValueError, OSError) as error:
        if options.traceback:
            raise
        if int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))):
            # Usually every rank meets the same mistake. The machine's first rank reports it, and
            # its exit ends the others; a rank that is still here after this has its own to report.
            time.sleep(10)
        log.error(f"error: {error}")
        return 2


@contextmanager
def _starting() -> Iterator[None]:
    """Set up the process for the imports, unless it belongs to a program that called ``main``."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    keep_to_quota()
    # The imports make a million objects that never die, which each collection would look through.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _shared() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="td", add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module or a .py file first, so that configs can name what it registers",
    )
    parser.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return parser


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="td",
        parents=[_shared()],
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="Train sequence models on N-dimensional data, dense or sparse.",
        epilog=f"commands:\n{listing}\n\nStart with: td fit --config quickstart",
    )
    try:
        installed = version("td-lightning")
    except PackageNotFoundError:
        installed = "(not installed)"
    parser.add_argument("--version", action="version", version=f"td-lightning {installed}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    rest = parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="see `td COMMAND --help`"
    )
    rest.required = False
    return parser
