"""The task that trains one set of weights on lattices of every shape."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import pandas as pd
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from data_modules.modules.synthetic import Layout, SyntheticDataModule
from td_core.heads.seasonal.readout import LEVELS
from td_core.lattice import Lattice
from td_core.pipeline.model import reshaped
from td_lightning.evaluation.scores import Statistic
from td_lightning.factory.design import Design, Spec
from td_lightning.pretraining import objective
from td_lightning.pretraining.muon import Muon
from td_lightning.tasks.base import Batch, Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = 6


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

    def design(self, data: SyntheticDataModule) -> Design:
        """A model for one series. Each batch runs its weights on that batch's own sizes."""
        sizes = {"input_len": 512, "horizon": 16}
        return Design(
            encoder={"kind": "fold"},
            readout={"kind": "fold", **sizes, "quantiles": LEVELS, "mean": True},
            features={"scale": "history"},
            backbone={"kind": "folded", "d_model": 48, "mlp_ratio": 2},
        )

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
        """Add each series' ``unit``. One that has not varied yet has nothing to teach."""
        seasons = cast(Layout, batch["layout"]).seasons
        unit = objective.usual_error(batch["values"], seasons[0] if seasons else 1)
        return batch | {"unit": unit, "targets": batch["targets"].where(unit > 0, torch.nan)}

    def answer(self, batch: Batch) -> Tensor:
        """The quantiles and the mean, from the model's weights on the batch's layout."""
        layout = cast(Layout, batch["layout"])
        features = replace(
            self.model.features,
            past=tuple(f"past_{i}" for i in range(layout.past)),
            known=tuple(f"known_{i}" for i in range(layout.known)),
        )
        sizes = {"input_len": layout.input_len, "horizon": layout.horizon}
        lattice = Lattice(layout.shape, time=True)
        model = reshaped(self.model, lattice, features, layout.seasons, **sizes)
        return self._through(model, batch)

    def losses(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The pinball loss of the quantiles, and a little of the mean's squared error."""
        return objective.losses(prediction, batch["targets"], batch["unit"])

    def scores(
        self, prediction: Tensor, batch: Batch, data: SyntheticDataModule
    ) -> dict[str, Statistic]:
        """The share of the targets in the 80% interval."""
        low, high = (prediction[..., LEVELS.index(level)] for level in (0.1, 0.9))
        return {"coverage": ((low <= batch["targets"]) & (batch["targets"] <= high)).float()}

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Batch:
        """``index``, and the answer for the batch's first lattice."""
        return {"index": batch["index"], "prediction": self.answer(batch)[:1]}

    def predictions_table(self, outputs: Batch, datamodule: SyntheticDataModule) -> pd.DataFrame:
        """The forecast of one made-up lattice: a row per series and lead."""
        forecast = outputs["prediction"][0, :, :, 0].transpose(0, 1).float()
        steps = [range(len(forecast)), range(1, forecast.shape[1] + 1)]
        rows = pd.MultiIndex.from_product(steps, names=["series", "lead"])
        columns = [*(f"value_q{level}" for level in LEVELS), "value_mean"]
        return pd.DataFrame(forecast.flatten(0, 1).numpy(), rows, columns).reset_index()

    def picture(self, datamodule: SyntheticDataModule) -> "Figure":
        """The first series of some test batches, with the median and the 80% interval."""
        from td_lightning.outputs.plots.pictures import examples_picture

        examples, levels = [], [LEVELS.index(level) for level in (0.1, 0.5, 0.9)]
        for number in range(min(_PANELS, datamodule.size("test"))):
            batch = datamodule.batch("test", [number])
            with self.evaluating(), torch.no_grad():
                answer = self.answer(move_data_to_device(batch, self.device)).float().cpu()
            truth = torch.cat([batch["values"], batch["targets"]], 1)
            examples.append((truth[0, :, 0, 0], answer[0, :, 0, 0][:, levels]))
        return examples_picture(examples)
