"""Forecasting with a trained model, and with no trainer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.batching.histories import history_of
from data_modules.batching.loaders import Batch
from data_modules.batching.spec import DataSpec
from data_modules.utils import some_cells
from td_core.heads.series_readouts import Forecasting
from td_core.pipeline.model import Model
from td_lightning.evaluation.totals import totals_of
from td_lightning.factory.aligned import AlignedModel
from td_lightning.factory.grids import check_can_move
from td_lightning.factory.model_state import ModelState
from td_lightning.training.resources.memory import memory_limit, require_room

_BYTES_PER_ROW = 40  # of a forecast's table: its tensor, labels, stamp and value, at the least
_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}

# Calls a model on a batch's values, times and covariates.
Through = Callable[[Callable[..., Tensor], Batch], Tensor]


@dataclass
class Predictor:
    """A trained model, and how it needs its data.

    Args:
        totals: The sums that will be made of its forecasts.
        through: How the model is called. A task's ``forward`` may have been overridden.
    """

    model: Model
    state: ModelState
    spec: DataSpec
    totals: Sequence[Sequence[str]]
    through: Through
    _autocast: torch.dtype | None = field(default=None, init=False)
    _aligned: tuple[SeriesDataModule, AlignedModel] | None = field(default=None, init=False)

    @property
    def readout(self) -> Forecasting:
        """The model's readout, which takes its answers apart."""
        return cast(Forecasting, self.model.readout)

    def to(self, device: torch.device, precision: object = None) -> "Predictor":
        """Move the model, and run it in a ``precision`` as Lightning's trainer names them."""
        bits, _, mode = str(precision or 32).partition("-")
        dtype = _DTYPES[bits]
        if dtype.itemsize == 2 and mode != "true":
            self._autocast, dtype = torch.bfloat16 if device.type == "cpu" else dtype, torch.float32
        self.model.to(device, dtype)
        return self

    def forecast(self, data: SeriesDataModule, steps: int | None = None) -> Tensor:
        """``(steps, N, F, ...)``: the steps past the end of ``data``, by default as in training."""
        with self._running_on(data, steps) as model:
            data.setup("predict")
            check_ahead(self.state, data, steps)
            warn_of_silent_series(model, data)
            batch = placed(data.at_end(steps or data.leads), model)
            with torch.inference_mode():
                found = rollout(model, batch) if steps else answer(model, batch, self.through)
        return found[0].float().cpu()

    def at(
        self, data: SeriesDataModule, origins: Tensor, steps: int, block: int = -1
    ) -> tuple[Tensor, Tensor]:
        """The forecasts from each of ``origins``, and the truth. A ``block`` limits the series."""
        forecasts, targets = [], []
        with self._running_on(data) as whole:
            model = whole if block < 0 else whole.block(block)
            for part in origins.split(data.batch_size):
                batch = data.at_origins(part, steps, block)
                forecasts.append(rollout(model, placed(batch, model)).float().cpu())
                targets.append(batch["targets"])
        return torch.cat(forecasts), torch.cat(targets)

    def align(self, data: SeriesDataModule, steps: int | None = None) -> Model:
        """Have ``data`` served as the model needs it, and give the model on its cells."""
        if self._aligned is None or self._aligned[0] is not data:
            data.align_to(self.state.signature, self.spec)
            check_can_move(self.model, data)
            self._aligned = data, AlignedModel(self.model, data.reader_of("test"))
        check_data(data, self.readout, steps, self.totals)
        return self._aligned[1](self.model)

    @contextmanager
    def _running_on(self, data: SeriesDataModule, steps: int | None = None) -> Iterator[Model]:
        was_training, device = self.model.training, self.model.scale.mean.device
        try:
            self.model.eval()
            model = self.align(data, steps)
            with torch.no_grad(), torch.autocast(device.type, self._autocast, bool(self._autocast)):
                yield model
        finally:
            self.model.train(was_training)


def placed(batch: Batch, model: Model) -> Batch:
    """``batch`` on the model's device, and in float32 or, for such a model, float64."""
    like = model.scale.mean
    return {key: x.to(like if x.is_floating_point() else like.device) for key, x in batch.items()}


