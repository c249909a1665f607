"""`td backtest`: forecasts from earlier origins, beside the truth and the baselines."""

from collections.abc import Sequence
from functools import partial

from td_lightning.cli.parser import Parsed
from td_lightning.cli.running import checked_output, fresh_run
from td_lightning.forecasting.backtest import backtest
from td_lightning.outputs import config_file, fingerprint, folder, reports
from td_lightning.outputs.console import log


def main(arguments: Sequence[str], imports: Sequence[str]) -> int:
    """``td backtest --config CONFIG --origins N ...``."""
    parsed = Parsed("backtest", arguments, imports)
    parsed.require("model", "data")
    config, output = parsed.config, checked_output(parsed)
    stored = parsed.stored
    # The models are not kept, so there is no run for W&B to follow.
    parsed.stored = stored | {"wandb": stored["wandb"] | {"enabled": False}}
    how = config.origins, config.spacing, config.refit_each_origin, config.refit
    result = backtest(partial(fresh_run, parsed), *how, fitted=parsed.request.of_a_fit)

    run = folder.new_run(parsed.root)
    config_file.store(stored, run)
    log.info(f"Run folder: {run}")
    reports.report_scores(run, "backtest", {f"backtest/{k}": x for k, x in result.scores.items()})
    fingerprint.store(result.fingerprint, run, "backtest")
    reports.report_breakdown(run, "backtest", result)
    result.plot().savefig(run / "worst.png")
    log.info(f"Worst series: {run / 'worst.png'}")
    reports.report_table("Forecasts", result.forecasts, run / "backtest.csv", output)
    return 0
