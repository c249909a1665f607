"""What each augmentation does to a batch."""

import numpy as np
import pytest
import torch

from data_modules import ArraySource, SampleDataModule, SeriesDataModule
from data_modules.batching.spec import DataSpec
from td_core import Lattice
from tests.data_modules.support import assert_same, source_of

SQUARE = Lattice((6, 6), ("y", "x"))
HOLED = Lattice((6, 6, 2), ("y", "x", "z"), torch.arange(72).view(6, 6, 2) % 7 != 0)
MOVES = [
    {"kind": "flip", "axes": ["y", "x"]},
    {"kind": "turn", "axes": ["x", "y"]},
    {"kind": "shift", "by": {"y": 2, "x": 1}},
    {"kind": "shift", "by": {"x": 9}, "fill": "reflect"},
    {"kind": "cutmix"},
]


def numbered(lattice, n=24):
    """Samples in which no two cells have the same value."""
    return torch.arange(n * lattice.n_valid).view(n, -1, 1).float()


def before_and_after(augment, lattice=SQUARE, targets=None, **options):
    x = numbered(lattice)
    targets = (x[..., 0] % 5).long() if targets is None else targets
    data = SampleDataModule(
        source_of(x, lattice), targets, split=[24, 0, 0], augment=augment, **options
    )
    batch = data.items("train", range(24))
    kept = {key: x.clone() for key, x in batch.items()}
    after = data.augmented(batch)
    assert_same(batch, kept)
    return batch, after


def assert_targets_followed(batch):
    x = batch["values"][..., 0]
    assert_same(batch["targets"], (x % 5).nan_to_num(-1).long())


@pytest.mark.parametrize("lattice", [SQUARE, HOLED])
@pytest.mark.parametrize("move", MOVES)
def test_targets_and_gaps_move_with_the_values(move, lattice):
    before, after = before_and_after([move], lattice)
    assert_targets_followed(after)
    assert (after["values"] != before["values"]).flatten(1).any(1).sum() > 8


@pytest.mark.parametrize(
    "move, forms",
    [
        (MOVES[0], lambda x: [x, x.flip(0), x.flip(1), x.flip(0, 1)]),
        (MOVES[1], lambda x: [x.rot90(k) for k in range(4)]),
        ({"kind": "shift", "by": {"x": 1}}, lambda x: [x.roll(k, 1) for k in (-1, 0, 1)]),
    ],
)
def test_every_form_is_drawn_and_no_other(move, forms):
    ring = Lattice((6, 6), ("y", "x"), periodic=["y", "x"])
    before, after = (b["values"].view(-1, 6, 6) for b in before_and_after([move], ring))
    found = [
        [x.equal(y) for x in forms(own)].index(True) for own, y in zip(before, after, strict=True)
    ]
    assert set(found) == set(range(len(forms(before[0]))))


@pytest.mark.parametrize("move", MOVES)
def test_samples_of_any_size_move_within_their_own(move):
    sizes = [(2 + i % 4, 3 + i % 3) for i in range(16)]
    arrays = [100 * i + np.arange(h * w).reshape(h, w) for i, (h, w) in enumerate(sizes)]
    source = ArraySource(arrays, axes=["y", "x"], sample_targets=[x % 5 for x in arrays])
    data = SampleDataModule(source, split=[16, 0, 0], augment=[move])
    batch = data.augmented(data.items("train", range(16)))
    assert_targets_followed(batch)
    grids = batch["values"].view(16, *batch["sizes"].amax(0))
    for grid, (h, w), own in zip(grids, batch["sizes"].tolist(), sizes, strict=True):
        assert (
            sorted((h, w)) == sorted(own) and grid[h:].isnan().all() and grid[:, w:].isnan().all()
        )
        assert move is MOVES[2] or not grid[:h, :w].isnan().any()


def test_crops_of_a_grid_are_changed_each_on_its_own_lattice():
    x = numbered(SQUARE, 4)
    data = SampleDataModule(
        source_of(x, SQUARE), (x[..., 0] % 5).long(), split=[4, 0, 0], augment=MOVES[:2]
    )
    data.serve(DataSpec(tiling={"crop": {"y": 4, "x": 4}, "overlap": 0.25, "patch": {}}))
    before = data.items("train", range(16))
    after = data.augmented(before)
    assert_targets_followed(after)
    assert_same(after["values"].sort(1).values, before["values"].sort(1).values)
    assert after["block"].equal(before["block"]) and not after["values"].equal(before["values"])


def test_a_crop_interpolates_numbers_and_never_classes():
    ramp = numbered(SQUARE)
    _, after = before_and_after([{"kind": "crop", "axes": ["x"], "least": 0.2}], targets=2 * ramp)
    torch.testing.assert_close(after["targets"], 2 * after["values"])
    steps = after["values"].view(24, 6, 6).diff(dim=2)[..., 2]
    assert steps.min() > 0.19 and steps.max() <= 1.001 and steps.mean() < 0.8
    _, after = before_and_after([{"kind": "crop", "axes": ["x"]}])
    assert ((after["values"][..., 0].round() % 5) == after["targets"]).float().mean() > 0.99


