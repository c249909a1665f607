"""Forecasting the next steps of every series."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from data_modules import SeriesDataModule
from data_modules.wording import some_cells
from td_core.checks import positive
from td_core.heads.series_readouts import Forecasting
from td_lightning.design.parts import Design, Spec, series_features
from td_lightning.evaluation.scores import ERRORS, OF_QUANTILES, Comparison, Statistic, measure
from td_lightning.outputs.tables import series_table
from td_lightning.tasks.base import Batch
from td_lightning.tasks.holder import Freeze
from td_lightning.tasks.losses import Loss, LossSpec
from td_lightning.tasks.own_code import MetricsSpec
from td_lightning.tasks.series import SeriesTask, history_of, of_cells
from td_lightning.training.sizes import memory_limit, require_room

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

MAX_HORIZON = 100_000
_LONGEST_PATCH = 12
_BYTES_PER_ROW = 40  # of a forecast's table: its tensor, labels, stamp and value, at the least


class Forecaster(SeriesTask):
    """Forecasts ``horizon`` steps, and is scored beside the last value and the last season.

    Args:
        backbone: The ``model`` block of ``td_core.build``, less the lattice. With no ``kind``,
            options laid over the default model.
        encoder: Options laid over the default, time patches that divide the season.
        readout: Options laid over the ``forecast`` readout, or ``linear`` for a plain head.
        features: Any of ``calendar``, ``fill``, ``centre``, ``minimum`` and ``block_cells``.
        quantiles: Levels to forecast, such as ``[0.1, 0.9]``. The median is always added.
        loss: ``huber``, the default, ``mae`` or ``mse``; a mapping of ``kind``, ``delta`` and
            ``scale``; or a function or module of your own, as an object or by class path.
        predict_horizon: Steps for ``predict``; past the trained horizon it rolls the forecast out.
        lr: The peak learning rate.
        weight_decay: AdamW's decay, for matrices that declare none of their own.
        warmup_steps: By default a twentieth of the run, and at most 200.
        metrics: torchmetrics objects to log beside our scores, as objects or by class path.
        weights: A model file, a checkpoint or a run folder to start from.
        freeze: The parts not to train, such as ``[backbone]``; true is all that ``weights`` gave.
    """

    kind = "forecaster"
    predictions_name = "forecast.csv"

    def __init__(
        self,
        backbone: Spec | None = None,
        encoder: Spec | str | None = None,
        readout: Spec | str | None = None,
        features: Spec | None = None,
        quantiles: Sequence[float] = (),
        loss: LossSpec = None,
        predict_horizon: int | None = None,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        warmup_steps: int | None = None,
        *,
        metrics: MetricsSpec = None,
        weights: str | None = None,
        freeze: Freeze = False,
    ) -> None:
        shared = (backbone, encoder, readout, features, lr, weight_decay, warmup_steps)
        super().__init__(*shared, metrics=metrics, weights=weights, freeze=freeze)
        if not all(0 < level < 1 for level in quantiles):
            raise ValueError(f"quantiles must lie between 0 and 1, as in [0.1, 0.9]: {quantiles}.")
        if "quantiles" in self._asked["readout"]:
            raise ValueError("Give quantiles to the Forecaster itself, not to its readout.")
        self.quantiles = sorted({*quantiles, 0.5}) if quantiles else []
        if self.quantiles:
            self._asked["readout"]["quantiles"] = self.quantiles
        self.loss = Loss(loss, self.quantiles)
        self._own_loss = self.loss.own
        if predict_horizon is not None:
            positive(predict_horizon=predict_horizon)
            if predict_horizon > MAX_HORIZON:
                raise ValueError(
                    f"A forecast has at most {MAX_HORIZON:,} steps, not {predict_horizon:,}. "
                    "Lower --horizon or model.predict_horizon."
                )
        self.predict_horizon = predict_horizon

    def _restore(self, stored: dict[str, Any]) -> None:
        super()._restore(stored)
        if not self.quantiles and self._readout.quantiles:  # Unset, they are the checkpoint's.
            self.quantiles = list(self._readout.quantiles)
            self.loss = Loss(self.hparams.get("loss"), self.quantiles)
            self.hparams["quantiles"] = self.quantiles

    @property
    def _readout(self) -> Forecasting:
        return cast(Forecasting, self.model.readout)

    def design(self, data: SeriesDataModule) -> Design:
        """Time patches, and a head that starts from the seasonal forecast."""
        season = data.season if data.season <= data.input_len else 1
        longest = max(1, min(data.input_len // (4 if season > 1 else 8), _LONGEST_PATCH))
        patch = max(n for n in range(1, longest + 1) if season == 1 or season % n == 0)
        window = {"input_len": data.input_len, "horizon": data.horizon}
        for key in window.keys() & self._asked["readout"]:
            raise ValueError(f"readout.{key} follows from the data module; remove it.")
        return Design(
            encoder={"kind": "patch", "size": {"time": patch}},
            readout={"kind": "forecast", **window, "season": season},
            features={**series_features(data), "fill": "forward"},
        )

    def check(self, data: SeriesDataModule) -> None:
        """Refuse windows with no horizon, or of other lengths than the model's."""
        if not data.horizon:
            raise ValueError("A Forecaster needs a horizon of at least 1 in its data module.")
        rows = (self.predict_horizon or 0) * data.lattice.n_valid
        require_room(
            rows * _BYTES_PER_ROW,
            memory_limit(torch.device("cpu")),
            f"A forecast of {rows:,} rows",
            f"Lower --horizon or model.predict_horizon; the trained horizon is {data.horizon}.",
        )
        if not hasattr(self, "model"):
            return
        for name in ("input_len", "horizon"):
            given, trained = getattr(data, name), getattr(self._readout, name)
            if given != trained:
                raise ValueError(
                    f"The data module's {name} is {given}, and the model's is {trained}. Set it "
                    "back. To predict further ahead, set the Forecaster's predict_horizon."
                )

    def scores(
        self, prediction: Tensor, batch: Batch, data: SeriesDataModule
    ) -> dict[str, Statistic]:
        """Errors of the forecast and of both baselines; with quantiles, pinball and coverage."""
        targets, std = batch["targets"], of_cells(self._z_std, batch)
        ours = Comparison(self.point(prediction), targets, std, prediction, self.quantiles)
        scores = measure(ERRORS + OF_QUANTILES * bool(self.quantiles), ours)
        for baseline in ("last_value", "seasonal"):
            scores |= measure(ERRORS, Comparison(batch[baseline], targets, std), baseline)
        return scores

    def point(self, prediction: Tensor) -> Tensor:
        """One number for each target: with quantiles, the median."""
        return self._readout.point(prediction)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Batch:
        """``index``, ``start`` and ``prediction``, ``(B, steps, N, F, [quantiles])``."""
        self._warn_of_silent_series()
        if self.predict_horizon is None:
            return {**super().predict_step(batch), "start": batch["start"]}
        length = self._readout.input_len
        context = {
            key: torch.cat([batch[key][:, :length], later[None].to(batch[key])], 1)
            for key, later in self.data.future(self.predict_horizon).items()
        }
        history = history_of(batch.get("history"))
        forecast = self._running.rollout(
            batch["values"], self.predict_horizon, **context, history=history
        )
        return {"index": batch["index"], "start": batch["start"], "prediction": forecast}

    def _warn_of_silent_series(self) -> None:
        data = self.data
        stopped, unseen = (cells & ~data.omitted_series() for cells in data.silent_series())
        if stopped.any():
            start = "last observations" if self._by_history else "mean in training"
            which = "One or more targets had no value" if len(data.info.targets) > 1 else None
            rank_zero_warn(
                f"{which or 'Nothing was observed'} in the last {data.input_len} steps for "
                f"{some_cells(data.lattice, stopped)}. They are forecast from their {start}. "
                "To leave out the cells that have stopped, set data.stopped_series: omit."
            )
        self._warn_of_unseen_series(unseen)

    def predictions_table(self, outputs: Batch, datamodule: SeriesDataModule) -> "DataFrame":
        """A row per cell and future step. Quantiles follow their target, as ``units_q0.9``."""
        forecast = outputs["prediction"][-1]
        columns = {"": self._readout.point(forecast)}
        columns |= {f"_q{q}": forecast[..., i] for i, q in enumerate(self.quantiles) if q != 0.5}
        first = int(outputs["start"][-1]) + self._readout.input_len
        steps = torch.arange(first, first + len(forecast))
        return series_table(datamodule, steps, columns, datamodule.omitted_series())

    def picture(self, datamodule: SeriesDataModule) -> "Figure":
        """The last test window of the series that vary most in it."""
        from td_lightning.outputs.pictures import forecast_picture

        split, batch, forecast = self.examples(datamodule, 1)
        band = (forecast[0, ..., 0], forecast[0, ..., -1]) if self.quantiles else None
        point = self._readout.point(forecast)[0]
        return forecast_picture(datamodule, split, batch, point, band, self.quantiles)
