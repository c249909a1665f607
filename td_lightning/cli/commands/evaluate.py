"""`td validate`, `td test` and `td predict`: a checkpoint's scores or predictions."""

from collections.abc import Sequence

from td_lightning.cli.parser import Parsed
from td_lightning.cli.running import checked_output, make_run


def main(command: str, arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td COMMAND --ckpt_path CHECKPOINT ...``."""
    parsed = Parsed(command, arguments, imports)
    parsed.require("model", "data")
    checkpoint = parsed.request.checkpoint
    if checkpoint is None and not parsed.build("model").model.needs_no_fit:
        raise ValueError(
            f"`td {command}` needs trained weights. Give --ckpt_path "
            "RUN/checkpoints/best.ckpt, or --ckpt_path best for the latest run's. A Forecaster "
            "needs no fit with --model.weights builtin."
        )
    options = {"output": checked_output(parsed, arrays=True)} if command == "predict" else {}
    with make_run(parsed) as run:
        getattr(run, command)(checkpoint, **options)
    return 0
