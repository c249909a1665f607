"""Totals among the labels are found by arithmetic, and chance sums are not."""

import numpy as np
import pandas as pd
import pytest

from data_modules import TableSource
from tests.data_modules.sources.table.samples import advised, csv_source


def counts(n, steps=24, mean=50, seed=0):
    rng = np.random.default_rng(seed)
    return rng.poisson(mean * rng.lognormal(size=(n, 1)), (n, steps)).astype(float)


def long(values, **labels):
    n, steps = values.shape
    columns = {axis: np.repeat(list(map(str, words)), steps) for axis, words in labels.items()}
    return pd.DataFrame(columns | {"t": np.tile(range(steps), n), "y": values.ravel()})


def totals(frame, **options):
    """The labels that the note says to exclude."""
    axes = list(frame.columns[: list(frame.columns).index("t")])
    notes = [n for n in TableSource(frame, axes, "t", **options).info.notes if "Totals" in n]
    return advised(notes[0], "exclude")["exclude"] if notes else {}


def test_a_subtotal_is_kept_and_its_note_gives_the_line_that_drops_it(tmp_path):
    months = np.arange(1, 13)
    rows = {"s": months + 2000, "tea": months, "jam": months + 1, "No: 1": 2 * months + 1}
    text = pd.DataFrame(rows).T.to_csv(header=False)
    source = csv_source(tmp_path, text)
    (note,) = source.info.notes
    assert source.lattice.n_valid == 3 and "'No: 1' equals 'tea' + 'jam'" in note
    source = csv_source(tmp_path, text, **advised(note, "exclude"))
    assert (source.lattice.labels, source.info.notes) == ({"s": ("jam", "tea")}, ())


@pytest.mark.parametrize("missing_rows", ["unobserved", "zero"])
def test_totals_on_two_axes_with_no_rows_for_zeros_and_a_target_that_is_a_rate(missing_rows):
    cube = counts(24, mean=2).reshape(6, 4, -1)
    cube[2], cube[:, 0] = np.delete(cube, 2, 0).sum(0), 0
    cube[:, 0] = cube.sum(1)
    frame = long(cube.reshape(24, -1), a=np.arange(24) // 4, b=np.arange(24) % 4).query("y > 0")
    frame.insert(3, "rate", np.sqrt(frame["y"]))
    assert totals(frame, missing_rows=missing_rows) == {"a": ["2"], "b": ["0"]}
    assert totals(frame, exclude={"a": [2]}) == {"a": ["2"], "b": ["0"]}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shift", [0, 80], ids=["counts", "with negative values"])
def test_subtotals_and_their_total_in_any_order(seed, shift):
    parts = counts(12, 60, seed=seed) - shift
    sums = [parts[[0, 3, 7]].sum(0), parts[[1, 2, 9, 10]].sum(0), parts.sum(0)]
    frame = long(np.vstack([parts, *sums]), s=[*range(12), "x", "y", "z"])
    assert sorted(totals(frame.sample(frac=1, random_state=seed))["s"]) == ["x", "y", "z"]


@pytest.mark.parametrize("at", [0, 9], ids=["above", "below"])
def test_subtotals_beside_their_rows_among_more_labels_than_steps(at):
    groups = counts(500, 12, mean=500).reshape(50, 10, -1)
    groups[:, at] = np.delete(groups, at, 1).sum(1)
    labels = np.random.default_rng(0).permutation(500).astype(str)
    assert totals(long(groups.reshape(500, -1), s=labels)) == {"s": list(labels[at::10])}


def test_each_group_s_own_total_among_many_groups_in_any_order():
    groups = counts(400, 12, mean=500).reshape(80, 5, -1)
    groups[::2, 2] = np.delete(groups, 2, 1)[::2].sum(1)
    frame = long(groups.reshape(400, -1), a=np.arange(400) // 5, b=range(400))
    found = totals(frame.sample(frac=1, random_state=0))
    assert sorted(map(int, found.pop("b"))) == list(range(2, 400, 10)) and not found


def test_a_pivot_table_s_subtotals_in_either_column():
    parts = counts(4)
    values = np.vstack([parts, parts[:2].sum(0), parts[2:].sum(0)])
    frame = long(values, a="NNSSNS", b=["tea", "jam", "tea", "jam", "N sum", "S sum"])
    assert totals(frame) == {"b": ["N sum", "S sum"]}
    frame = long(values, a=[*"NNSS", "N sum", "S sum"], b=["tea", "jam", "tea", "jam", "", ""])
    assert totals(frame, blank_label="none") == {"b": ["none"]}


def test_a_total_among_the_columns_of_a_wide_table():
    frame = pd.DataFrame(counts(3).T, columns=list("abc"))
    frame = frame.assign(Summe=frame.sum(axis=1)).reset_index(names="t")
    assert totals(frame, targets_axis="k") == {"k": ["Summe"]}


def test_rounded_and_suppressed_values_hide_no_total_and_a_near_sum_is_none():
    parts = counts(7) / 7
    values = np.vstack([parts, parts.sum(0)]).round(1)
    values[3, 5] = np.nan
    assert totals(long(values, s=range(8))) == {"s": ["7"]}
    values[7] *= 1.01
    assert totals(long(values, s=range(8))) == {}


def test_a_long_list_of_totals_is_cut_short():
    groups = counts(900, 12, mean=500).reshape(300, 3, -1)
    groups[:, 0] = groups[:, 1:].sum(1)
    assert len(totals(long(groups.reshape(900, -1), s=range(900)))["s"]) == 200


UNRELATED = {
    "rare sales": counts(600, 12, mean=0.1),
    "rare sales at one price": 2.99 * counts(600, 24, mean=0.1),
    "few steps": counts(2000, 3, mean=3),
    "slow meters": counts(200, mean=0.05).cumsum(1),
    "constants": np.arange(1, 21)[:, None] + np.zeros(100),
    "twins beside empty series": counts(1, 100) * np.array([1, 1, 0, 0])[:, None],
    "twins beside a tiny series": np.vstack([counts(1, 100, 1e5)] * 2 + [np.eye(100)[:2]]),
}


@pytest.mark.parametrize("name", UNRELATED)
def test_chance_sums_are_no_totals(name):
    values = UNRELATED[name]
    cells = np.arange(len(values))
    assert totals(long(values, s=cells)) == totals(long(values, a=cells // 4, b=cells)) == {}
