"""`td test`: a checkpoint's scores on the test split, beside the baselines."""

from collections.abc import Sequence

from td_lightning.cli.parser import Parsed
from td_lightning.cli.running import make_run, trained_checkpoint


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td test --ckpt_path CHECKPOINT ...``."""
    parsed = Parsed("test", arguments, imports)
    checkpoint = trained_checkpoint(parsed)
    with make_run(parsed) as run:
        run.test(checkpoint)
    return 0
