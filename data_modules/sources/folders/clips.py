"""Clips, from video files or from folders of frames, with a few of their frames sampled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from data_modules.sources.folders.listing import in_order, kind_of
from data_modules.utils import optional_package

AXES = ("frame", "height", "width")


@dataclass
class Clips:
    """How to read a clip.

    Args:
        frames: The most frames to keep. They are the middles of as many equal parts of the clip.
        size: The height and width to resize them to, if any.
    """

    frames: int
    size: Sequence[int] | None

    def shape_of(self, path: Path) -> tuple[int, ...]:
        """That of ``read(path)``, found without decoding more than a frame."""
        height, width = self.size or next(self._pictures(path, [0])).size[::-1]
        return min(self.frames, _length(path)), height, width, 3

    def read(self, path: Path) -> np.ndarray:
        """``(frames, height, width, 3)`` bytes."""
        length = _length(path)
        count = min(self.frames, length)
        chosen = [(2 * part + 1) * length // (2 * count) for part in range(count)]
        pictures = list(self._pictures(path, chosen))
        if len(pictures) < count or len({picture.size for picture in pictures}) > 1:
            raise ValueError(
                f"{path} is cut short, or its frames differ in size. Replace it, or set image_size."
            )
        return np.stack(pictures)

    def _pictures(self, path: Path, chosen: list[int]) -> Iterator[Any]:
        for picture in _from_folder(path, chosen) if path.is_dir() else _from_video(path, chosen):
            size = self.size and (self.size[1], self.size[0])
            yield picture.resize(size, Image.Resampling.BILINEAR) if size else picture


def _frame_files(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if not file.name.startswith("."))
    return in_order([file for file in files if kind_of(file) == "frames"])


def _from_folder(folder: Path, chosen: list[int]) -> Iterator[Any]:
    for file in map(_frame_files(folder).__getitem__, chosen):
        try:
            with Image.open(file) as image:
                if image.mode[0] in "IF":
                    raise ValueError("it has more than 8 bits")
                yield ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, ValueError) as error:
            raise ValueError(f"{file} is no frame that can be read ({error}).") from None


@contextmanager
def _video(path: Path) -> Iterator[Any]:
    av = optional_package("av", "Reading video")
    try:
        # Given an open file, the decoder cannot be sent elsewhere by a playlist in disguise.
        with (
            path.open("rb") as file,
            av.open(file, options={"protocol_whitelist": "none"}) as video,
        ):
            yield video
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(f"{path} is no video that can be read ({error}). Remove it.") from None


def _length(path: Path) -> int:
    if path.is_dir():
        return len(_frame_files(path))
    with _video(path) as video:  # Many containers state no count, or a wrong one.
        packets = video.demux(video=0)
        if count := sum(bool(packet.size) and not packet.is_discard for packet in packets):
            return count
    raise ValueError(f"{path} has no frames. Remove it.")


def _from_video(path: Path, chosen: list[int]) -> Iterator[Any]:
    with _video(path) as video:
        for number, frame in zip(range(chosen[-1] + 1), video.decode(video=0), strict=False):
            if number in chosen:  # A phone stores its picture sideways, and says so.
                yield frame.to_image().rotate(frame.rotation, expand=True)