def test_a_rotation_keeps_distances_and_moves_the_targets():
    cube = Lattice((9, 9, 9), ("x", "y", "z"))
    x = (cube.coords - 4.0).expand(24, -1, -1)  # Each cell holds its own place.
    rotate = {"kind": "rotate", "axes": ["z", "x", "y"], "degrees": 20, "p": 0.5}
    data = SampleDataModule(source_of(x, cube), 2 * x, split=[24, 0, 0], augment=[rotate])
    after, inner = data.augmented(data.items("train", range(24))), x[0].norm(dim=-1) <= 4
    torch.testing.assert_close(after["targets"], 2 * after["values"])
    old, new = x[:, inner], after["values"][:, inner]
    torch.testing.assert_close(new @ new.mT, old @ old.mT, atol=1e-4, rtol=0)
    moved = (new - old).norm(dim=-1).amax(1)
    assert 6 < (moved > 0).sum() < 18 and 1 < moved.max() < 4 * 3 * np.radians(20)

    _, after = before_and_after([{"kind": "rotate", "axes": ["y", "x"], "degrees": 1}], HOLED)
    assert_same(after["targets"], (numbered(HOLED)[..., 0] % 5).long())
    assert not after["values"].isnan().any()


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_mixed_label_has_the_shares_of_its_values(kind):
    labels = torch.arange(24) % 3 - (torch.arange(24) == 6).long()
    x = labels.float().view(24, 1, 1).expand(-1, HOLED.n_valid, 1)
    data = SampleDataModule(
        source_of(x, HOLED), labels, split=[24, 0, 0], classes=[0, 1, 2], augment=[kind]
    )
    batch = data.augmented(data.items("train", range(24)))
    soft, known = batch["soft_targets"], labels >= 0
    torch.testing.assert_close(
        (soft @ torch.arange(3.0))[known], batch["values"].mean((1, 2))[known]
    )
    assert (
        batch["targets"][6] == -1 and batch["values"][7].eq(1).all() and (soft.amax(1) < 0.9).any()
    )


def test_intensity_noise_and_erasing_change_the_inputs_alone():
    std = numbered(SQUARE).std(correction=0)
    before, after = before_and_after([{"kind": "noise", "std": 0.5}])
    assert (after["values"] - before["values"]).std() / std == pytest.approx(0.5, rel=0.1)
    before, after = before_and_after([{"kind": "intensity", "contrast": 0.4, "brightness": 0.1}])
    assert 0.3 < (after["values"].std(1) / before["values"].std(1) - 1).abs().max() < 0.4
    assert 0.07 < (after["values"] - before["values"]).mean(1).abs().max() / std < 0.1
    before, after = before_and_after([{"kind": "erase", "p": 1, "most": 0.5}])
    assert 0.15 < after["values"].isnan().float().mean() < 0.35
    assert after["targets"].equal(before["targets"])


def test_a_window_its_future_and_its_covariates_move_together():
    ring = Lattice((5,), ("x",), time=True, periodic=["x"])
    x = (1 + torch.arange(5.0))[:, None].expand(30, 5, 3)
    source = source_of(x, ring, targets=("u", "h"), known=("wind",))
    flips = [
        {"kind": "flip", "axes": ["x"], "negate": ["u", "wind"]},
        {"kind": "shift", "by": {"x": 2}},
    ]
    data = SeriesDataModule(source, 2, 2, augment=flips)
    batch = data.augmented(data.items("train", range(12)))
    assert_same(batch["values"], batch["targets"])
    assert_same(batch["covariates"][:, :2, :, 0], batch["values"][..., 0])
    u, h = batch["values"][:, 0].unbind(-1)
    mirrored = h.diff().median(1).values < 0
    assert_same(u, torch.where(mirrored[:, None], -h, h))
    assert 0 < mirrored.sum() < 12


def mirror(x, mask):
    return x.flip(-1), mask.flip(-1)


class Mirrord:
    keys = ("image", "label")

    def __call__(self, sample):
        return {key: x.flip(-1) for key, x in sample.items()}


class Compose:
    transforms = (Mirrord(),)

    def __call__(self, sample):
        return self.transforms[0](sample)


@pytest.mark.parametrize(
    "own", [mirror, Mirrord(), Compose(), {"class_path": f"{__name__}.mirror"}]
)
def test_a_transform_of_ones_own_moves_the_targets_too(own):
    before, after = before_and_after([own])
    assert_targets_followed(after)
    assert_same(after["values"].view(24, 6, 6), before["values"].view(24, 6, 6).flip(2))


@pytest.mark.parametrize(
    "step, message",
    [
        ("flop", "Did you mean 'flip'"),
        ("flip", r"augment\[0\]: Name its axes"),
        ({"kind": "flip", "axes": ["time"]}, "leaves time as it is"),
        ({"kind": "turn", "axes": ["y", "z"]}, "axes of one size"),
        ({"kind": "noise", "sigma": 1}, r"augment\[0\].sigma"),
        (lambda x: x.flip(1), "inputs_only"),
        (lambda x, mask: (x, mask / 2), "interpolated the classes"),
        ({"transform": lambda x: x[:, 1:], "inputs_only": True}, "keep the shape"),
    ],
)
def test_refusals(step, message):
    with pytest.raises(ValueError, match=message):
        before_and_after([step], HOLED)


@pytest.mark.parametrize(
    "step, info, message",
    [
        ({"kind": "flip", "axes": ["y"]}, {"time_axis": "y"}, "never reversed"),
        ({"kind": "shift", "by": {"y": 1}}, {"categorical_axes": True}, "order means nothing"),
        ("mixup", {}, "for samples"),
    ],
)
def test_what_has_no_meaning_on_the_data_is_refused(step, info, message):
    source = source_of(numbered(SQUARE, 40), SQUARE.with_time(), targets=("a",), **info)
    module = SampleDataModule if "time_axis" in info else SeriesDataModule
    sizes = (torch.arange(40) % 2,) if "time_axis" in info else (2, 2)
    with pytest.raises(ValueError, match=message):
        module(source, *sizes, augment=[step]).train_dataloader()
