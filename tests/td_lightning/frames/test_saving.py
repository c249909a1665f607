"""A save is whole or absent, touches only our own files, and damage to it is noticed."""

import errno
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import Callback

import td_core
from td_lightning import Forecaster, TableForecaster
from tests.td_lightning.cli.support import contents, td
from tests.td_lightning.forecasting.support import forecaster, sales


@pytest.fixture(scope="module")
def other():
    """With other files too: it has no test split."""
    quick = {"trainer": {"max_steps": 1}, "refit": False, "split": (0.8, 0.2, 0.0)}
    return forecaster(**quick).fit(sales(60))


def visible(folder):
    return {path: data for path, data in contents(folder).items() if "/." not in str(path)}


@pytest.mark.parametrize("earlier", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_save_that_ends_at_any_point_is_whole_or_absent(fitted, other, monkeypatch, earlier):
    states, numbers = [], count()
    if earlier:
        fitted.save("m")
    old = visible("m")

    def copying_first(function):
        def call(*arguments, **named):
            if Path("m").exists():  # what a kill here would leave
                states.append(shutil.copytree("m", f"state{next(numbers)}"))
            return function(*arguments, **named)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        other.save("m")
    new, outcomes = visible("m"), []
    assert contents(Path("m")) == new and not any("test_" in str(path) for path in new)
    for state in states:
        shutil.rmtree("m")
        os.rename(state, "m")
        if Path("m/config.yaml").exists():  # `td` would open it as it is.
            assert visible("m") in (old, new)
        try:
            TableForecaster.load("m")
        except FileNotFoundError:
            assert not earlier
        outcomes.append([old, new].index(visible("m")))
        other.save("m")
        assert contents(Path("m")) == new
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_full_disk_leaves_the_earlier_save(fitted, other, monkeypatch):
    fitted.save("m")
    before, calls = contents(Path("m")), count()

    def fsync(descriptor):
        if next(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        other.save("m")
    assert contents(Path("m")) == before


def test_the_users_own_files_stay(fitted, other):
    fitted.save("m")
    for name in ("test_sales.csv", "plot.png", "checkpoints/mine.ckpt"):
        Path("m", name).write_text("mine")
    other.save("m")
    assert list(contents(Path("m")).values()).count(b"mine") == 3
    config = Path("m/config.yaml")
    config.write_text(config.read_text().replace("table.parquet", "elsewhere.csv"))
    with pytest.raises(ValueError, match=r"table\.parquet is not from a save"):
        other.save("m")


def test_a_table_that_only_shares_our_name_is_neither_read_nor_deleted():
    sales().to_parquet("table.parquet")
    model = forecaster(trainer={"max_steps": 1}, refit=False).fit("table.parquet")
    model.save("m")
    sales(50).to_parquet("m/table.parquet")
    model.save("m")
    assert len(pd.read_parquet("m/table.parquet")) == 300
    assert TableForecaster.load("m").predict().equals(model.predict())


def test_a_changed_byte_in_any_kind_of_file_is_refused(fitted):
    fitted.save("m")
    td_core.save(fitted.model, "m/model.pt")
    best, weight = (
        "m/checkpoints/best.ckpt",
        max(fitted.model.parameters(), key=lambda p: p.numel()),
    )
    for path in map(Path, (best, "m/model.safetensors", "m/model.pt")):
        data = bytearray(path.read_bytes())
        data[data.index(weight.detach().numpy().tobytes()) + 9] ^= 1
        path.write_bytes(data)
    for opening in (
        lambda: TableForecaster.load("m"),
        lambda: Forecaster.load_from_checkpoint(best),
        lambda: td_core.load("m/model.safetensors"),
        lambda: td_core.load("m/model.pt"),
    ):
        with pytest.raises(ValueError, match="is damaged"):
            opening()
    assert "is damaged" in td("predict --config m/config.yaml").err


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_ends_a_fit_as_it_ends_any_program(number, kind, capsys):
    class Signal(Callback):
        def on_train_batch_end(self, *_):
            signal.raise_signal(number)

    with pytest.raises(kind) as caught:
        forecaster(trainer={"callbacks": [Signal()]}).fit(sales())
    assert not isinstance(caught.value, Exception)
    assert kind is KeyboardInterrupt or caught.value.code == 143
    assert capsys.readouterr().err.endswith(f"Stopped by {number.name} after step 1.\n")


def test_later_edits_of_the_callers_frame_change_nothing():
    values = sales()["units"].to_numpy(copy=True)
    frame = pd.DataFrame({**sales().drop(columns="units"), "units": values}, copy=False)
    model = forecaster(trainer={"max_steps": 1}, refit=False).fit(frame)
    before = model.predict()
    values *= 100
    assert frame["units"].max() > 1000
    pd.testing.assert_frame_equal(model.predict(), before)
