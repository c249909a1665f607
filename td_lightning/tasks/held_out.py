"""Forecasts from chosen origins, outside any trainer, and the calibration that they give."""

from dataclasses import replace

import torch
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.utils import permutation
from td_core.heads.series_readouts import Forecasting
from td_core.pipeline.model import Model
from td_core.pipeline.postprocess import Calibration
from td_lightning.evaluation.calibrating import fit_calibration, mean_factor
from td_lightning.tasks.series import history_of

_MOST_HORIZONS = 3  # A rollout is measured this far, and extrapolated from there.
_MOST_FORECASTS = 2**15  # pairs of a series and an origin
_FEWEST_ITEMS = 32


@torch.no_grad()
def forecasts_at(
    model: Model, data: SeriesDataModule, origins: Tensor, steps: int, block: int = -1
) -> tuple[Tensor, Tensor]:
    """``model``'s forecasts from each of ``origins``, and the truth, on the CPU.

    ``model`` is on the lattice of ``data``. With a ``block``, only its series are forecast.
    """
    model, device = model if block < 0 else model.block(block), model.scale.mean.device
    forecasts, targets = [], []
    for part in origins.split(data.batch_size):
        batch = data.at_origins(part, steps, block)
        targets.append(batch["targets"])
        given = {key: x.to(device) for key, x in batch.items()}
        context = given["times"], given.get("covariates"), history_of(given.get("history"))
        forecasts.append(model.rollout(given["values"], steps, *context).float().cpu())
    return torch.cat(forecasts), torch.cat(targets)


def can_calibrate(readout: Forecasting, data: SeriesDataModule) -> bool:
    """Whether there are quantiles, or a mean that a calibration can mend."""
    return bool(readout.quantiles) or _mends_mean(readout, data)


def _mends_mean(readout: Forecasting, data: SeriesDataModule) -> bool:
    """Only a single target's mean is calibrated: one target's bias says nothing of another's."""
    return readout.mean and len(data.info.targets) == 1 and data.info.targets_axis is None


def calibration_on(model: Model, data: SeriesDataModule, start: int, stop: int) -> Calibration:
    """What makes ``model``'s quantiles and mean hold on the steps from ``start`` to ``stop``.

    ``model`` is in evaluation mode, and has no calibration. No target from ``stop`` on is used.
    """
    readout = model.readout
    assert isinstance(readout, Forecasting)
    n_origins, n_blocks = stop - start, len(model.blocks)
    horizon, most_horizons = readout.horizon, _MOST_HORIZONS if readout.quantiles else 1
    steps = horizon * max(1, min(most_horizons, n_origins // horizon))
    most = _MOST_FORECASTS if data.serving.caps is None else 2 * data.serving.caps["val"]
    n_items = max(_FEWEST_ITEMS, most * n_blocks // model.lattice.n_valid)
    items = permutation(n_origins * n_blocks)[:n_items].sort().values
    forecasts, truths, origins = [], [], []
    for block in (items // n_origins).unique().tolist():
        chosen = start + items[items // n_origins == block] % n_origins
        forecast, truth = forecasts_at(model, data, chosen, steps, block if n_blocks > 1 else -1)
        truth[chosen[:, None] + torch.arange(steps) >= stop] = torch.nan
        forecasts.append(forecast.movedim(1, 3).flatten(0, 2))
        truths.append(truth.movedim(1, 3).flatten(0, 2))
        origins.append(chosen.repeat_interleave(truth[0, 0].numel()))
    forecast, truth, origin = torch.cat(forecasts), torch.cat(truths), torch.cat(origins)
    calibration = Calibration()
    if readout.quantiles:
        quantiles = readout.quantiles_of(forecast)
        calibration = fit_calibration(quantiles, truth, origin, readout.quantiles, horizon)
    if _mends_mean(readout, data):
        direct, truth = forecast[:, :horizon], truth[:, :horizon]
        factor = mean_factor(readout.mean_of(direct), readout.point(direct), truth, origin)
        calibration = replace(calibration, mean=factor)
    return calibration
