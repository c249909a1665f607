"""`td predict`: a checkpoint's predictions, as a table or as arrays."""

from collections.abc import Sequence

from td_lightning.cli.parser import Parsed
from td_lightning.cli.running import checked_output, make_run, trained_checkpoint


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td predict --ckpt_path CHECKPOINT [--output FILE] ...``."""
    parsed = Parsed("predict", arguments, imports)
    checkpoint, output = trained_checkpoint(parsed), checked_output(parsed, arrays=True)
    with make_run(parsed) as run:
        run.predict(checkpoint, output)
    return 0
