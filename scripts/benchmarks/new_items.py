"""Items that a model never trained on, given 28 days of history, beside a model that did.

The table has the columns store, category, department, date and units, and no row for a day with no
sale. A fifth of the categories are drawn as the new items. Both models train from scratch for the
same number of steps, and forecast the table's last four fortnights, which neither trains on.
"""

import argparse

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor

from data_modules import SeriesDataModule, TableSource
from scripts.benchmarks.measuring import table
from td_core import Model
from td_lightning import Forecaster
from td_lightning.factory.design import DEFAULT_BACKBONE
from td_lightning.factory.static import encoded
from td_lightning.outputs.console import quiet

WINDOW, HORIZON, ORIGINS = 28, 14, 4


def source_of(path: str, excluded: list[str]) -> TableSource:
    return TableSource(
        path,
        ["store", "category"],
        "date",
        ["units"],
        missing_rows="zero",
        static_covariates=["department"],
        exclude={"category": list(excluded)} if excluded else None,
    )


def trained(source: TableSource, n_days: int, steps: int, seed: int) -> Model:
    """A model fitted on the first ``n_days``."""
    seed_everything(seed, verbose=False)
    task = Forecaster(DEFAULT_BACKBONE, features={"minimum": 0})
    data = SeriesDataModule(source, WINDOW, HORIZON, (n_days, 0, 0), batch_size=4)
    trainer = Trainer(
        max_steps=steps,
        accelerator="cpu",
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, data)
    return task.model


@torch.no_grad()
def forecasts(model: Model, source: TableSource, origins: range, young: Tensor) -> Tensor:
    """``(origins, horizon, cells, 1)``. The ``young`` cells have nothing before their window."""
    model = model.on(source.lattice, encoded(source.info.static, model.features)).eval()
    timeline, found = source.info.timeline, []
    assert timeline is not None
    for origin in origins:
        start = origin - WINDOW
        history = source[:start].masked_fill(young[:, None], torch.nan)
        times = timeline.seconds(start, origin + HORIZON)
        found.append(model(source[start:origin][None], times, history=history[None]))
    return torch.cat(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0, help="for the new items and the weights")
    options = parser.parse_args()

    whole = source_of(options.path, [])
    lattice, labels = whole.lattice, whole.lattice.labels["category"]
    drawn = np.random.default_rng(options.seed).permutation(len(labels))[: len(labels) // 5]
    new = torch.isin(lattice.coords[:, 1], torch.from_numpy(drawn))
    origins = range(len(whole) - ORIGINS * HORIZON, len(whole), HORIZON)
    rest = source_of(options.path, [str(labels[i]) for i in drawn])
    with quiet():
        knowing, unknowing = (
            trained(source, origins[0], options.steps, options.seed) for source in (whole, rest)
        )
    answers = {
        "Trained on them, all their history": forecasts(knowing, whole, origins, new & False),
        "Trained on them, 28 days": forecasts(knowing, whole, origins, new),
        "Never saw them, 28 days": forecasts(unknowing, whole, origins, new),
        "Last week repeated": torch.stack([whole[o - 7 : o].repeat(2, 1, 1) for o in origins]),
    }
    truth = torch.stack([whole[origin : origin + HORIZON] for origin in origins])
    errors = {name: (answer - truth)[:, :, new] for name, answer in answers.items()}
    rows = (
        [name, f"{e.abs().mean():.4f}", f"{e.square().mean():.4f}"] for name, e in errors.items()
    )
    table(f"{int(new.sum()):,} new series of {len(new):,}", ["Forecast", "MAE", "MSE"], rows)


if __name__ == "__main__":
    main()
