"""Independent samples on one lattice, with a label each or a target per cell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

import torch

from data_modules.augmentation.base import Canvas
from data_modules.augmentation.recipe import AugmentSpec
from data_modules.batching.any_size import is_padded
from data_modules.batching.blocks import blocks_of
from data_modules.batching.loaders import Batch, TrainingLoader
from data_modules.batching.samples import Samples, SampleSet
from data_modules.batching.spec import DataSpec
from data_modules.batching.splits import Splits, check_shares, unused
from data_modules.modules.base import LatticeDataModule, NewCells, ScalingChoice
from data_modules.reading.alignment import signature_of
from data_modules.reading.reader import Reader
from data_modules.reading.scaling import Scaling
from data_modules.sources.arrays.bare_zarr import rows_of
from data_modules.sources.hub.source import HubSource
from data_modules.sources.info import Source, info_of
from data_modules.sources.ragged import GAP
from data_modules.sources.torch_dataset import as_source
from data_modules.targets.labels import Kind, Targets
from data_modules.targets.shared import share
from td_core.checks import one_of, plain_arguments
from td_core.lattice import Lattice
from td_core.transforms.channels import sample_scale

_FOREGROUND = 1 / 3


class SampleDataModule(LatticeDataModule):
    """Samples that share a lattice and nothing else.

    A batch has ``values (B, N, F)``, ``index (B,)``, which is each sample's row in its source,
    and ``targets``: ``(B,)`` classes, ``(B, N)`` classes per cell, with -1 for none, or
    ``(B, N, K)`` floats per cell, with NaN for none. Prediction runs over the test split, or
    over every sample of a source that has no targets.

    With soft targets, ``targets`` has the likeliest class and ``soft_targets`` each one's chance.
    A loader's batch of samples of unequal size has their ``sizes (B, rank)``, and its N cells are
    those of the smallest box that holds them all.

    The task decides what targets per cell are: a ``CellRegressor`` regresses integer depth maps,
    and a ``Segmenter`` takes classes that are stored as floats. With no task, integers are classes
    and floats are numbers, until you call ``read_targets_as("classes")`` or
    ``read_targets_as("numbers")``.

    Each split gets its share of every class. A rare class's first sample goes to training, its
    second to test and its third to validation. A warning names any class that a split lacks. With
    ``split: [0, 0, 1]``, prediction covers every sample.

    Labels of just -1, 1 and perhaps 0 are refused until ``classes`` or ``unlabelled: null`` says
    what -1 means. For masks that are read by colour, ``classes`` names the colours in the order
    that `td inspect` lists them.

    Args:
        source: A ``data_modules.HubSource`` or ``ArraySource``, a torch ``Dataset``, or any
            object with ``lattice``, ``__len__`` and ``__getitem__(slice)``.
        targets: An array or a ``.npy`` path, ``(n,)``, ``(n, *shape)`` or ``(n, *shape, K)``.
            The task decides whether those per cell are classes. By default, the source's own
            ``targets``.
        test_source: A separate test set, with its own ``targets``.
        test_split: Instead of ``test_source``, the split of a ``HubSource`` to test on.
        split: Fractions or counts for training, validation and test: by default 0.8, 0.1, 0.1.
            With a separate test set it has the first two, by default 0.9, 0.1.
        shuffle: Draw the splits at random, alike in every run and with each class in the same
            shares. If false they follow the rows.
        classes: Names for the targets 0, 1, 2, ... By default the source's own ``classes``, or
            else the distinct targets.
        unlabelled: The target that means "no class": a number, a word or a mask's colour.
        batch_size: Samples per batch on each device.
        scaling: ``feature``, ``cell``, ``none``, or a function from the training rows to a
            ``Scaling``. With ``sample``, each is scaled by its own values. By default ``feature``,
            unless the source says otherwise, as one of MRI scans does.
        new_cells: What to do with cells that a checkpoint does not know: ``keep``, ``error`` or
            ``drop``. By default as in training, and ``keep`` where the model allows.
        num_workers: Processes that read batches ahead. Data held in memory needs none.
        augment: Random changes to each training batch, in order: ``flip``, ``turn``, ``rotate``,
            ``shift``, ``crop``, ``intensity``, ``noise``, ``erase``, ``mixup`` and ``cutmix``, each
            a ``kind`` with its options, or a transform of your own.
        foreground: With the model's ``features.crop``, the share of the crops that train which are
            centred on a class other than the first. By default a third, for samples of any size.
    """

    @plain_arguments("source", "targets", "test_source", "augment")
    def __init__(
        self,
        source: Source,
        targets: Any = None,
        test_source: Source | None = None,
        test_split: str | None = None,
        split: Sequence[int | float] | None = None,
        shuffle: bool = True,
        classes: Sequence[str | int] | None = None,
        unlabelled: int | str | None = -1,
        batch_size: int = 32,
        scaling: ScalingChoice | Literal["sample"] | None = None,
        new_cells: NewCells | None = None,
        num_workers: int = 0,
        *,
        augment: AugmentSpec = None,
        foreground: float | None = None,
    ) -> None:
        hook: Any = "none" if scaling == "sample" else scaling or "feature"
        super().__init__(batch_size, hook, new_cells, num_workers, augment)
        if foreground is not None and not 0 <= foreground <= 1:
            raise ValueError(f"foreground is a share from 0 to 1, not {foreground}.")
        self._asked_scaling, self.foreground = scaling, foreground
        if test_split is not None:
            test_source = _other_split(source, test_split, test_source)
        usual = (0.8, 0.1, 0.1) if test_source is None else (0.9, 0.1)
        self.split = usual if split is None else split
        parts = "three" if test_source is None else "(beside a separate test set) two"
        check_shares(self.split, len(usual), f"{parts} fractions that sum to 1, or as many counts")
        self._names = None if classes is None else tuple(map(str, classes))
        if self._names and (isinstance(classes, str) or len(set(self._names)) < len(self._names)):
            raise ValueError(f"classes must be a list of different names, not {classes!r}.")
        self.source, self.test_source = as_source(source), as_source(test_source)
        self.targets = targets
        self.shuffle, self.unlabelled = shuffle, unlabelled
        self._kind: Kind | None = None

    def read_targets_as(self, kind: Kind) -> None:
        """Read targets per cell as ``classes`` or as ``numbers``, whatever type they are stored in.

        A task calls this. Otherwise integers are classes, and floating-point values are numbers.
        """
        one_of("kind of targets", kind, ("classes", "numbers"))
        if self._reading is not None and kind != self._samples.kind:
            self._reading = None
        self._kind = kind

    def setup(self, stage: str | None = None) -> None:
        """Open the data as the trainer's task needs it, and check it for ``stage``."""
        # Lightning sets the data up before any hook of the task that runs on every rank.
        task = self.trainer.lightning_module if self.trainer and stage else None
        if kind := getattr(task, "targets_are", None):
            self.read_targets_as(kind)
        super().setup(stage)

    def _read(self, signature: Mapping[str, Any] | None) -> Splits:
        kind = self._kind
        if signature and (signature["classes"] or signature.get("target_names")):
            kind = "classes" if signature["classes"] else "numbers"
        sets = [self._open(self.source, self.targets, signature, kind, self.spec.grid)]
        if not signature and self._takes_any_size(sets[0]):
            inputs = sets[0].inputs
            padded = signature_of(inputs.lattice, replace(inputs.info, any_size=True))
            sets = [self._open(self.source, self.targets, padded, kind, ())]
        reader = sets[0].inputs
        if reader.info.any_size:
            reader.info = replace(reader.info, grid=())
            if self.scaling_choice not in ("feature", "none"):
                raise ValueError("Samples of any size take scaling: feature, sample or none.")
        if self.test_source is not None:
            try:
                cells = signature_of(reader.lattice, reader.info)
                # A model that cannot change resolution says so itself, once there is one.
                grid = self.spec.grid or reader.info.grid
                sets.append(self._open(self.test_source, None, cells, kind, grid))
            except ValueError as error:
                raise ValueError(f"In test_source: {error}") from None
        given = [each.targets for each in sets if each.targets]
        if not signature and self.unlabelled == -1 and given and given[0].may_be_signs:
            raise ValueError(
                "The labels include -1 and 1. If -1 is a class, set data.unlabelled: null. If it "
                "means no class, list the others in data.classes, as in [0, 1]."
            )
        shared = share(given, signature, self._names)
        if len(sets) > 1:
            reader.note(
                *(
                    f"In the test set: {note}"
                    for note in sets[1].inputs.info.notes
                    if note not in reader.info.notes
                )
            )
        reader.note(*dict.fromkeys(note for each in given for note in each.notes))
        reader.note(*unused(self.split, len(reader), "samples"))
        # A model that was trained on an unstratified split must not be tested on its own samples.
        by_class = signature.get("stratified", False) if signature else True
        served = Samples(reader, sets[0], sets[-1], shared, self.split, self.shuffle, by_class)
        self._cut(served)
        for warning in served.lacking_classes():
            reader.warn(warning)
        return served

    def _takes_any_size(self, samples: SampleSet) -> bool:
        """Whether to read samples that share a lattice as if they did not."""
        inputs, cells = samples.inputs, samples.targets.cells if samples.targets else None
        if inputs.info.any_size or self.foreground is not None:
            return not inputs.info.any_size
        shares_scale = self.scaling_choice in ("feature", "none")
        return shares_scale and not inputs.info.static and is_padded(inputs, cells)

    def _cut(self, samples: Samples) -> None:
        """Have the samples served in the crops that the model needs."""
        lattice, tiling = samples.reader.lattice, self.spec.tiling
        if samples.reader.info.any_size:
            samples.blocks, samples.crop = (
                [torch.arange(lattice.n_valid)],
                tiling and tiling["crop"],
            )
            samples.foreground = _FOREGROUND if self.foreground is None else self.foreground
        else:
            samples.blocks = blocks_of(lattice, self.spec)

    def serve(self, spec: DataSpec) -> None:
        if spec != self.spec:
            self.spec = spec
            self._cut(self._samples)

    def train_dataloader(self) -> TrainingLoader:
        """Training batches, in a new order each epoch."""
        if self.foreground is not None and not (self._samples.crop and self.classes):
            raise ValueError("data.foreground needs classes per cell, and model.features.crop.")
        return super().train_dataloader()

    @property
    def scales_each_sample(self) -> bool:
        """Whether a model is to scale each sample by its own values."""
        return (self._asked_scaling or getattr(self.source, "scaling", None)) == "sample"

    @property
    def usual_gap(self) -> float | None:
        """For sequences with times, the median time between two steps in training."""
        if self.info.features[-1] != GAP:
            return None
        chunks = self._samples.reader.chunks(self._samples.training_rows())
        return float(torch.cat([chunk[..., -1].flatten() for chunk in chunks]).nanmedian())

    def _canvas(self, batch: Batch) -> Canvas:
        lattice, std = self.lattice, self.scaling.std.to(batch["values"])
        if "sizes" in batch:
            lattice, std = Lattice(batch["sizes"].amax(0).tolist(), lattice.names), std[:1]
        if self.scales_each_sample and "block" not in batch:
            std = sample_scale(batch["values"])[1]
        names = {"values": self.info.features}
        names |= {"targets": self.target_names} if self.target_names else {}
        return Canvas(batch, lattice, std, names, len(self.classes or ()))

    def _open(
        self,
        source: Source,
        array: Any,
        signature: Mapping[str, Any] | None,
        kind: Kind | None,
        grid: Sequence[str],
    ) -> SampleSet:
        if signature and hasattr(source, "read_as"):
            source = source.read_as(signature)
        info = replace(info_of(source), timeline=None)
        if info.runs:
            raise ValueError("The rows are the steps of runs. Use data_modules.SeriesDataModule.")
        lattice = source.lattice.with_time(False)
        inputs = Reader(source, lattice, info, signature, self.new_cells, grid)
        names = self._names
        if array is None:
            array, names = (
                getattr(source, "targets", None),
                names or getattr(source, "classes", None),
            )
        if array is None:
            return SampleSet(inputs, None)
        return SampleSet(inputs, Targets(rows_of(array), inputs, names, self.unlabelled, kind))

    @property
    def _samples(self) -> Samples:
        return cast(Samples, self._served)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class number; None if the targets are numbers to regress."""
        return self._samples.shared.classes

    def class_numbers(self) -> list[int]:
        """The number that stands for each class in the targets; its position, if none does."""
        classes = self.classes or ()
        given = self._names or getattr(self.reader_of("predict").source, "classes", None) or ()
        if given and set(classes) <= set(given):
            return [given.index(name) for name in classes]
        if all(name.removeprefix("-").isdecimal() for name in classes):
            return list(map(int, classes))
        return list(range(len(classes)))

    @property
    def target_names(self) -> tuple[str, ...] | None:
        """The names of the K numbers to regress per cell; None for classes."""
        return self._samples.shared.value_names

    @property
    def target_scaling(self) -> Scaling:
        """``(n_valid, K)``: the z-scale of the numbers to regress, over all training cells."""
        return self._samples.target_scaling

    def signature(self) -> dict[str, Any]:
        """The lattice, features, classes or targets' names, and kind of split, as plain values."""
        plain = super().signature() | {
            "classes": list(self.classes) if self.classes else None,
            "target_names": list(self.target_names) if self.target_names else None,
        }
        if self._signature and self._signature["version"] < 2:
            return plain
        return plain | {
            "version": max(2, cast(int, plain["version"])),
            "stratified": self._samples.by_class,
            "colours": dict(self._samples.shared.colours),
        }


def _other_split(source: Source, split: str, test_source: Source | None) -> HubSource:
    if test_source is not None:
        raise ValueError("Give test_source or test_split, not both.")
    if not isinstance(source, HubSource):
        raise ValueError("test_split needs a HubSource. Give any other test set as test_source.")
    return source.with_split(split)
