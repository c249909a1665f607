"""A whole model on a lattice that is split over a process group."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

import torch
import torch.distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from td_core.heads.change import ChangeReadout
from td_core.heads.encoders import LinearEncoder, PatchEncoder
from td_core.heads.readouts import CellReadout, PoolReadout
from td_core.heads.series_readouts import ForecastReadout, ImputeReadout, LinearForecastReadout
from td_core.heads.stem import ConvEncoder
from td_core.lattice import Lattice
from td_core.parallel.backbone import SplitBackbone, TooSmall
from td_core.parallel.exchange import Exchange, from_each_rank, summed
from td_core.pipeline import weight_sharing
from td_core.pipeline.model import Model
from td_core.pipeline.validation import Inputs

# What reads one patch at a time, or is known to `_Share`. Any other part may declare `is_local`.
_ENCODERS = (LinearEncoder, PatchEncoder, ConvEncoder)
_READOUTS = (CellReadout, PoolReadout, ChangeReadout, ImputeReadout)
_FORECASTS = (ForecastReadout, LinearForecastReadout)


class SplitModel(Model):
    """``model``, with every rank of ``group`` computing one slab, from the encoder to the readout.

    All ranks call it together, on the same whole input, and get the whole answer. A weight's
    gradient is the sum of theirs. Build it once ``model`` is on its device.
    """

    def __init__(self, model: Model, group: ProcessGroup | None = None) -> None:
        for part in (model.encoder, model.readout):
            known = type(part) in (*_ENCODERS, *_READOUTS, *_FORECASTS)
            if not (known or getattr(part, "is_local", False)):
                raise ValueError(
                    f"{type(part).__name__} may read the whole lattice, so it cannot be split. "
                    "Choose another, or if it reads one patch at a time, declare is_local = True."
                )
        if len(model.blocks) > 1 or model.features.crop:
            raise ValueError(
                "This model runs its lattice in crops or blocks, so there is nothing to split. Set "
                "features.crop and features.block_cells to null."
            )
        super().__init__(*model.parts)
        self.group = group or cast(ProcessGroup, torch.distributed.group.WORLD)
        vars(self)["whole"] = model
        if hasattr(model, "output_scale"):
            self.output_scale = model.output_scale
        if self._scales_by_history:
            self.lines = model.lines
        self.follow()

    whole: Model

    def follow(self) -> "SplitModel":
        """Take the model's mode and calibration, as they are now."""
        self.training, self.calibration = self.whole.training, self.whole.calibration
        return self

    def train(self, mode: bool = True) -> "SplitModel":
        """Set the mode of the model itself."""
        self.whole.train(mode)
        return self.follow()

    @cached_property
    def _held(self) -> list["_Share"]:  # In a list, it is no submodule.
        with torch.inference_mode(False), torch.device("cpu"):
            return [_Share(self.whole, self.group)]

    @property
    def share(self) -> "_Share":
        """For training: the model of this rank's ``cells``, which takes and gives those alone."""
        return self._held[0].following()

    def _sized(self, lattice: Lattice) -> Model:
        twin = self.whole._sized(lattice)
        if "split" not in vars(twin):
            vars(twin)["split"] = SplitModel(twin, self.group)
        return vars(twin)["split"].follow()

    def _answer_at_once(self, inputs: Inputs, leads: int) -> Tensor:
        try:
            share = self.share
        except TooSmall:
            if not self.features.padded:
                raise
            return self.whole._answer_at_once(inputs, leads)  # Each rank runs so thin a sample.
        y = share._compute(inputs.cells(share.cells))
        return y if self.readout.answers == "sample" else share.gather(y, 1 + self.lattice.time)


class _Share(Model):
    """One rank's slab of ``whole``, with its weights."""

    def __init__(self, whole: Model, group: ProcessGroup) -> None:
        split, rank = SplitBackbone(whole.backbone, group), group.rank()  # type: ignore[arg-type]
        patch = whole.readout.patches.size.get(split.slabs.axis, 1)
        cut = split.slabs.on(whole.lattice, patch)
        slab, device = cut.of(rank, least=patch), whole.scale.mean.device
        super().__init__(*weight_sharing.parts_on(whole.parts, slab.lattice))
        weight_sharing.share_weights(whole, self.to(device))
        self.cells, self.group, self._cut = slab.cells, group, cut
        self.inputs.over_slabs = self.readout.over_slabs = partial(summed, group=group)
        self._others: dict[str, Any] = {"whole": whole, "split": split}
        if isinstance(whole.encoder, ConvEncoder):
            halo = math.ceil(whole.encoder.reach(cut.axis) / patch)
            wide = cut.of(rank, halo * patch)
            self._others |= {
                "stem": whole._twin(wide.lattice),
                "wide": wide.cells,
                "fetch": Exchange(cut.cells(), cut.cells(halo * patch), group).to(device),
                "own": split.slabs.own_in(split.slabs.of(rank, halo), rank).to(device),
            }

    def _prepare_for_padding(self) -> None:
        """The whole model has, and a slab that ends in part of a patch is not dense."""

    def following(self) -> "_Share":
        whole, others = self._others["whole"], self._others
        if "stem" in others:
            whole._lent(others["stem"], others["wide"])
        whole._lent(self, self.cells)
        return self

    def gather(self, y: Tensor, dim: int) -> Tensor:
        """All the ranks' cells."""
        if "gather" not in self._others:
            every = [torch.arange(self._cut.lattice.n_valid)] * self.group.size()
            with torch.inference_mode(False):
                self._others["gather"] = Exchange(self._cut.cells(), every, self.group).to(y.device)
        return self._others["gather"](y, dim)

    def _own_cells(self, values: Tensor) -> Tensor:
        coords = self._cut.lattice.coords[self.cells].to(values.device)
        seen = ~values.isnan().all(-1, keepdim=True)
        last = from_each_rank((seen * coords).amax(1), self.group).amax(0)
        return self.lattice.scatter((coords <= last[:, None]).all(-1, keepdim=True))[..., 0]

    def _encoded(self, channels: Tensor, inside: Tensor | None) -> Tensor:
        if "stem" not in self._others:
            return super()._encoded(channels, inside)
        stem, fetch = self._others["stem"], self._others["fetch"]
        if inside is not None:
            inside = stem.lattice.scatter(fetch(self.lattice.gather(inside[..., None])))[..., 0]
        return stem.encoder(fetch(channels), inside).index_select(-2, self._others["own"])

    def _compute(
        self, inputs: Inputs, backbone: Callable[[Tensor], Tensor] | None = None, leads: int = 0
    ) -> Tensor:
        return super()._compute(inputs, self._others["split"], leads)
