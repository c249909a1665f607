"""The task that trains one set of weights on lattices of every shape."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from data_modules.modules.synthetic import Layout, SyntheticDataModule
from td_core.heads.analog.encoder import AnalogEncoder
from td_core.heads.analog.readout import LEVELS
from td_core.heads.series_readouts import Forecasting
from td_core.lattice import Lattice
from td_core.pipeline.model import Model
from td_core.pipeline.reshaping import reshaped
from td_core.wrapping import wrapped
from td_lightning.evaluation.scores import Statistic
from td_lightning.factory.design import Design, Spec
from td_lightning.factory.pretrained import parts_like
from td_lightning.pretraining.objective import Yardsticks, losses
from td_lightning.tasks.base import Batch, Task
from td_lightning.training.optim.muon import Muon

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = 6
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ORDER = ["steps", "steps", "across", "steps", "across", "steps", "steps"]


class Pretrainer(Task[SyntheticDataModule]):
    """Trains a forecaster like the built-in one. Any table's ``weights`` can then name the run.

    Args:
        backbone: Options of the ``folded`` backbone, such as ``d_model`` and ``order``.
        lr: The peak learning rate.
        weight_decay: The decay of the matrices.
        warmup_steps: By default a twentieth of the run, and at most 200.
        weights: An earlier result to start from, such as ``builtin``.
    """

    kind = "pretrainer"
    data_class = SyntheticDataModule

    def __init__(
        self,
        backbone: Spec | None = None,
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        warmup_steps: int | None = None,
        *,
        weights: str | None = None,
    ) -> None:
        super().__init__(
            backbone, None, None, None, lr, weight_decay, warmup_steps, weights=weights
        )
        self._twins: dict[tuple[int, ...], Model] = {}

    def design(self, data: SyntheticDataModule) -> Design:
        """A model for one series. Each batch runs its weights on that batch's own sizes."""
        sizes = {"input_len": 512, "horizon": 16}
        layers = {"along_time": "attention", "order": _ORDER}
        return Design(
            encoder={"kind": "analog"},
            readout={"kind": "analog", **sizes, "quantiles": LEVELS, "mean": True},
            features={"scale": "history"},
            backbone={"kind": "folded", "d_model": 128, "mlp_ratio": 2} | layers,
        )

    def _design_for(self, source: nn.Module | None, data: SyntheticDataModule) -> Design:
        return parts_like(source, self.design(data))

    def check(self, data: SyntheticDataModule) -> None:
        """All made-up data can be served."""

    def _check_size(self, design: Design, data: SyntheticDataModule) -> None:
        """Batches differ in size, so none can stand for the rest."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Muon for the inner matrices, and AdamW for the rest."""
        last = self.model.readout.get_parameter("out.weight")
        matrices = [w for w in self.model.parameters() if w.ndim == 2 and w is not last]
        groups = super().configure_optimizers().param_groups
        keys = ("params", "own", "lr", "weight_decay")
        return Muon([{key: group[key] for key in keys} for group in groups], matrices)

    def pose(self, batch: Batch) -> Batch:
        """Add each series' yardsticks. One that has no unit has nothing to teach."""
        seasons = cast(Layout, batch["layout"]).seasons
        by = Yardsticks.of(batch["values"], seasons[0] if seasons else 1)
        return batch | by._asdict() | {"targets": batch["targets"].where(by.unit > 0, torch.nan)}

    def answer(self, batch: Batch) -> Tensor:
        """The quantiles and the mean on the batch's layout, before the floor at zero."""
        layout, values = cast(Layout, batch["layout"]), batch["values"]
        if not isinstance(self.model.encoder, AnalogEncoder):
            return self._through(self.model_for(layout), batch)
        # Building a model for each batch would take longer than a GPU's whole step.
        shape = tuple(layout.shape)  # A loader's workers hand tuples on as lists.
        twin = self._twins.get(shape)
        if twin is None or twin.scale.mean.device != values.device:
            twin = self._twins[shape] = self.model_for(layout)
        # cuDNN's attention would make a plan for each new shape.
        with sdpa_kernel(_ATTENTION_KERNELS):
            return wrapped(partial(self._forecast, twin, batch), twin.wrappers)(values)

    def _forecast(self, twin: Any, batch: Batch, values: Tensor) -> Tensor:
        layout = cast(Layout, batch["layout"])
        columns = batch.get("covariates"), layout.past, [0] * (layout.past + layout.known)
        context = twin.encoder.read(values, *columns, layout.seasons, layout.horizon)
        stream, encoded = twin.encoder.embed(context)
        y = twin.readout.train(self.training).forecast(twin.backbone(stream), encoded)
        y = context.scaling.centre[..., None] + context.scaling.scale[..., None] * y
        return y.unflatten(0, values[:, 0].shape).movedim(3, 1)

    def _floored_answer(self, batch: Batch) -> Tensor:
        return _yardsticks(self.pose(batch)).floored(self.answer(batch))

    def model_for(self, layout: Layout) -> Model:
        """The model's own weights, for batches of this ``layout``."""
        features = replace(
            self.model.features,
            past=tuple(f"past_{i}" for i in range(layout.past)),
            known=tuple(f"known_{i}" for i in range(layout.known)),
        )
        sizes = {"input_len": layout.input_len, "horizon": layout.horizon}
        lattice = Lattice(layout.shape, time=True)
        return reshaped(self.model, lattice, features, layout.seasons, **sizes)

    @property
    def levels(self) -> tuple[float, ...]:
        """Those of the quantiles in an answer."""
        return cast(Forecasting, self.model.readout).quantiles

    def losses(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The pinball loss of the quantiles, and a little of the mean's squared error."""
        return losses(prediction, batch["targets"], self.levels, _yardsticks(batch))

    def scores(
        self, prediction: Tensor, batch: Batch, data: SyntheticDataModule
    ) -> dict[str, Statistic]:
        """The share of the targets in the 80% interval."""
        prediction = _yardsticks(batch).floored(prediction)
        low, high = (prediction[..., self.levels.index(level)] for level in (0.1, 0.9))
        return {"coverage": ((low <= batch["targets"]) & (batch["targets"] <= high)).float()}

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Batch:
        """``index``, and the answer for the batch's first lattice."""
        return {"index": batch["index"], "prediction": self._floored_answer(batch)[:1]}

    def predictions_table(self, outputs: Batch, datamodule: SyntheticDataModule) -> pd.DataFrame:
        """The forecast of one made-up lattice: a row per series and lead."""
        forecast = outputs["prediction"][0, :, :, 0].transpose(0, 1).float()
        steps = [range(len(forecast)), range(1, forecast.shape[1] + 1)]
        rows = pd.MultiIndex.from_product(steps, names=["series", "lead"])
        columns = [*(f"value_q{level}" for level in self.levels), "value_mean"]
        return pd.DataFrame(forecast.flatten(0, 1).numpy(), rows, columns).reset_index()

    def picture(self, datamodule: SyntheticDataModule) -> "Figure":
        """The first series of some test batches, with the median and the 80% interval."""
        from td_lightning.outputs.plots.pictures import examples_picture

        examples, levels = [], [self.levels.index(level) for level in (0.1, 0.5, 0.9)]
        for number in range(min(_PANELS, datamodule.size("test"))):
            batch = datamodule.batch("test", [number])
            with self.evaluating(), torch.no_grad():
                answer = self._floored_answer(move_data_to_device(batch, self.device)).float().cpu()
            truth = torch.cat([batch["values"], batch["targets"]], 1)
            examples.append((truth[0, :, 0, 0], answer[0, :, 0, 0][:, levels]))
        return examples_picture(examples)


def _yardsticks(batch: Batch) -> Yardsticks:
    return Yardsticks(batch["unit"], batch["spread"], batch["rests"])
