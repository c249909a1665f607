"""A whole model: scaling, an encoder, a backbone and a readout."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from td_core.checks import positive
from td_core.heads.encoders import LinearEncoder
from td_core.heads.pretrained import PretrainedEncoder
from td_core.heads.readouts import Readout
from td_core.heads.series_readouts import Forecasting, ImputeReadout
from td_core.lattice import Lattice
from td_core.lattice.matching import find_cells
from td_core.lattice.padding import sizes_of
from td_core.lattice.partition import box_of, cut_into_blocks, cut_into_tiles, lines_of
from td_core.models.folded import Folded
from td_core.models.stepping import State, part_of
from td_core.pipeline import any_size, mirroring, streaming, weight_sharing
from td_core.pipeline.activation_checkpoint import recomputed
from td_core.pipeline.build import Parts
from td_core.pipeline.exported_blocks import exported_blocks, untraced
from td_core.pipeline.postprocess import Calibration, finished, from_neighbours
from td_core.pipeline.validation import Checker, Inputs
from td_core.transforms.channels import Channels, whole_history
from td_core.transforms.clock import ClockChange
from td_core.transforms.features import Features
from td_core.transforms.scalers import History, Scale
from td_core.wrapping import Call, wrapped

_BLOCKS_KEPT = 256  # Past this many, a block's model is built anew at each use.
_SIZES_KEPT = 64


class Model(nn.Module):
    """A model that takes data in its own units and answers in them. ``td_core.build`` makes one.

    With ``features.scale: history``, the window is all that it knows of a series unless you pass
    ``history``, as `td predict` does. ``scale`` and ``output_scale`` stay in at least float32,
    whatever the model is cast to. A model that reads the calendar runs without ``times``, and
    warns. In evaluation mode it refuses times in units finer than seconds.

    Answers per cell are causal, except with ``centre``, ``scale: history`` or
    ``fill: interpolate``, and within a time patch. A model whose answers are causal can ``prefill``
    and ``step``, and any other says why it cannot.

    ```python
    import torch

    import td_core as td

    shops = td.Lattice((2,), names=("shop",), labels={"shop": ["north", "south"]}, time=True)
    model = td.build({
        "model": {"kind": "gru", "d_model": 8, "lattice": shops},
        "readout": {"kind": "forecast", "input_len": 14, "horizon": 7},
        "features": {"scale": "history", "centre": True},
    })
    more = td.Lattice((3,), names=("shop",), labels={"shop": ["east", "north", "south"]})
    sales = torch.rand(1, 100, 3, 1)
    assert model.on(more)(sales[:, -14:], history=sales[:, :-14]).shape == (1, 7, 3, 1)
    ```

    Attributes:
        lattice: The data's lattice. With patches, ``backbone.lattice`` is coarser.
        features: The names of the columns that go in and come out.
        scale: ``scale.set(mean, std)`` gives the statistics of the values, then the covariates.
        output_scale: The same for the outputs, unless the readout answers in the values.
        blocks: The packed cells of each block. Each block is run by itself.
        tiles: With ``features.crop``, the same blocks as crops, which overlap.
        calibration: What corrects a forecast's quantiles and mean in evaluation mode, if anything.
    """

    lines: Tensor

    def __init__(
        self, inputs: Channels, encoder: nn.Module, backbone: nn.Module, readout: Readout
    ) -> None:
        super().__init__()
        self.inputs, self.encoder, self.backbone, self.readout = inputs, encoder, backbone, readout
        self.features: Features = inputs.features
        self.lattice = readout.patches.lattice
        self._prepare_for_padding()
        if readout.answers in ("sample", "cells"):
            rows = self.lattice.n_valid if readout.answers == "cells" else 1
            self.output_scale = Scale(rows, self.features.n_outputs)
        if self._scales_by_history:
            self.register_buffer("lines", lines_of(self.lattice), persistent=False)
        crop, overlap = self.features.crop or {}, self.features.overlap
        self.tiles = cut_into_tiles(self.lattice, crop, overlap, readout.patches.size)
        self.blocks = [tile.cells for tile in self.tiles]
        self.blocks = self.blocks or cut_into_blocks(self.lattice, self.features.block_cells)
        self.calibration: Calibration | None = None
        self._block_models: dict[int | Lattice, Model] = {}
        self._sized_models: dict[Lattice, Model] = {}
        self.wrappers: list[Call] = []

    def _prepare_for_padding(self) -> None:
        if self.features.padded:
            any_size.prepare(self.parts)

    @property
    def scale(self) -> Scale:
        """The statistics by which the values and covariates are standardised."""
        return self.inputs.scale

    @property
    def grid(self) -> tuple[str, ...]:
        """The axes whose positions are coordinates, along which it can change resolution."""
        return tuple(getattr(self.encoder, "grid", ()))

    @property
    def parts(self) -> Parts:
        """The four modules."""
        return Parts(self.inputs, self.encoder, self.backbone, self.readout)

    def forward(
        self,
        values: Tensor,
        times: Tensor | None = None,
        covariates: Tensor | None = None,
        history: Tensor | History | None = None,
    ) -> Tensor:
        """The readout's answer, dense or packed as ``values`` is, and zero at absent cells.

        Args:
            values: ``(B, [T], *shape, F)`` or ``(B, [T], n_valid, F)``; NaN where unobserved. With
                ``features.padded``, the dense form may have any shape.
            times: ``(B, T)`` or ``(T,)`` int64 seconds since 1970. A forecast's steps may follow.
            covariates: Laid out as ``values``. A forecast needs ``T + horizon`` steps of those
                known ahead, and reads only ``T`` steps of the others.
            history: Any number of the steps before ``values``, laid out alike, for a model that
                scales each series by its history. The covariates may follow on the last axis.
        """
        if self.features.padded and times is covariates is history is None:
            return self._at_any_size(values)
        horizon = self.readout.horizon if isinstance(self.readout, Forecasting) else 0
        checked = self._checked(values, times, covariates, history, horizon)
        return self._in_form_of(values, self._answer(checked))

    def _at_any_size(self, values: Tensor) -> Tensor:
        lattice, per_cell = self.lattice, self.readout.answers == "cells"
        if not isinstance(values, Tensor) or values.ndim != 2 + lattice.rank:
            packed = self._checked(values, None, None, None, 0).values
            y = self._at_any_size(packed.unflatten(1, lattice.shape))
            return y.flatten(1, -2) if per_cell else y
        if self.features.crop and not self.training and not values.is_meta:
            if torch.compiler.is_compiling():
                raise ValueError(
                    "Where its tiles lie depends on each sample's size: run it as it is."
                )
            if len(values) > 1:
                return torch.cat([self._at_any_size(sample) for sample in values.split(1)])
        shape = list(values.shape[1:-1])
        if self._reads_values and values.numel():
            shape = sizes_of(~values.isnan().all(-1)).amax(0).tolist()
        model = self
        if tuple(shape) != lattice.shape:
            patch = self.readout.patches.size
            if self.features.crop:  # More padding would move the tiles.
                shape = [
                    max(n, patch.get(axis, 1)) for axis, n in zip(lattice.names, shape, strict=True)
                ]
            else:
                shape = any_size.rounded(shape, patch, lattice.names)
            model = self._sized(Lattice(shape, lattice.names))

        def run(packed: Tensor) -> Tensor:
            return model._answer(model._checked(packed, None, None, None, 0))

        return any_size.answer_at(run, values, shape, per_cell)

    def _sized(self, lattice: Lattice) -> "Model":
        """This model on a dense lattice of other sizes. The latest ones are kept."""
        twin = self._sized_models.pop(lattice, None) or self.sharing_weights_on(lattice)
        self._sized_models[lattice] = twin
        if len(self._sized_models) > _SIZES_KEPT:
            del self._sized_models[next(iter(self._sized_models))]
        weight_sharing.follow(self, twin, torch.zeros(lattice.n_valid, dtype=torch.long))
        return twin

    def prefill(
        self, values: Tensor, times: Tensor | None = None, covariates: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """``forward`` over a whole history, and the state from which ``step`` continues."""
        y, state = self._advance(values, times, covariates, None)
        return self._in_form_of(values, y), state

    def step(
        self,
        values: Tensor,
        state: State | None = None,
        times: Tensor | None = None,
        covariates: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Advance one time step: the arguments are ``forward``'s without their time axis.

        The model must answer per cell and step, from the past alone; any other says why it cannot.
        The state is a flat dict of tensors, and the one passed in is left as it was.
        """
        values, times, covariates = map(streaming.with_time_axis, (values, times, covariates))
        y, state = self._advance(values, times, covariates, state)
        return self._in_form_of(values, y)[:, 0], state

    def _advance(
        self, values: Tensor, times: Tensor | None, covariates: Tensor | None, state: State | None
    ) -> tuple[Tensor, State]:
        streaming.require_causal(self.parts)
        inputs = self._checked(values, times, covariates, None, 0)
        if len(self.blocks) == 1:
            return streaming.advance(self.parts, self._compute, inputs, state)
        answers, after = [], State()
        for i, cells in enumerate(self.blocks):
            block, prefix = self.block(i), f"block {i}: "
            own = None if state is None else part_of(state, prefix)
            y, own = streaming.advance(block.parts, block._compute, inputs.cells(cells), own)
            answers.append(y)
            after |= {prefix + key: tensor for key, tensor in own.items()}
        return self._joined(answers), after

    def rollout(
        self,
        values: Tensor,
        steps: int,
        times: Tensor | None = None,
        covariates: Tensor | None = None,
        history: Tensor | History | None = None,
    ) -> Tensor:
        """A forecast of any number of ``steps``, made by feeding forecasts back as observations.

        ``times`` and ``covariates`` cover the window and then the ``steps``. The median is fed back
        for the quantiles, and the mean for the mean. Past the trained horizon the intervals are
        too narrow, unless the model has a ``calibration``. In training mode, backward recomputes
        one forecast's activations at a time. ``builtin-2`` feeds nothing back for the first 1,024
        steps, whatever its horizon.
        """
        readout = self.readout
        if not isinstance(readout, Forecasting):
            raise ValueError("Only a model with the forecast readout can be rolled out.")
        positive(steps=steps)
        window, times, covariates, older = self._checked(values, times, covariates, history, steps)
        length, horizon = readout.input_len, readout.pass_for(steps)
        if times is not None and times.shape[1] == length and steps > readout.horizon:
            raise ValueError(f"times must cover the window and all {steps} steps after it.")
        if length == 1 and older is None and self._scales_by_history:
            warnings.warn(
                "This model scales each series by its past, and one step has none, so the forecast "
                "stays at that step. Pass history, or train with data.scaling: feature.",
                stacklevel=2,
            )
        if covariates is not None:
            missing = length + steps + horizon - covariates.shape[1]
            covariates = F.pad(covariates, (0, 0, 0, 0, 0, missing), value=torch.nan)
            covariates[:, length:, :, : len(self.features.past)] = torch.nan
        inputs = Inputs(window, times, covariates, older)
        y = self._rolled(inputs, steps, readout, readout.point)
        if readout.mean and steps > horizon:
            mean = readout.mean_of(self._rolled(inputs, steps, readout, readout.mean_of))
            y = readout.joined(y[..., : readout.n_levels], mean)
        return self._in_form_of(values, y)

    def _rolled(
        self, inputs: Inputs, steps: int, readout: Forecasting, fed: Callable[[Tensor], Tensor]
    ) -> Tensor:
        window, times, covariates, older = inputs
        length, horizon = readout.input_len, readout.pass_for(steps)
        parts: list[Tensor] = []
        for start in range(0, steps, horizon):
            span = slice(start, start + length + horizon)
            when, others = (None if x is None else x[:, span] for x in (times, covariates))
            given = Inputs(window, when, others, older)
            if self.training and steps > horizon and torch.is_grad_enabled():
                parts.append(recomputed(self, partial(self._answer, leads=horizon), given))
            else:
                parts.append(self._answer(given, parts, horizon))
            left, window = torch.cat([window, fed(parts[-1])], 1).split([horizon, length], 1)
            if self._scales_by_history:
                left = left if others is None else torch.cat([left, others[:, :horizon]], -1)
                older = whole_history(left, older)
        return torch.cat(parts, 1)[:, :steps]

    def on(self, lattice: Lattice, static: Tensor | None = None) -> "Model":
        """A copy of this model, with the same weights, for other labels and sizes of its axes.

        A known label keeps its vector, and a new one gets the default. Along the axes of ``grid``,
        cells are placed by their coordinates, and a state-space step follows their spacing.

        Args:
            lattice: The new cells.
            static: Their static covariates, ``(n_valid, S)``. Where this is NaN or not given, a
                known cell keeps its own.
        """
        return copy.deepcopy(self.sharing_weights_on(lattice, static))

    def sharing_weights_on(self, lattice: Lattice, static: Tensor | None = None) -> "Model":
        """``on``, but with this model's own parameters, so that training it trains this one."""
        lattice = lattice.with_time(self.lattice.time)
        cells = find_cells(self.lattice, lattice)
        scales = (self.scale, getattr(self, "output_scale", self.scale))
        if (cells < 0).any() and not all(scale.is_shared for scale in scales):
            raise ValueError(
                "This model stores a scale for each cell, and has none for the lattice's "
                f"{int((cells < 0).sum()):,} new one(s). Leave them out with data.new_cells: drop, "
                "or fit with this model as model.weights. A series' model needs no stored scale if "
                "it is trained with data.scaling unset."
            )
        twin = self._twin(lattice, weight_sharing.step_scales_on(self.parts, lattice))
        with torch.inference_mode(False):
            weight_sharing.follow(self, twin, cells)
            if static is not None:
                twin.set_static(static)
        return twin

    def set_static(self, static: Tensor) -> None:
        """Take the cells' ``(n_valid, S)`` static covariates. NaN leaves a value as it is."""
        shape = (self.lattice.n_valid, len(self.features.static))
        if not self.features.static or tuple(static.shape) != shape:
            raise ValueError(
                f"This model has the static covariates {list(self.features.static)}, so static "
                f"must have the shape {shape}, not {tuple(static.shape)}."
            )
        held = self.inputs.static.values
        self.inputs.static.values = torch.where(
            static.isnan().to(held.device), held, static.to(held)
        )

    def block(self, number: int) -> "Model":
        """The model of one of ``blocks``, with this model's own parameters."""
        cells, twin = self.blocks[number], self._block_models.get(number)
        if twin is None:
            if self.tiles:
                box = self.tiles[number].lattice
            else:
                box = box_of(self.lattice.coords[cells], self.lattice)
            twin = self._block_models.get(box) or self._twin(box)
            # Tiles of the same shape share one model, and so do blocks with no vectors for labels.
            shared = self.tiles or not hasattr(self.encoder, "rows")
            if len(self._block_models) < _BLOCKS_KEPT:
                self._block_models[box if shared else number] = twin
        return self._lent(twin, cells)

    def _lent(self, twin: "Model", cells: Tensor) -> "Model":
        if isinstance(twin.encoder, LinearEncoder) and isinstance(self.encoder, LinearEncoder):
            twin.encoder.keep_positions(self.encoder, cells)
        weight_sharing.follow(self, twin, cells)
        twin.calibration = self.calibration
        return twin

    def _twin(self, lattice: Lattice, step_scale: Mapping[str, float] | None = None) -> "Model":
        parts = weight_sharing.parts_on(self.parts, lattice, step_scale)
        with torch.inference_mode(False):
            twin = type(self)(*parts).to(self.scale.mean.device)
        weight_sharing.share_weights(self, twin)
        twin.calibration = self.calibration
        return twin

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._block_models.clear()  # Their indices would stay on the old device.
        self._sized_models.clear()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_block_models": {}, "_sized_models": {}}

    @property
    def _scales_by_history(self) -> bool:
        return self.features.scale == "history"

    def _answer(self, inputs: Inputs, earlier: Sequence[Tensor] = (), leads: int = 0) -> Tensor:
        (values, times, covariates, history), step = inputs, self.features.clock_step
        if step and times is not None and isinstance(self.readout, Forecasting):
            change = ClockChange.of(times, values.shape[1], step)
            covariates = None if covariates is None else change.lined_up(covariates)
            lined_up = Inputs(change.lined_up(values), change.times(times), covariates, history)
            y = change.undone(self._answer_by_block(lined_up, leads))
        elif self.features.mirror and not self.training:
            answer = partial(self._answer_by_block, leads=0)
            per_cell = self.readout.answers != "sample"
            y = mirroring.mean_answer(answer, inputs, self.features, self.lattice, per_cell)
        else:
            y = self._answer_by_block(inputs, leads)
        if self.training or self.readout.answers != "values":
            return y
        past = whole_history(inputs.values, inputs.history)
        known = past.count > 0
        if isinstance(self.readout, Forecasting):
            floored = None
            if self.features.floor_at_zero:
                # Two negative values in a row are no stray return, if they are the latest.
                sinking = (inputs.values[:, -2:] < 0).all(1)
                floored = known & (past.negativity <= 0) & (past.mean >= 0) & ~sinking
            y = finished(y, self.readout, floored, self.calibration, earlier)
        if self._scales_by_history and (not self._reads_values or not known.all()):
            y = from_neighbours(y, known, self.lines)
        return y

    def _answer_by_block(self, inputs: Inputs, leads: int) -> Tensor:
        if len(self.blocks) == 1:
            return self._answer_at_once(inputs, leads)
        if torch.compiler.is_exporting():
            return self._exported_answer(inputs, leads)
        return self._joined(
            self.block(i)._answer_at_once(inputs.cells(cells), leads)
            for i, cells in enumerate(self.blocks)
        )

    def _exported_answer(self, inputs: Inputs, leads: int) -> Tensor:
        """Block by block, with models that are built outside the graph and are not kept."""
        can_join = isinstance(self.backbone, Folded) and isinstance(self.encoder, PretrainedEncoder)
        parts = untraced(exported_blocks, self.lattice, self.blocks, self.tiles, can_join)
        answers = [
            self._lent(untraced(self._twin, box), cells)._answer_at_once(inputs.cells(cells), leads)
            for box, cells in parts
        ]
        return self._joined(answers, [cells for _, cells in parts])

    def _joined(self, answers: Iterable[Tensor], blocks: list[Tensor] | None = None) -> Tensor:
        """The blocks' answers side by side, or the weighted mean of the tiles', one at a time."""
        axis, y = 1 + self.lattice.time, None
        if not self.tiles:
            y = torch.cat(list(answers), axis)
            return y.index_select(axis, torch.cat(blocks or self.blocks).argsort().to(y.device))
        for tile, answer in zip(self.tiles, answers, strict=True):
            own = answer.movedim(axis, -1)
            y = own.new_zeros(*own.shape[:-1], self.lattice.n_valid) if y is None else y
            # A running mean leaves alone what the tiles agree on, such as an observation.
            cells = tile.cells.to(y.device)
            y.index_add_(-1, cells, (own - y[..., cells]) * tile.shares.to(y))
        assert y is not None
        return y.movedim(-1, axis)

    def _answer_at_once(self, inputs: Inputs, leads: int) -> Tensor:
        """``leads`` are those to forecast, if not as many as the readout's horizon."""
        longer = leads > getattr(self.readout, "horizon", 0)
        compute = partial(self._compute, leads=leads) if longer else self._compute
        return wrapped(compute, self.wrappers)(inputs)

    def _compute(
        self, inputs: Inputs, backbone: Callable[[Tensor], Tensor] | None = None, leads: int = 0
    ) -> Tensor:
        values, readout = inputs.values, self.readout
        channels, window = self.inputs(*inputs)
        channels = channels.to(readout.norm.weight.dtype)
        inside = self._own_cells(values) if self.features.padded else None
        options = any_size.for_backbone(self.parts, values, inside)
        if getattr(self.encoder, "reads_window", False):
            stream, window = self.encoder(
                channels, window, inputs.covariates, leads or readout.horizon
            )
        else:
            stream = self._encoded(channels, inside)
        mix: Any = self.backbone if backbone is None else backbone
        folded = self.lattice.time and getattr(self.backbone, "time", True) is False
        y = readout(mix(stream[:, 0])[:, None] if folded else mix(stream, **options), window)
        if readout.answers != "values":
            y = self.output_scale.mean + self.output_scale.std * y
        else:
            spread = (...,) if y.ndim == values.ndim else (..., None)  # over the quantiles
            if self._scales_by_history and isinstance(readout, Forecasting):
                # Nothing in an empty window says where a series is going, so it stays where it is.
                y = (
                    y
                    - torch.where(window.observed.any(1, keepdim=True), 0, readout.point(y))[spread]
                )
            y = window.offset[spread] + window.factor[spread] * y
        if self.features.minimum is not None and not self.training:
            y = y.clamp(self.features.minimum)
        if isinstance(readout, ImputeReadout):
            y = torch.where(window.observed, values, y)
        return y

    def _own_cells(self, values: Tensor) -> Tensor | None:
        return any_size.own_cells(self.lattice.scatter(values))

    def _encoded(self, channels: Tensor, inside: Tensor | None) -> Tensor:
        told = inside is not None and isinstance(self.encoder, LinearEncoder)
        return self.encoder(channels, inside) if told else self.encoder(channels)

    @property
    def _reads_values(self) -> bool:
        """Whether to look at values on the host. Training would wait for a GPU at every step."""
        return not (self.training or torch.compiler.is_compiling() or self.scale.mean.is_meta)

    @property
    def _checker(self) -> Checker:
        return Checker(self.lattice, self.features, self.scale.mean.dtype, self._reads_values)

    def _checked(
        self,
        values: Tensor,
        times: Tensor | None,
        covariates: Tensor | None,
        history: Tensor | History | None,
        ahead: int,
    ) -> Inputs:
        check = self._checker
        values = check.packed("values", values, self.features.n_values)
        batch, length = values.shape[:2]
        if isinstance(self.readout, Forecasting) and length != self.readout.input_len:
            raise ValueError(
                f"Axis 'time' of values has {length} steps, and this model reads "
                f"{self.readout.input_len}. Pass the latest ones, padded in front with NaN."
            )
        lengths = (length + ahead, length) if ahead else (length,)
        times = check.times(times, batch, lengths)
        covariates = check.covariates(covariates, batch, lengths)
        return Inputs(values, times, covariates, check.history(history, batch))

    def _in_form_of(self, values: Tensor, y: Tensor) -> Tensor:
        if self._checker.is_packed(values) or self.readout.answers == "sample":
            return y
        after_cells = 2 + self.lattice.time
        return self.lattice.scatter(y.flatten(after_cells)).unflatten(-1, y.shape[after_cells:])