def answer(model: Model, batch: Batch, through: Through) -> Tensor:
    """The forecast of a batch's targets: a rollout, if they reach past the model's horizon."""
    horizon = cast(Forecasting, model.readout).horizon
    steps = batch["targets"].shape[1] if "targets" in batch else horizon
    history = history_of(batch.get("history"))

    def call(values: Tensor, times: Tensor | None, covariates: Tensor | None) -> Tensor:
        if steps <= horizon:
            return model(values, times, covariates, history=history)
        return model.rollout(values, steps, times, covariates, history)

    return through(call, batch)


def rollout(model: Model, batch: Batch) -> Tensor:
    """The forecast of a batch's targets, however few or many steps they have."""
    context = batch["times"], batch.get("covariates"), history_of(batch.get("history"))
    return model.rollout(batch["values"], batch["targets"].shape[1], *context)


def check_data(
    data: SeriesDataModule,
    readout: Forecasting | None,
    steps: int | None,
    totals: Sequence[Sequence[str]],
) -> None:
    """Refuse data that cannot be forecast, or whose windows differ from those of ``readout``."""
    if not data.horizon:
        raise ValueError("A Forecaster needs a horizon of at least 1 in its data module.")
    data.refuse_doubts()
    if totals and data.info.runs:
        raise ValueError("model.totals is for one series in time, and the data has runs.")
    totals_of(totals, data.lattice, data.info.targets_axis)
    rows = (steps or data.horizon) * data.lattice.n_valid
    require_room(
        rows * _BYTES_PER_ROW,
        memory_limit(torch.device("cpu")),
        f"A forecast of {rows:,} rows",
        f"Lower --horizon or model.predict_horizon; the trained horizon is {data.horizon}.",
    )
    for name in ("input_len", "horizon") if readout is not None else ():
        if (given := getattr(data, name)) != (trained := getattr(readout, name)):
            raise ValueError(
                f"The data module's {name} is {given}, and the model's is {trained}. Set it "
                "back. To predict further ahead, set the Forecaster's predict_horizon."
            )


def check_ahead(state: ModelState, data: SeriesDataModule, steps: int | None) -> None:
    """Refuse data that lacks a known covariate in the steps to forecast."""
    if lacking := data.lacks_known(steps or data.leads):
        if state.version >= 3:
            raise ValueError(f"{lacking} If it is not known ahead, list it in `covariates`.")
        rank_zero_warn(f"{lacking} Until then it counts as unobserved.")


def warn_of_silent_series(model: Model, data: SeriesDataModule) -> None:
    """Name the series that get no forecast, and those whose forecast rests on little."""
    if (omitted := data.omitted_series()).any():
        rank_zero_warn(
            f"Left out of the forecast and of any total: {some_cells(data.lattice, omitted)} "
            "that have ended, or have no value in the data. To forecast those that it has, "
            "set data.stopped_series: forecast."
        )
    stopped, unseen = (cells & ~omitted for cells in data.silent_series())
    if stopped.any():
        start = "last observations" if model.features.scale == "history" else "mean in training"
        which = "One or more targets had no value" if len(data.info.targets) > 1 else None
        rank_zero_warn(
            f"{which or 'Nothing was observed'} in the last {data.least_len} steps for "
            f"{some_cells(data.lattice, stopped)}. They are forecast from their {start}. "
            "To leave out the cells that have stopped, set data.stopped_series: omit."
        )
    warn_of_unseen_series(model, data, unseen)


def warn_of_unseen_series(model: Model, data: SeriesDataModule, unseen: Tensor) -> None:
    """Name the cells with a target that was never observed, which ``unseen`` marks."""
    if unseen.any() and model.features.scale == "history":
        which = "one or more targets of " if len(data.info.targets) > 1 else ""
        rank_zero_warn(
            f"There is no history at all for {which}{some_cells(data.lattice, unseen)}. "
            "Their values are estimated from their neighbours on the lattice."
        )
