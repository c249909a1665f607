"""A trained model on the cells of other data, which may have new ones or another resolution."""

from typing import Any

import torch
from torch import Tensor

from data_modules.reading.reader import Reader
from data_modules.reading.weights import cell_weights
from td_core.pipeline.model import Model
from td_lightning.factory import static


class AlignedModel:
    """Runs a model on the cells that ``reader`` serves. A model that cannot move is refused."""

    def __init__(self, model: Model, reader: Reader) -> None:
        self.reader = reader
        self._moved: Model | None = None
        self._weights: Tensor | None = None
        static.warn_of_new_words(reader.info.static, model.features)
        self.forget()
        self(model)

    def forget(self) -> None:
        """Move the model anew at its next use, as the moved one copies its stored scales."""
        self._made_for: Any = None

    def __call__(self, model: Model) -> Model:
        """``model`` on those cells. The two share their weights, their mode and calibration."""
        weight, lattice = model.readout.norm.weight, self.reader.lattice
        if self._made_for != (key := (id(model), weight.device, weight.dtype)):
            given = static.encoded(self.reader.info.static, model.features)
            same = lattice == model.lattice and given is None
            self._moved = None if same else model.sharing_weights_on(lattice, given)
            self._made_for = key
        if self._moved is None:
            return model
        if self._moved.training != model.training:
            self._moved.train(model.training)
        self._moved.calibration = model.calibration
        return self._moved

    def cell_weights(self, name: str, device: torch.device) -> Tensor:
        """``(N, 1)``. They are read at first use, as data to predict for needs none."""
        with torch.inference_mode(False):  # A fit may follow an evaluation.
            if self._weights is None:
                self._weights = cell_weights(self.reader, name)[:, None]
            self._weights = self._weights.to(device)
        return self._weights
