"""`td predict` on other samples than the fit's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from PIL import Image

from tests.td_lightning.cli.support import BRIEF, td, write_samples
from tests.td_lightning.cli.test_shipped import (
    cifar10,
    own_cache_and_no_network,  # noqa: F401  (a fixture)
    vowels,
)

SMALL = f"{BRIEF} --test_after_fit false --model.backbone.d_model 8"


def predicted(flags=""):
    td(f"predict --ckpt_path best {flags} --output out.csv").ok()
    return pd.read_csv("out.csv")


def test_a_new_source_is_predicted_and_not_the_fits_test_source():
    td(f"fit --config vowels {vowels()} {SMALL}").ok()
    lines = Path("JapaneseVowels_TEST.ts").read_text().splitlines()
    Path("new.ts").write_text("\n".join(lines[:3] + lines[-4:]))
    old, new = predicted(), predicted("--data.source.path new.ts")
    assert len(old) == 10
    np.testing.assert_allclose(new.iloc[:, -2:], old.iloc[-4:, -2:], atol=1e-5)


def test_a_test_split_is_predicted_only_if_the_new_source_has_it():
    td(f"fit --config cifar10 {cifar10()} {SMALL}").ok()
    Path("digits").rename("moved")
    pq.write_table(pq.read_table("moved/test.parquet")[:7], "moved/train.parquet")
    assert len(predicted("--data.source.path moved")) == 8
    Path("photos").mkdir()
    for name in "ab":
        Image.new("RGB", (32, 32)).save(f"photos/{name}.png")
    assert list(predicted("--data.source.path photos")["file"]) == ["a.png", "b.png"]


def test_the_fits_targets_do_not_choose_among_new_samples():
    write_samples()
    td(f"fit --config samples.yaml {BRIEF}").ok()
    np.save("new.npy", np.load("grids.npy") + 1)
    assert len(predicted("--data.source.path new.npy")) == 31
