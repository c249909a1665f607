"""`td validate`: a checkpoint's scores on the validation split."""

from collections.abc import Sequence

from td_lightning.cli.parser import Parsed
from td_lightning.cli.running import make_run, trained_checkpoint


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td validate --ckpt_path CHECKPOINT ...``."""
    parsed = Parsed("validate", arguments, imports)
    checkpoint = trained_checkpoint(parsed)
    with make_run(parsed) as run:
        run.validate(checkpoint)
    return 0
