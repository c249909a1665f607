"""From a parsed command line to a ``Run``."""

from pathlib import Path

from lightning.pytorch import seed_everything

from td_lightning.cli import portable
from td_lightning.cli.parser import Parsed
from td_lightning.outputs import folder, sample_files
from td_lightning.outputs.arrays import check_array_path, is_array_path
from td_lightning.outputs.spreadsheet import check_table_path
from td_lightning.training.distributed import ranks
from td_lightning.training.run import Run


def make_run(parsed: Parsed) -> Run:
    """The run that ``parsed`` describes."""
    ranks.tie_to_first_rank()
    parsed.require("model", "data")
    config, stored = parsed.config, parsed.stored
    if config.horizon is not None and parsed.command in ("fit", "predict", "backtest"):
        if "predict_horizon" not in config.model.get("init_args", {}):
            raise ValueError(
                f"--horizon is for a Forecaster, and the task is {config.model.class_path}."
            )
        # Set after `stored` was taken, so that later commands do not inherit it.
        config.model.init_args.predict_horizon = int(config.horizon)
    built = parsed.build("model", "data", "trainer")
    return Run(
        built.model,
        built.data,
        trainer=vars(built.trainer),
        patience=config.patience,
        save_every_seconds=config.save_every_seconds,
        save_every_steps=config.save_every_steps,
        wandb=stored["wandb"],
        config=stored,
        rank_timeout=config.rank_timeout,
        ranks_per_lattice=config.ranks_per_lattice,
        compile=config.compile,
        ema=config.ema,
    )


def fresh_run(parsed: Parsed, root: Path | None) -> Run:
    """Another such run, seeded as the first was, whose folder goes under ``root`` if given."""
    parsed.stored  # noqa: B018 - taken before the root is changed.
    if (seed := parsed.config.seed_everything) is not False:
        seed_everything(seed, workers=True, verbose=False)
    parsed.config.trainer.default_root_dir = str(root or parsed.root)
    return make_run(parsed)


def trained_checkpoint(parsed: Parsed) -> Path | None:
    """The checkpoint of a command that needs trained weights, unless the task has its own."""
    parsed.require("model", "data")
    if parsed.request.checkpoint is None and not parsed.build("model").model.needs_no_fit:
        raise ValueError(
            f"`td {parsed.command}` needs trained weights. Give --ckpt_path "
            "RUN/checkpoints/best.ckpt, or --ckpt_path best for the latest run's. A Forecaster "
            "needs no fit with --model.weights builtin."
        )
    return parsed.request.checkpoint


def checked_output(parsed: Parsed, arrays: bool = False) -> Path | None:
    """``--output``, a table or perhaps ``arrays``, unless it would damage a run or the data."""
    if not parsed.config.output:
        return None
    parsed.require("model", "data")
    output = Path(parsed.config.output).expanduser()
    built = parsed.build("model", "data") if arrays and not output.suffix else None
    if arrays and is_array_path(output):
        check_array_path(output)
    elif built and sample_files.serves(built.model, built.data):
        sample_files.check(built.model, built.data, output)
    else:
        check_table_path(output, ", or for arrays in .nc or .zarr" * arrays)
    if output.exists() and folder.belongs_to_a_run(output):
        raise ValueError(f"--output {output} is a file of an earlier run. Choose another name.")
    if portable.reads(parsed.stored["data"], output):
        raise ValueError(
            f"--output {output} is the data itself, or would be read as part of it next time. "
            "Choose another name or folder."
        )
    return output
