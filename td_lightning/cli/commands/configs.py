"""`td configs`: the shipped configs."""

import argparse
from collections.abc import Sequence

from td_lightning.cli.configs import locate, shipped


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td configs [NAME]``."""
    parser = argparse.ArgumentParser(
        prog="td configs", description="List the shipped configs, or print one to copy and edit."
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="the config to print")
    name = parser.parse_args(arguments).name
    if name is not None:
        print(locate(name).read_text(encoding="utf-8"), end="")
        return 0
    for name, path in shipped().items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        print(f"{name:<12}{summary}")
    return 0
