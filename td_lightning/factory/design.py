"""From a task's arguments and its data to a whole model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from torch import nn

from data_modules import LatticeDataModule, SampleDataModule, SeriesDataModule
from td_core import registry, schema
from td_core.checks import one_of
from td_core.config import assemble
from td_core.heads.series_readouts import Forecasting
from td_core.lattice import TIME
from td_core.models.backbone import Backbone
from td_core.models.named import MambaND
from td_core.pipeline.model import Model
from td_core.transforms.features import CYCLES, Features
from td_lightning.factory.grids import default_crop, has_positions, with_coordinates
from td_lightning.factory.static import set_static, static_words
from td_lightning.training.resources.memory import MAX_LAYERS

Spec = dict[str, Any]
if TYPE_CHECKING:
    BackboneSpec = Spec | nn.Module
else:  # jsonargparse reads this one, and a config holds no built module.
    BackboneSpec = Spec
# For a task that names no kind. The study in docs/results.md chose the GRU. At this width its step
# costs about what the Mamba's does, and under AdamW a narrower one learnt MNIST much more slowly.
DEFAULT_BACKBONE = {"kind": "mamba_nd", "d_model": 32, "d_state": 16}
GRID_BACKBONE = {"kind": "gru", "d_model": 64, "plan": "paired"}
FEATURE_OPTIONS = (
    *("calendar", "fill", "centre", "minimum", "floor_at_zero"),
    *("block_cells", "crop", "overlap", "mirror"),
)
BLOCK_CELLS = 512  # A table with more series than this is run in blocks.
# By the number of dimensions of a batch's targets.
_SAMPLE_TARGETS = {
    1: ("a class per sample", "Classifier"),
    2: ("a class per cell", "Segmenter"),
    3: ("numbers per cell", "CellRegressor"),
}


@dataclass(frozen=True, kw_only=True)
class Design:
    """A task's default parts, over which the user's options are laid.

    Args:
        encoder: As in a config of ``td_core.build``, with its ``kind``.
        readout: The same.
        features: The ``features`` block, which names the columns that go in and come out.
        backbone: The ``model`` block. By default a small one for the data, or the user's ``kind``.
    """

    encoder: Spec
    readout: Spec
    features: Spec
    backbone: Spec | None = None

    def build(self, asked: Mapping[str, Spec], data: LatticeDataModule) -> Model:
        """The model for ``data``, scaled for it, with the ``asked`` options laid over these."""
        model = self.assemble(asked, data)
        if model.features.scale == "stored":
            model.scale.set(data.scaling.mean, data.scaling.std)
        set_static(model, data.info.static)
        return model

    def assemble(self, asked: Mapping[str, Spec], data: LatticeDataModule) -> Model:
        """The same model, not yet scaled."""
        encoder, any_size = asked["encoder"], data.info.any_size
        if "size" in encoder:
            encoder = {"kind": "patch", **encoder}
        if encoder.get("kind", self.encoder["kind"]) == self.encoder["kind"]:
            encoder = self.encoder | encoder
        encoder = with_coordinates(encoder, data)
        ragged = getattr(data.reader_of("train").source, "sizes", None) is not None
        if any_size and (ragged or asked["features"].get("crop")) and has_positions(encoder):
            encoder = {"embed": False} | encoder  # A position then has no fixed meaning.
        readout = self.readout | asked["readout"]
        for key, kinds in (("season", ("linear", "change")), ("fold_time", ("linear", "forecast"))):
            if readout["kind"] in kinds and key not in asked["readout"]:
                readout.pop(key, None)  # It is an option of the default readout alone.
        self._check_readout(readout)
        for key in asked["features"]:
            one_of("key in features", key, FEATURE_OPTIONS)
        static = data.info.static
        words = {**self.features.get("categories", {}), **static_words(static)}
        options = self.features | {"static": list(static), "categories": words}
        options |= {"padded": True} if any_size else {}
        options |= {"scale": "sample"} if getattr(data, "scales_each_sample", False) else {}
        options |= {"usual_gap": gap} if (gap := getattr(data, "usual_gap", None)) else {}
        if isinstance(size := encoder.get("size"), Mapping) and set(size) - {TIME}:
            options["block_cells"] = None  # Blocks would cut through the patches.
        per_cell = getattr(schema.split("readout", readout, "")[0], "answers", None) != "sample"
        if asked["features"].get("crop"):
            options["block_cells"] = None
        elif per_cell and not (options | asked["features"]).get("block_cells"):
            options.setdefault("crop", default_crop(data, encoder.get("size")))
        features = schema.parse(Features, options | asked["features"], "features")
        if unseen := [axis for axis in features.mirror if axis not in data.flipped_axes]:
            raise ValueError(
                f"features.mirror names {unseen}, so the model must train on such mirror images. "
                f"Add {{kind: flip, axes: {unseen}}} to data.augment, with no negate."
            )
        backbone = _backbone((self.backbone or {}) | asked["backbone"], data)
        return assemble(backbone, encoder, readout, features, "backbone")

    def serves(self, readout: Spec | str) -> bool:
        """Whether ``readout`` gives the kind of answer that the default one does."""
        own: Any = schema.split("readout", self.readout, "readout")[0]
        part = schema.split("readout", readout, "readout")[0]
        if own.answers == "values":
            base = Forecasting if issubclass(own, Forecasting) else own
            return isinstance(part, type) and issubclass(part, base)
        return getattr(part, "answers", None) == own.answers

    def _check_readout(self, spec: Spec) -> None:
        if not self.serves(spec):
            fitting = filter(self.serves, registry.kinds("readout"))
            raise ValueError(
                f"model.readout {spec['kind']!r} does not serve this task. Choose from: "
                f"{', '.join(fitting)}."
            )


def _backbone(asked: Spec, data: LatticeDataModule) -> Spec:
    """The ``model`` block: what was asked, with a depth and an ``absent`` that suit the data."""
    for key in asked.keys() & {"lattice", "dim", "time"}:
        raise ValueError(f"backbone.{key} follows from the data; remove it.")
    for key in ("n_layers", "layers"):
        if isinstance(asked.get(key), int) and asked[key] > MAX_LAYERS:
            raise ValueError(
                f"model.backbone.{key} is {asked[key]:,}, and the limit is {MAX_LAYERS:,}. "
                "Most data needs 4 to 8."
            )
    spec = dict(asked) if "kind" in asked else _default_backbone(asked, data) | asked
    model, options = schema.split("model", spec, "backbone")
    if isinstance(model, type) and issubclass(model, Backbone):
        if data.info.categorical_axes and "absent" not in spec and model.can_skip(options):
            spec["absent"] = "skip"
        if schema.has_fields(model) and model.n_layers is None and "layers" not in spec:
            spec.setdefault("n_layers", "auto")
    return spec | {"lattice": data.lattice}


def _default_backbone(asked: Spec, data: LatticeDataModule) -> Spec:
    """An ``nd_method``, or an option such as ``d_state``, asks for a Mamba on a grid too."""
    is_grid = data.lattice.rank > 1 and not data.info.categorical_axes
    mambas_own = {each.name for each in fields(MambaND)} - {each.name for each in fields(Backbone)}
    asks_for_mamba = asked.keys() & {"nd_method", *mambas_own}
    return GRID_BACKBONE if is_grid and not asks_for_mamba else DEFAULT_BACKBONE


def plain_spec(name: str, spec: Mapping[str, Any] | str | None) -> Spec:
    """A task's argument as a dict of plain values. A bare name is a ``kind``."""
    if isinstance(spec, str):
        return {"kind": spec}
    if not isinstance(spec, Mapping | None):
        raise ValueError(
            f"{name} must be a mapping of options, as td_core.build takes, and not a "
            f"{type(spec).__name__}. Register a part of your own, and name it by its kind."
        )
    for key, category in (("mixer", "mixer"), ("nd_method", "method")):
        if callable((spec or {}).get(key)):
            raise ValueError(
                f"{name}.{key} is Python code, and a checkpoint can only name it. Put "
                f'@td_core.register("{category}", "my_{category}") above its definition, and give '
                f'"{key}": {{"kind": "my_{category}"}}, with any options beside the kind.'
            )
    return schema.dump(spec or {})


