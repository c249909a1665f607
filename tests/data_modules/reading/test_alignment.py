import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from data_modules import SampleDataModule, SeriesDataModule, TableSource, Timeline
from td_core import Lattice
from tests.data_modules.support import DAYS, assert_same, source_of

LABELS = {"store": ["a", "b", "c"], "item": [7, 8]}
VALID = torch.tensor([[1, 1], [0, 1], [1, 0]]).bool()
INFO = {
    "targets": ("units", "sales"),
    "past": ("wind",),
    "categories": {"wind": ("N", "S")},
    "timeline": DAYS,
}
# Each value says which step, store and item it belongs to; the last feature is a word's index.
PLACES = torch.arange(120.0).view(20, 3, 2, 1)
VALUES = torch.cat([PLACES, -PLACES, PLACES % 2], -1)
STORED = Path(__file__).parents[1] / "stored" / "signature-1.json"


def series(values=VALUES, labels=LABELS, valid=VALID, new_cells="error", **info):
    lattice = Lattice(
        valid.shape, list(labels), valid, True, {k: v for k, v in labels.items() if v}
    )
    return SeriesDataModule(source_of(values, lattice, **INFO | info), 3, 1, new_cells=new_cells)


def aligned(data):
    data.align_to(json.loads(STORED.read_text()))
    return data


def test_a_signature_is_plain_and_the_stored_format_has_not_moved():
    assert series().signature() == json.loads(STORED.read_text()) | {"version": 3, "open": []}


@pytest.mark.parametrize("set_up_first", [False, True])
def test_reordered_axes_labels_features_and_words_give_the_trained_batches(set_up_first):
    values = VALUES[:, [2, 0, 1]].transpose(1, 2)[..., [1, 0, 2]]
    values[..., 2] = 1 - values[..., 2]
    data = series(
        values,
        {"item": ["7", "8"], "store": ["c", "a", "b"]},
        VALID[[2, 0, 1]].T,
        targets=("sales", "units"),
        categories={"wind": ("S", "N")},
    )
    if set_up_first:
        data.batch("test", [0])
    aligned(aligned(data))
    assert data.signature() == series().signature() and data.info.notes == ()
    assert_same(data.batch("test", [0, 3]), series().batch("test", [0, 3]))
    assert_same(vars(data.scaling), vars(series().scaling))


@pytest.mark.parametrize(("zero", "fill"), [(False, torch.nan), (True, 0.0)])
def test_a_label_that_is_now_missing_shifts_nothing(zero, fill):
    data = series(VALUES[:, 1:], LABELS | {"store": ["b", "c"]}, VALID[1:], missing_is_zero=zero)
    with pytest.warns(UserWarning, match=r"lacks 2 cell.*'store': 'a', 'item': 7"):
        aligned(data)
    want = VALUES[:, VALID]
    want[:, :2] = torch.tensor([fill, fill, torch.nan])
    assert_same(data.rows[:], want)


def test_a_new_label_is_refused_by_name_or_dropped_on_request():
    values = torch.cat([torch.zeros(20, 1, 2, 3), VALUES], 1)
    new = values, LABELS | {"store": ["new", "a", "b", "c"]}, torch.cat([VALID[:1], VALID])
    refused = series(*new)
    with pytest.raises(ValueError, match=r"of 'store' \('new'\).*new_cells: drop"):
        aligned(refused)
    assert refused.lattice.shape == (4, 2)
    with pytest.warns(UserWarning, match="'new'.*left out"):
        assert_same(aligned(series(*new, new_cells="drop")).rows[:], VALUES[:, VALID])


def test_a_new_word_is_unobserved():
    with pytest.warns(UserWarning, match="'wind'.*'E'"):
        data = aligned(series(categories={"wind": ("E", "N")}))
    assert_same(data.rows[:][..., 2], torch.where(VALUES[:, VALID][..., 2] == 0, torch.nan, 0.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"valid": torch.ones(3, 2).bool()}, "2 cell.*'store': 'b', 'item': 7"),
        ({"labels": {"shop": ["a", "b", "c"], "item": [7, 8]}}, "axes.*'store'.*'shop'"),
        ({"labels": LABELS | {"item": None}}, "'item' has labels in the checkpoint"),
        ({"labels": LABELS | {"store": ["A", "B", "C"]}, "new_cells": "drop"}, "shares no cell"),
        ({"targets": ("units", "cost")}, "'sales'.*'cost'"),
        ({"past": (), "known": ("wind",)}, "past-only covariates"),
        ({"categories": {}}, "text covariates"),
        ({"timeline": Timeline.steps()}, "steps of 'day'"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        aligned(series(**change))


def test_unlabelled_axes_must_keep_their_size_and_a_mask_is_matched_by_position():
    trained = SeriesDataModule(source_of(PLACES), 3, 1).signature()
    with pytest.raises(ValueError, match="'dim0' has size 2 in the data and 3"):
        SeriesDataModule(source_of(PLACES[:, 1:]), 3, 1).align_to(trained)
    data = SeriesDataModule(source_of(PLACES, Lattice((3, 2), valid=VALID)), 3, 1)
    with pytest.warns(UserWarning, match="lacks 2 cell"):
        data.align_to(trained)
    assert_same(data.rows[:], PLACES.masked_fill(~VALID[..., None], torch.nan).flatten(1, 2))


def test_another_format_or_kind_of_data_is_refused():
    with pytest.raises(ValueError, match="format 4"):
        series().align_to(series().signature() | {"version": 4})
    with pytest.raises(ValueError, match="SeriesDataModule"):
        aligned(SampleDataModule(series().source))


def test_a_target_column_that_is_left_out_is_not_filled_in():
    frame = pd.DataFrame({"t": np.arange(20), "a": 1.0, "b": 2.0})
    both, one = (
        SeriesDataModule(TableSource(frame, [], "t", targets, targets_axis="series"), 3, 1)
        for targets in (["a", "b"], ["b"])
    )
    with pytest.raises(ValueError, match=r"targets \['a', 'b'\], and the data has \['b'\]"):
        one.align_to(both.signature())
