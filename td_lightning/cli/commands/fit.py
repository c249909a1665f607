"""`td fit`: train, and then test and predict if the config asks."""

from collections.abc import Sequence
from functools import partial

from lightning.pytorch.utilities import rank_zero_only

from td_lightning.cli.parser import Parsed
from td_lightning.cli.running import checked_output, fresh_run, make_run
from td_lightning.forecasting.recipe import fit
from td_lightning.outputs.arrays import is_array_path
from td_lightning.outputs.console import log
from td_lightning.tasks import Forecaster


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td fit --config CONFIG ...``."""
    parsed = Parsed("fit", arguments, imports)
    config, checkpoint = parsed.config, parsed.request.checkpoint
    if config.output or config.horizon:
        config.predict_after_fit = True
    output = checked_output(parsed, arrays=True)
    then = [stage for stage in ("test", "predict") if config[f"{stage}_after_fit"]]
    with make_run(parsed) as run:
        if is_array_path(output):
            run.check_arrays(output)
        if config.ckpt_path == "last" and checkpoint is None:
            afresh = f"No run under {parsed.root} has a last.ckpt, so training starts afresh."
            rank_zero_only(log.info)(afresh)
        if isinstance(run.task, Forecaster):
            fit(run, partial(fresh_run, parsed), config.refit, checkpoint, then)
        elif config.refit:
            raise ValueError(f"refit is for a Forecaster, and the task is a {run.task.kind}.")
        else:
            run.fit(checkpoint, then)
            if "test" in then:
                run.test()
        if "predict" in then:
            run.predict(output=output)
    return 0