def check_targets(data: SampleDataModule, ndim: int) -> None:
    """Refuse samples whose batched targets, if they have any, are not of ``ndim`` dimensions."""
    targets = data.batch("train" if data.size("train") else "predict", [0]).get("targets")
    if targets is not None and targets.ndim != ndim:
        (found, task), needed = _SAMPLE_TARGETS[targets.ndim], _SAMPLE_TARGETS[ndim][0]
        raise ValueError(
            f"This task needs {needed}, and the data has {found}: use td_lightning.{task}."
        )


def series_features(data: SeriesDataModule) -> Spec:
    """The columns of a series, centred per window, with the calendar that training can learn."""
    info, stored = (
        data.info,
        data.scaling_choice is not None or (data.horizon and data.is_simulation),
    )
    return {
        "values": info.targets,
        "past": info.past,
        "known": info.known,
        "categories": info.categories,
        "calendar": _calendar(data),
        "clock_step": data.timeline.clock_step,
        "centre": not (data.horizon and data.is_simulation),
        "scale": "stored" if stored else "history",
        "block_cells": BLOCK_CELLS if info.categorical_axes else None,
    }


def _calendar(data: SeriesDataModule) -> list[str]:
    """The cycles that are longer than a step, and that the training split goes through twice."""
    timeline = data.info.timeline
    if timeline is None or not timeline.dated:
        return []
    steps = (data.windows("train") - 1) * data.stride + data.least_len + data.horizon
    steps = max(data.info.runs.lengths) if data.info.runs else steps
    span = int(timeline.seconds(steps, steps + 1) - timeline.seconds(0, 1))
    return [name for name, (period, _) in CYCLES.items() if 2 * span / steps <= period <= span / 2]
