"""Images of 16 bits, and masks of every mode."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
import torch
from datasets import Dataset, Features
from datasets import Image as ImageColumn
from PIL import Image

from data_modules import HubSource, SampleDataModule

DEEP = np.random.default_rng(0).integers(300, 30_000, (4, 6)).astype("u2")
BLACK, GREEN, RED, WHITE = (0, 0, 0), (0, 128, 0), (128, 0, 0), (255, 255, 255)
ZONES = np.array([[0, 1, 2], [2, 0, 0]], "u1")


def saved(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def files(**columns):
    stored = {
        name: [{"bytes": content, "path": f"{name}{i}"} for i, content in enumerate(contents)]
        for name, contents in columns.items()
    }
    return Dataset.from_dict(stored, Features(dict.fromkeys(columns, ImageColumn())))


def deep_png(colour_type, channels):
    """Pillow cannot write 16 bits per channel."""
    rows = b"".join(b"\0" + row.repeat(channels).astype(">u2").tobytes() for row in DEEP)
    header = struct.pack(">IIBBBBB", 6, 4, 16, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(content, channels=1, sample_format=1, compression=1):
    """A big-endian TIFF of 16 bits per channel."""
    tags = {256: 6, 257: 4, 258: 16, 259: compression, 262: 1 + (channels > 1), 273: 122}
    tags |= {277: channels, 279: len(content), 339: sample_format}
    entries = b"".join(struct.pack(">HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"MM\0*" + struct.pack(">IH", 8, len(tags)) + entries + bytes(4) + content


BIG_ENDIAN = DEEP.astype(">u2").tobytes()
GREY = [
    saved(DEEP),
    saved(DEEP, "TIFF"),
    tiff(BIG_ENDIAN),
    tiff(zlib.compress(BIG_ENDIAN), compression=8),
    tiff(BIG_ENDIAN, sample_format=2),
    b"P5 6 4 65535\n" + BIG_ENDIAN,
]


@pytest.mark.parametrize("size", [None, [2, 3]])
@pytest.mark.parametrize(("mode", "channels"), [(None, 1), ("L", 1), ("RGB", 3), ("RGBA", 4)])
def test_deep_grey_keeps_its_values_in_either_byte_order(size, mode, channels):
    want = Image.fromarray(DEEP.astype("f4"))
    want = np.asarray(want.resize(size[::-1], Image.Resampling.BILINEAR) if size else want)
    for contents in GREY, GREY[::-1], GREY[2:3]:
        got = HubSource(files(image=contents), image_size=size, image_mode=mode)[:]
        assert got.shape[-1] == channels
        assert np.abs(got[..., :3].numpy() - want.reshape(-1, 1)).max() <= (1 if size else 0)


@pytest.mark.parametrize(
    ("content", "channels"),
    [
        (deep_png(2, 3), 3),
        (deep_png(4, 2), 4),
        (deep_png(6, 4), 4),
        (tiff(DEEP.repeat(3).astype(">u2").tobytes(), channels=3), 3),
    ],
    ids=["PNG", "grey and alpha", "RGBA", "TIFF"],
)
def test_deep_colour_keeps_its_values(content, channels):
    got = HubSource(files(image=[content]))[:]
    assert got.shape[-1] == channels and (got.numpy() == DEEP.reshape(-1, 1)).all()


@pytest.mark.parametrize("options", [{}, {"image_mode": "L"}, {"image_size": [2, 2]}])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (deep_png(2, 3), "different scales"),
        (b"P6 6 4 65535\n" + BIG_ENDIAN * 3, "16 bits per channel"),
        (tiff(zlib.compress(BIG_ENDIAN), sample_format=2, compression=8), "Pillow scrambles"),
        (saved(DEEP), "different scales"),
    ],
    ids=["colour beside 8 bits", "PPM", "signed TIFF", "beside 8 bits"],
)
def test_what_would_be_truncated_or_scrambled_is_refused_by_name(content, message, options):
    ordinary = saved(np.zeros((4, 6, 3), "u1"))
    with pytest.raises(ValueError, match=rf"Row 1 .*\(image1\).*{message}"):
        HubSource(files(image=[ordinary, content]), **options)[:]


def test_a_format_that_hides_its_depth_is_reported():
    source = HubSource(files(image=[saved(np.zeros((4, 6, 3), "u1"), "JPEG2000")]))
    assert "read at 8 bits" in source.info.notes[0]


def test_a_photo_is_turned_as_its_camera_says():
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    got = HubSource(files(image=[saved(ZONES, exif=exif)]))[:]
    assert got.flatten().tolist() == ZONES.flatten().tolist()[::-1]


def mask(colours, mode="P", zones=ZONES, order=(0, 1, 2)):
    """``zones`` painted in ``colours``, which the palette holds in the given order."""
    image = Image.fromarray(np.argsort(order)[zones].astype("u1"))
    image.putpalette([level for i in order[: len(colours)] for level in colours[i]])
    return saved(image if mode == "P" else image.convert("RGB").convert(mode))


def segmented(*masks, **options):
    photos = [saved(ZONES)] * len(masks)
    return HubSource(files(image=photos, mask=masks), target="mask", **options)


def classes_of(data, split="train"):
    batch = data.batch(split, range(data.size(split)))["targets"]
    return [[data.classes[i] if i >= 0 else "-" for i in row] for row in batch.tolist()]


THREE, NAMES = (BLACK, GREEN, RED), ["rgb(0,0,0)", "rgb(0,128,0)", "rgb(128,0,0)"]
TWO = (BLACK, WHITE, WHITE)


@pytest.mark.parametrize(
    ("masks", "names"),
    [
        ([mask(THREE), mask(THREE)], "012"),
        ([mask(THREE), mask((*THREE, WHITE), order=(0, 1, 2, 3))], "012"),
        ([mask(THREE), saved(ZONES)], "012"),
        ([saved(ZONES), saved(ZONES.astype("u2"))], "012"),
        ([saved(ZONES), saved(np.stack([ZONES] * 3, -1))], "012"),
        ([mask(THREE), mask(THREE, order=(2, 0, 1))], NAMES),
        ([mask(THREE, "RGB"), mask(THREE, "RGBA"), mask(THREE)], NAMES),
        ([mask(TWO, "1"), mask(TWO, "1")], "011"),
        ([mask(TWO, "1"), saved(ZONES.clip(max=1))], "011"),
        ([mask(TWO, "1"), mask(TWO, "L"), mask(TWO, "LA"), mask(TWO)], ["0", "255", "255"]),
    ],
)
def test_masks_have_one_class_per_colour_across_all_files(masks, names):
    data = SampleDataModule(segmented(*masks), split=(1, 0, 0))
    assert classes_of(data) == [[names[zone] for zone in ZONES.flat]] * len(masks)
    larger = SampleDataModule(segmented(*masks, image_size=[5, 7]), split=(1, 0, 0))
    assert larger.classes == data.classes


def test_transparent_pixels_are_one_class_whatever_their_colour():
    pixels = np.array([(9, 9, 9, 0), (0, 0, 0, 255), (0, 0, 0, 0)], "u1")[ZONES]
    data = SampleDataModule(segmented(saved(pixels)), split=(1, 0, 0))
    assert set(data.classes) == {"rgb(0,0,0)", "rgba(0,0,0,0)"}
    assert classes_of(data)[0][:3] == ["rgba(0,0,0,0)", "rgb(0,0,0)", "rgba(0,0,0,0)"]


@pytest.mark.parametrize("trained", ["P", "RGB"])
@pytest.mark.parametrize("later", [mask(THREE, order=(2, 0, 1)), mask(THREE, "RGB")])
@pytest.mark.parametrize("classes", [None, ["sky", "grass", "road"]])
def test_a_test_set_and_a_checkpoint_share_the_training_masks_colours(trained, later, classes):
    data = SampleDataModule(
        segmented(mask(THREE, trained)), None, segmented(later), split=(1, 0), classes=classes
    )
    assert classes_of(data, "test") == classes_of(data) and len(data.classes) == 3
    assert not classes or classes_of(data)[0][:3] == classes
    lacking = SampleDataModule(
        segmented(mask(THREE, "RGB", ZONES // 2 * 2)), split=(0, 0, 1), classes=classes
    )
    with pytest.warns(UserWarning, match="No test sample has"):
        lacking.setup("test")
        lacking.align_to(json.loads(json.dumps(data.signature())))
    assert lacking.batch("test", [0])["targets"].equal(torch.tensor(ZONES // 2 * 2).view(1, 6))


def test_a_new_colour_does_not_pass_for_the_class_with_its_index():
    data = SampleDataModule(segmented(mask((BLACK, GREEN, WHITE))), split=(0, 0, 1))
    with pytest.raises(ValueError, match=r"class\(es\) 'rgb\(255,255,255\)'"):
        data.align_to(SampleDataModule(segmented(mask(THREE)), split=(1, 0, 0)).signature())


@pytest.mark.parametrize(
    ("mode", "unlabelled"), [("RGB", 255), ("RGB", "rgb(255, 255, 255)"), ("P", 2)]
)
def test_a_colour_can_mean_no_class(mode, unlabelled):
    source = segmented(mask((BLACK, GREEN, WHITE), mode))
    data = SampleDataModule(source, split=(1, 0, 0), unlabelled=unlabelled)
    assert data.batch("train", [0])["targets"].tolist() == [[0, 1, -1, -1, 0, 0]]


PHOTO = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype="u1")


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        ([mask(THREE), saved(ZONES, "JPEG")], {}, r"\(mask1\) is a JPEG"),
        ([saved(PHOTO)], {}, r"\(mask0\) brings the masks to 400 colours"),
        ([mask(THREE), mask(THREE, "L")], {}, r"\(mask1\) is a grey mask"),
        ([mask(THREE, "RGB"), saved(ZONES)], {}, r"\(mask1\) is a grey mask"),
        ([mask(THREE, "RGB"), saved(ZONES.astype("u2"))], {}, r"\(mask1\) is a grey mask"),
        ([mask(THREE, "RGB")], {"classes": ["a", "b"]}, "2 names, and the masks have 3 colours"),
        (
            [mask((RED, BLACK, GREEN))],
            {"test_source": segmented(saved(ZONES)), "split": (1, 0)},
            "do not match the training masks",
        ),
    ],
)
def test_masks_that_cannot_be_classes_are_refused(masks, options, message):
    with pytest.raises(ValueError, match=message):
        SampleDataModule(segmented(*masks), **{"split": (1, 0, 0)} | options).setup()


def test_images_to_regress_keep_their_channels():
    source = HubSource(files(image=[saved(PHOTO[..., 0])], mask=[saved(PHOTO)]), target="mask")
    data = SampleDataModule(source, split=(1, 0, 0))
    data.read_targets_as("numbers")
    assert data.target_names == ("mask0", "mask1", "mask2")
    assert data.batch("train", [0])["targets"].equal(torch.tensor(PHOTO).view(1, 400, 3).float())
