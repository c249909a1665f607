"""A pretrained forecaster's weights, for other axes, columns and seasons."""

from collections.abc import Sequence
from typing import Any

import torch

from td_core.lattice import Lattice
from td_core.pipeline import weight_sharing
from td_core.pipeline.build import build_parts, specs_of
from td_core.pipeline.model import Model
from td_core.transforms.features import Features


def reshaped(
    model: Model, lattice: Lattice, features: Features, seasons: Sequence[int], **readout: Any
) -> Model:
    """A model with the parameters of ``model`` itself, and other axes, columns and seasons.

    ``readout`` gives that part's new options, such as ``input_len`` and ``horizon``.
    """
    backbone, encoder, head = specs_of(model.parts).values()
    encoder, head = encoder | {"seasons": list(seasons)}, head | readout
    weight = model.readout.norm.weight
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        twin = Model(*build_parts(backbone, encoder, head, features, lattice.with_time()))
        twin.to(weight.device, weight.dtype)
    weight_sharing.share_weights(model, twin)
    return twin.train(model.training)
