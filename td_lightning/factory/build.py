"""A new model for some data, from a design and perhaps trained weights, and its ``DataSpec``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from data_modules import LatticeDataModule, SeriesDataModule
from data_modules.batching.spec import DataSpec
from td_core.checkpoint import BUILTIN
from td_core.pipeline.model import Model
from td_lightning.factory import grids, weights
from td_lightning.factory.design import Design, Spec
from td_lightning.outputs.console import log
from td_lightning.training.resources import memory


def start_from(source: nn.Module, name: str, model: Model) -> list[str]:
    """Give ``model`` the weights of ``source`` that fit, say so, and return their names."""
    fates = weights.take_weights(source, model)
    if name in BUILTIN:
        log.info(f"Starting from {name}, the built-in forecaster.")
    else:
        log.info(f"Starting from {name}. {weights.describe_fates(fates)}")
    return [name for name, fate in fates.items() if fate == "kept"]


def data_spec(model: Model, data: LatticeDataModule) -> DataSpec:
    """How any ``model`` needs its data, now and whenever a checkpoint of it is loaded."""
    # The scale of a lone cell is its own, though no other cell's differs from it.
    alone = model.features.scale == "stored" and model.lattice.n_valid == 1
    movable = model.scale.is_shared and not alone
    return DataSpec(
        new_cells=data.new_cells_choice or ("keep" if movable else "error"),
        grid=model.grid,
        tiling=grids.tiling_of(model),
    )


def series_spec(model: Model, data: SeriesDataModule) -> DataSpec:
    """The same, with the windows and batches that the model was designed for."""
    return replace(
        data_spec(model, data),
        input_len=data.input_len,
        season=data.season,
        batch_size=data.batch_size,
        least_len=data.spec.least_len,
        caps=data.spec.caps,
        unroll=data.spec.unroll,
        cap_epochs=data.cap_epochs is not False,
        history=model.features.scale == "history",
        block_cells=model.features.block_cells,
    )


def check_size(
    design: Design,
    asked: Mapping[str, Spec],
    data: LatticeDataModule,
    limit: int,
    shards: int,
    slabs: int,
) -> None:
    """Refuse a model or a batch that is too large, having built it on the meta device only."""
    model: Any = memory.measured_model(lambda: design.assemble(asked, data), limit, shards)
    if data.spec.is_capped and data.batch_size == data.spec.batch_size:
        return  # The batches were sized for this model.
    if items := min(data.batch_size, data.size("train") * len(model.blocks)):
        item, cells = data.batch("train", [0]), model.blocks[0]
        model = model.to("meta") if len(model.blocks) == 1 else model.to("meta").block(0)
        inputs = [item.get(key) for key in ("values", "times", "covariates")]
        if len(cells) < data.lattice.n_valid:
            inputs = [x if x is None or x.ndim < 3 else x[..., cells, :] for x in inputs]
        # A rollout holds the activations of one horizon at a time.
        steps = item["values"].shape[1] + getattr(model.readout, "horizon", 0)
        inputs = [None if x is None else x[:, :steps] for x in inputs]
        inputs = [None if x is None else x.to("meta") for x in inputs]
        memory.check_batch(model, lambda: model(*inputs), items, limit * slabs)
