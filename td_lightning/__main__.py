"""The `td` command: picks the subcommand, and turns a user's mistake into one message."""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from td_lightning.run.console import Stopped, complain
from td_lightning.run.imports import import_modules

COMMANDS = {
    "fit": "Train a model, and export its best weights.",
    "validate": "Score a checkpoint on the validation split.",
    "test": "Score a checkpoint on the test split, beside the baselines.",
    "predict": "Write a checkpoint's predictions as a table.",
    "inspect": "Show what was read from the data: axes, density, gaps, splits.",
    "configs": "List the shipped configs, or print one.",
    "view": "Show how a model sweeps its lattice.",
    "doctor": "Report the devices and backends that work on this machine.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``td`` with ``argv``, by default the process's arguments, and return its exit status."""
    given = sys.argv[1:] if argv is None else list(argv)
    options, unknown = _parser().parse_known_args(given or ["--help"])
    # The two options of `td` itself are also accepted after the subcommand.
    options, arguments = _shared().parse_known_args([*unknown, *options.arguments], options)
    try:
        import_modules(options.imports)
        return _dispatch(options.command, arguments, options.imports)
    except Stopped as stop:
        return stop.status
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError) as error:
        if options.traceback:
            raise
        if int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))):
            # Usually every rank meets the same mistake. The machine's first rank reports it, and
            # its exit ends the others; a rank that is still here after this has its own to report.
            time.sleep(10)
        complain(f"error: {error}")
        return 2


def _dispatch(command: str, arguments: list[str], imports: list[str]) -> int:
    if command in ("configs", "view", "doctor"):
        return importlib.import_module(f"td_lightning.commands.{command}").main(arguments)
    from td_lightning import cli  # Lightning takes seconds to import.

    cli.run(command, COMMANDS[command], arguments, imports)
    return 0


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


if __name__ == "__main__":
    sys.exit(main())
