import pickle

import datasets
import numpy as np
import pytest
import torch
from datasets import Array2D, ClassLabel, Dataset, Features, Image, Value
from PIL import Image as Pictures

from data_modules import HubSource, SampleDataModule
from tests.data_modules.support import assert_same, joined

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 5, 3), dtype=np.uint8)
pytestmark = pytest.mark.usefixtures("offline_datasets")


def pictures(**columns):
    kinds = Features({name: Image() for name in columns})
    images = {name: [Pictures.fromarray(a) for a in arrays] for name, arrays in columns.items()}
    return Dataset.from_dict(images, kinds)


def test_a_parquet_folder_gives_images_and_named_classes(tmp_path):
    data = pictures(image=PIXELS[..., 0]).add_column("digit", [1, 0, 1, 1, 0, 0])
    data = data.cast_column("digit", ClassLabel(names=["zero", "one"]))
    folder = tmp_path / "digits"
    data.select(range(4)).to_parquet(folder / "train.parquet")
    data.select([4, 5, 0]).to_parquet(folder / "test.parquet")
    module = SampleDataModule(HubSource(str(folder)), test_source=HubSource(str(folder), "test"))
    assert module.classes == ("zero", "one") and module.lattice.names == ("height", "width")
    test = joined(module.test_dataloader())
    assert_same(test["values"], torch.tensor(PIXELS[[4, 5, 0], ..., 0]).view(3, 20, 1).float())
    assert test["targets"].tolist() == [0, 0, 1]
    by_name = SampleDataModule(HubSource(str(folder)), test_split="test")
    assert_same(joined(by_name.test_dataloader())["values"], test["values"])
    for source, split in ((HubSource(str(folder)), "train"), (HubSource(data), "test")):
        with pytest.raises(ValueError, match="the source's own samples"):
            SampleDataModule(source, test_split=split)
    assert len(HubSource(folder / "test.parquet")) == 3
    with pytest.raises(ValueError, match="split 'valid'"):
        len(HubSource(folder, "valid"))


def test_an_image_folder_is_labelled_by_its_subfolders(tmp_path):
    for i, kind in enumerate(["dog", "cat", "dog"]):
        (tmp_path / "pets" / kind).mkdir(parents=True, exist_ok=True)
        Pictures.fromarray(PIXELS[i]).save(tmp_path / "pets" / kind / f"{i}.png")
    source = HubSource(tmp_path / "pets")
    assert source.classes == ("cat", "dog") and source.targets[:].tolist() == [0, 1, 1]
    assert source.info.targets == ("red", "green", "blue")
    got = pickle.loads(pickle.dumps(source)).take(torch.tensor([0, 2]))
    assert_same(got, torch.tensor(PIXELS[[1, 2]]).view(2, 20, 3).float())


def test_resizing_a_mask_invents_no_class():
    masks = (PIXELS[..., 0] > 127).astype(np.uint8) * 200
    source = HubSource(pictures(photo=PIXELS, mask=masks), target="mask", image_size=[8, 10])
    data = SampleDataModule(source, split=(1, 0, 0))
    assert data.classes == ("0", "200") and data.lattice.shape == (8, 10)
    want = torch.tensor(masks[3] > 0).repeat_interleave(2, 0).repeat_interleave(2, 1)
    assert data.batch("train", [3])["targets"].view(8, 10).equal(want.long())


def test_grey_joins_colour_but_colour_is_lost_only_on_request():
    colour, grey = PIXELS[0], PIXELS[1, ..., 0]
    assert HubSource(pictures(image=[colour, grey]))[1:2].std(-1).eq(0).all()
    with pytest.raises(ValueError, match=r"Row 1 .* mode RGB.*image_mode"):
        HubSource(pictures(image=[grey, colour]))[:]
    assert HubSource(pictures(image=[grey, colour]), image_mode="L")[:].shape == (2, 20, 1)


def test_array_columns_are_features_and_cells_of_nan_are_absent():
    u, v = np.random.default_rng(0).normal(size=(2, 5, 2, 3))
    u[:, 0, 0] = v[:, 0, 0] = u[:, 1, 1] = np.nan
    data = Dataset.from_dict({"u": u, "v": v.tolist(), "label": list("abbab")})
    source = HubSource(data.cast_column("u", Array2D((2, 3), "float64")), axes=["y", "x"])
    assert source.lattice.n_valid == 5 and source.info.targets == ("u", "v")
    assert_same(source[1:4], torch.tensor(np.stack([u, v], -1)).view(5, 6, 2)[1:4, 1:])
    assert SampleDataModule(source).classes == ("a", "b")


def test_plain_columns_are_one_cell_and_a_shuffled_data_set_keeps_its_order():
    data = Dataset.from_dict({"a": [1, 2, None], "b": [0.5, 1.5, 2.5], "label": [0, 1, 1]})
    source = HubSource(data.select([2, 0, 1]))
    assert source.lattice.rank == 0 and source.targets[:].tolist() == [1, 0, 1]
    assert_same(source[:][:, 0].float(), torch.tensor([[torch.nan, 2.5], [1, 0.5], [2, 1.5]]))


def test_mistakes_are_refused(tmp_path):
    broken = Dataset.from_dict(
        {"image": [{"bytes": b"text", "path": "a.png"}]},
        Features({"image": {"bytes": Value("binary"), "path": Value("string")}}),
    ).cast_column("image", Image())
    for data, options, message in [
        (pictures(image=[PIXELS[0], PIXELS[1, :2]]), {}, "Row 1 .* 2 x 5.*image_size"),
        (pictures(a=PIXELS, b=PIXELS), {}, "Name one as inputs"),
        (pictures(image=PIXELS), {"inputs": "imgae"}, "Did you mean 'image'"),
        (broken, {}, r"Row 0 .*a\.png"),
        (Dataset.from_dict({"x": [[[1.0]], [[1.0, 2.0]]]}), {}, "differ in length"),
        (Dataset.from_dict({"x": [1.0], "note": ["hello"]}), {}, "'note' holds neither"),
        (Dataset.from_dict({"x": [1.0]}), {"image_size": [2, 2]}, "need a column of images"),
        (pictures(image=PIXELS), {"image_size": [10**6, 10**6]}, "image_size .* the limit is"),
    ]:
        with pytest.raises(ValueError, match=message):
            HubSource(data, **options)[:]
    with pytest.raises(FileNotFoundError, match="nowhere"):
        len(HubSource(tmp_path / "nowhere"))


def test_a_loading_script_is_refused_in_a_sentence(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/old.py").touch()
    with pytest.raises(ValueError, match=r"Could not open split .* scripts are no longer"):
        len(HubSource(tmp_path / "old"))


def test_a_hub_address_names_the_repository(monkeypatch):
    def load(path, *_, **__):
        raise ValueError(f"It asked for {path}.")

    monkeypatch.setattr(datasets, "load_dataset", load)
    with pytest.raises(ValueError, match="It asked for owner/name"):
        len(HubSource("hf://datasets/owner/name"))
