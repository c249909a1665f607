"""Scans, clips and arrays in folders."""

import json
import pickle

import av
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from data_modules import FolderSource, SampleDataModule

VOLUME = np.arange(4 * 6 * 8, dtype=np.float32).reshape(4, 6, 8)


def scan(path, values=VOLUME, spacing=(1, 2, 3), codes="RAS", origin=0.0):
    """``values``, whose axes run right, front and up, stored in the order of ``codes``."""
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = origin
    orders = map(nibabel.orientations.axcodes2ornt, ("RAS", codes))
    image = nibabel.Nifti1Image(values, affine).as_reoriented(
        nibabel.orientations.ornt_transform(*orders)
    )
    path.parent.mkdir(exist_ok=True, parents=True)
    nibabel.save(image, path)


def test_scans_come_in_one_orientation_and_answers_go_back_on_their_own_grids(tmp_path):
    for name, codes in (("a.nii.gz", "RAS"), ("b.nii", "PSL"), ("c.NII.GZ", "ILA")):
        scan(tmp_path / "imagesTr" / name, codes=codes, origin=7)
        scan(tmp_path / "labelsTr" / name, VOLUME % 3, origin=7)
    (tmp_path / "imagesTr/._a.nii.gz").write_bytes(b"finder")
    (tmp_path / "dataset.json").write_text(
        json.dumps({"labels": {"0": "none", "1": "x", "2": "y"}})
    )
    source = pickle.loads(pickle.dumps(FolderSource(tmp_path)))
    assert source.classes == ("none", "x", "y") and source.info.spacing == (1, 2, 3)
    batch = SampleDataModule(source, split=[3, 0, 0]).batch("train", range(3))
    assert (batch["values"].view(3, 4, 6, 8).numpy() == VOLUME).all()
    assert batch["targets"].equal(batch["values"][..., 0].long() % 3)
    for row, name in enumerate(source.sample_files):
        source.write_like(row, (VOLUME % 3).astype(int)[..., None], tmp_path / "out")
        mask, image = (nibabel.load(tmp_path / folder / name) for folder in ("out", "imagesTr"))
        assert (mask.affine == image.affine).all() and mask.get_data_dtype() == np.uint8
        assert (mask.get_fdata() == image.get_fdata() % 3).all()


def test_new_scans_are_resampled_to_the_spacing_of_training(tmp_path):
    scan(tmp_path / "old/a.nii")
    scan(tmp_path / "new/a.nii", VOLUME.repeat(2, 1).repeat(3, 2), spacing=(1, 1, 1), codes="LSP")
    signature = SampleDataModule(FolderSource(tmp_path / "old")).signature()
    data = SampleDataModule(FolderSource(tmp_path / "new"))
    data.align_to(signature)
    np.testing.assert_allclose(data.batch("predict", [0])["values"].view(4, 6, 8), VOLUME)
    data.reader_of("predict").source.write_like(0, VOLUME.astype(int)[..., None], tmp_path / "out")
    assert (
        nibabel.load(tmp_path / "out/a.nii").get_fdata()
        == nibabel.load(tmp_path / "new/a.nii").get_fdata()
    ).all()


def test_mri_is_scaled_by_each_scan_and_ct_is_not(tmp_path):
    scan(tmp_path / "mri.nii")
    scan(tmp_path / "ct_1.nii")  # It shows no air.
    scan(tmp_path / "ct_2.nii", VOLUME - 1000)
    assert [
        SampleDataModule(FolderSource(tmp_path / name)).scales_each_sample
        for name in ("mri.nii", "ct_*.nii")
    ] == [True, False]


@pytest.mark.parametrize(
    "name, mask, message",
    [
        ("a.nii", {"values": VOLUME[1:]}, r"labels/a.nii does not lie on its image.*\(3, 6, 8\)"),
        ("a.nii", {"origin": 0.5}, "0.5 mm off"),
        ("a.nii", {"spacing": (1, 2, 3.1)}, "0.8 mm off"),
        ("b.nii", {}, "labels lacks 1 file.*a.nii"),
    ],
)
def test_a_mask_that_is_not_its_images_is_refused_by_name(tmp_path, name, mask, message):
    scan(tmp_path / "images/a.nii")
    scan(tmp_path / "labels" / name, **mask)
    with pytest.raises(ValueError, match=message):
        len(FolderSource(tmp_path))


@pytest.mark.parametrize("name, kept", [("a.nii.gz", 20), ("a.nii", 500), ("a.mp4", 20)])
def test_a_damaged_file_is_named(tmp_path, name, kept):
    scan(tmp_path / name.replace("mp4", "nii"))
    (tmp_path / name).write_bytes((tmp_path / name.replace("mp4", "nii")).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} is no .* that can be read"):
        FolderSource(tmp_path / name)[0:1]


def frames(count):
    return [Image.new("RGB", (32, 16), (20 * i,) * 3) for i in range(count)]


def write_video(path, count):
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", 10, width=32, height=16)
        for frame in (*map(av.VideoFrame.from_image, frames(count)), None):
            video.mux(stream.encode(frame))


def write_frames(path, count):
    (path := path.with_suffix("")).mkdir()
    for number, frame in enumerate(frames(count)):
        frame.save(path / f"frame{number}.png")


@pytest.mark.parametrize("write", [write_video, write_frames])
def test_clips_give_evenly_spaced_frames_in_order(tmp_path, write):
    for label, count in (("run", 12), ("walk", 3)):
        (tmp_path / label).mkdir()
        write(tmp_path / label / "clip.mp4", count)
    source = FolderSource(tmp_path, frames=4, image_size=[4, 8])
    assert source.targets == ["run", "walk"] and source.sizes.tolist() == [[4, 4, 8], [3, 4, 8]]
    shown = (source[0:2].view(2, 4, -1).mean(2) / 20).round()
    torch.testing.assert_close(
        shown, torch.tensor([[1, 4, 7, 10], [0, 1, 2, torch.nan]]), equal_nan=True
    )


def test_arrays_take_their_class_from_their_folder(tmp_path):
    for name, length in (("b/10", 3), ("b/9", 5), ("a/1", 2)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.full((length, 2), length))
    source = FolderSource(tmp_path, axes=["step"])
    assert source.sample_files == ["a/1.npy", "b/9.npy", "b/10.npy"] and source.targets == list(
        "abb"
    )
    assert source[0:3].nansum((1, 2)).tolist() == [8, 50, 18]
    np.save(tmp_path / "loose", np.ones((1, 2)))
    with pytest.raises(ValueError, match=r"'loose\.npy' in none"):
        len(FolderSource(tmp_path))
