import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from data_modules import ArraySource, SampleDataModule, SeriesDataModule, TableSource
from td_lightning.outputs.inspection import inspect
from tests.data_modules.sources.table.samples import SALES, sales


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Inspect a data module. Gives the report, with single spaces, and the figure."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    monkeypatch.setenv("COLUMNS", "200")

    def run(datamodule):
        assert inspect(datamodule, tmp_path / "run").read_bytes().startswith(b"\x89PNG")
        return " ".join(capsys.readouterr().out.split()), figures[-1]

    return run


def test_the_report_shows_what_was_decided_and_the_picture_what_is_observed(tmp_path, run):
    frame = sales(20).assign(weather="rain", spare=0).drop(index=[0, 6, 7, 8])
    frame.to_csv(tmp_path / "sales.csv", index=False, sep=";", decimal=",")
    source = TableSource(tmp_path / "sales.csv", known_covariates="weather", **SALES)
    report, figure = run(SeriesDataModule(source, 4, 2))
    for fact in [
        "separated by semicolons, header in row 1",
        "columns not used spare",
        "store (2) x product (2)",
        "3 of 4 (75%)",
        "time step day",
        "train 9 windows",
        "labels of store 007, North Side",
        "units target 56 (93.3%) 1.5 to 2019.5",
        "weather known ahead 59 (98.3%) text",
        "read as the decimal mark",
        "1 of 20 steps is unobserved in every cell: 2024-01-07",
    ]:
        assert fact in report
    expected = np.full((3, 20), 100)
    expected[0, 0] = expected[:, 2] = 0
    assert np.array_equal(figure.axes[0].images[0].get_array(), expected)


def test_labels_stay_text_in_the_terminal_and_the_picture(run):
    labels = ["[/red][bold]x", r"$\nocommand$", "\x1b[2Jwiped", ":smile:"]
    rows = [(label, "$^$", t, 1) for label in labels for t in range(20)]
    frame = pd.DataFrame(rows, columns=["[b]$_$", "k", "t", "[/y]"])
    report, figure = run(SeriesDataModule(TableSource(frame, ["[b]$_$", "k"], "t"), 2, 1))
    for text in ["[/red][bold]x", r"\x1b[2Jwiped", ":smile:", "labels of [b]$_$", "[/y] target"]:
        assert text in report
    assert r"$\nocommand$ / $^$" in [tick.get_text() for tick in figure.axes[0].get_yticklabels()]


def test_data_too_short_to_train_is_reported_and_then_refused(tmp_path, capsys):
    with pytest.raises(ValueError, match="too short"):
        inspect(SeriesDataModule(TableSource(sales(), **SALES), 28, 7), tmp_path)
    assert "14 steps" in capsys.readouterr().out and (tmp_path / "observed.png").exists()


def test_many_samples_are_drawn_in_bins(tmp_path, run):
    values = np.ones((1000, 3, 1), np.float32)
    values[::2, 1] = np.nan
    np.save(tmp_path / "x.npy", values)
    report, figure = run(SampleDataModule(ArraySource(tmp_path / "x.npy"), np.arange(1000) % 2))
    assert "input 2,500 (83.3%)" in report
    assert np.array_equal(figure.axes[0].images[0].get_array(), np.tile([[100], [50], [100]], 500))
