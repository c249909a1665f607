"""On a long table, a model trained from scratch gets its chance against the built-in one."""

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.utils import permutation
from td_lightning.evaluation.masking import masked_sum, observed
from td_lightning.outputs.console import say
from td_lightning.tasks.forecaster import Forecaster
from td_lightning.training.callbacks.checkpoints import loss_to_beat
from td_lightning.training.run import Run

# A training split with fewer horizons or steps is too short to be worth the time.
LEAST_HORIZONS, LEAST_STEPS = 200, 10_000
_COMPARED = 2**13  # pairs of a series and an origin
_FEWEST_ORIGINS = 4


def is_long(data: SeriesDataModule) -> bool:
    """Whether a model from scratch might win, and there is validation data to tell."""
    steps = data.bounds["train"][1]
    return steps >= max(LEAST_HORIZONS * data.horizon, LEAST_STEPS) and bool(data.size("val"))


def challenge(run: Run, rival: Run) -> None:
    """Fit ``rival`` from scratch, and make its model that of ``run`` if it is clearly better."""
    data, tell = run.data, rank_zero_only(say)
    assert isinstance(data, SeriesDataModule)
    tell(
        "The table is long, so a model from scratch is tried too. model.weights: builtin skips it."
    )
    rival.data = own = data.like()
    rival.task.from_scratch = True
    rival.leave_untracked()
    rival.fit()
    start, stop = data.bounds["val"]
    count = max(_FEWEST_ORIGINS, _COMPARED // data.lattice.n_valid)
    origins = start + permutation(stop - start - data.horizon + 1)[:count].sort().values
    losses = 0.0, 0.0
    if run.trainer.is_global_zero:
        first, second = run.best_task(), rival.best_task()
        second.loss = first.loss  # Their defaults differ.
        losses = _loss(first, data, origins), _loss(second, own, origins)
    ours, theirs = run.trainer.strategy.broadcast(losses)
    wins = theirs < loss_to_beat(ours)
    tell(
        f"On the same validation origins, the loss is {theirs:.4f} from scratch and {ours:.4f} "
        f"from {run.task.builtin_name}. Chosen: the {'first' if wins else 'second'}."
    )
    if wins:
        run.adopt(rival)


@torch.no_grad()
def _loss(task: Forecaster, data: SeriesDataModule, origins: Tensor) -> float:
    task.eval()._align(data)
    total = count = 0.0
    for part in origins.split(data.batch_size):
        batch = data.at_origins(part, data.horizon)
        mask = observed(batch["targets"])
        total += float(masked_sum(task.losses(task.answer(batch), batch), mask))
        count += int(mask.sum())
    return total / max(count, 1)
