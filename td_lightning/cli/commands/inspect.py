"""`td inspect`: what was read from the data, in a run folder of its own."""

from collections.abc import Sequence

from td_lightning.cli.parser import Parsed
from td_lightning.outputs import config_file, folder
from td_lightning.outputs.inspection import inspect


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td inspect --config CONFIG ...``."""
    parsed = Parsed("inspect", arguments, imports)
    parsed.require("data")
    data = parsed.build("data").data
    data.prepare_data()
    data.lattice  # noqa: B018 - data that cannot be read must leave no folder.
    run = folder.new_run(parsed.root)
    config_file.store(parsed.stored, run)
    inspect(data, run)
    return 0
