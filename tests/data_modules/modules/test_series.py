import pickle

import pytest
import torch
from lightning.pytorch.cli import LightningArgumentParser

from data_modules import LatticeDataModule, SeriesDataModule
from data_modules.reading import reader as reading
from tests.data_modules.support import DAYS, Waves, assert_same, joined, source_of, steps

ROLES = {"targets": ("units",), "past": ("visits",), "known": ("price",)}


def loaders(data):
    return [getattr(data, f"{split}_dataloader")() for split in ("train", "val", "test", "predict")]


@pytest.mark.parametrize(
    ("n", "split", "ends"),
    [
        (365, (0.7, 0.1, 0.2), [255, 292, 365]),
        (35064, (0.7, 0.1, 0.2), [24544, 28051, 35064]),
        (100, (50, 20, 10), [50, 70, 80]),
        (100, ("2024-02-01", "2024-03-01"), [31, 60, 100]),
    ],
)
def test_split_takes_fractions_counts_or_dates(n, split, ends):
    data = SeriesDataModule(source_of(steps(n), targets=("y",), timeline=DAYS), 4, 2, split)
    assert list(data.bounds.values()) == list(zip([0, *ends], ends, strict=False))


def test_a_window_belongs_to_the_split_that_holds_all_its_targets():
    data = SeriesDataModule(source_of(steps(40)), 5, 3, (20, 10, 10), batch_size=4)
    for loader, first, last in zip(loaders(data), (5, 20, 30), (19, 29, 39), strict=False):
        batch = joined(loader)
        window = torch.cat([batch["values"], batch["targets"]], 1)[:, :, 0, 0]
        assert window.equal(batch["start"][:, None] + torch.arange(8.0))
        assert batch["times"].equal(window.long())
        assert sorted(window[:, 5].tolist()) == list(range(first, last - 1))
        assert sorted(batch["index"].tolist()) == list(range(len(window)))


def test_plain_windows_stay_inside_their_split_and_prediction_covers_the_data():
    data = SeriesDataModule(source_of(steps(43)), 5, 0, (20, 10, 10), stride=2)
    _, val, _, predict = map(joined, loaders(data))
    assert val["start"].tolist() == [20, 22, 24] and val["targets"].shape == (3, 0, 2, 1)
    assert predict["start"].tolist() == [*range(0, 38, 2), 38]


def test_later_rows_change_no_training_batch_and_no_scale():
    values = torch.randn(60, 3, 3)
    changed = torch.cat([values[:42], 1000 * values[42:]])
    one, other = (SeriesDataModule(source_of(x, **ROLES), 6, 3) for x in (values, changed))
    assert_same(joined(one.train_dataloader()), joined(other.train_dataloader()))
    assert_same(vars(one.scaling), vars(other.scaling))


def test_past_only_covariates_end_with_the_inputs():
    values = torch.randn(40, 2, 3)
    data = SeriesDataModule(source_of(values, **ROLES), 4, 2)
    for loader in loaders(data)[:3]:
        batch = joined(loader)
        want = values[batch["start"][:, None] + torch.arange(6)]
        want[:, 4:, :, 1] = torch.nan
        assert_same(batch["covariates"], want[..., 1:])
        assert_same(batch["values"], want[:, :4, :, :1])
    assert not data.rows[:].isnan().any()


def test_prediction_looks_past_the_end_at_known_covariates_alone():
    values = torch.randn(34, 2, 3)
    source = source_of(values[:30], timeline=DAYS, **ROLES)
    source.ahead = lambda n: values[30 : 30 + n]
    data = SeriesDataModule(source, 4, 2)
    [batch] = data.predict_dataloader()
    assert_same(batch["values"][0], values[26:30, :, :1])
    assert batch["targets"].isnan().all() and batch["covariates"][0, 4:, :, 0].isnan().all()
    assert_same(batch["covariates"][0, :, :, 1], values[26:32, :, 2])
    assert batch["times"][0].equal(DAYS.seconds(26, 32))
    longer = data.at_end(4)
    assert longer["times"][0].equal(DAYS.seconds(26, 34))
    assert_same(longer["covariates"][0, ..., 1], values[26:, :, 2])
    assert longer["covariates"][0, 4:, :, 0].isnan().all() and not values.isnan().any()


def test_a_known_covariate_with_no_future_is_reported():
    data = SeriesDataModule(source_of(torch.randn(30, 2, 3), **ROLES), 4, 2)
    assert "'price' has no value for 2 of the 2 steps" in data.lacks_known(2)


def test_prediction_needs_only_one_input_window():
    data = SeriesDataModule(source_of(steps(4)), 4, 2, split=(500, 100, 100))
    data.setup("predict")
    data.setup()
    assert joined(data.predict_dataloader())["start"].tolist() == [0]
    assert data.scaling.std.isfinite().all()
    with pytest.raises(ValueError, match="3 steps, and a prediction takes input_len=4"):
        SeriesDataModule(source_of(steps(3)), 4, 2).setup("predict")


def test_the_season_follows_the_step_unless_given():
    dated = source_of(steps(40), targets=("y",), timeline=DAYS)
    assert SeriesDataModule(dated, 4, 2).season == 7
    assert SeriesDataModule(dated, 4, 2, season=3).season == 3
    assert SeriesDataModule(source_of(steps(40)), 4, 2).season == 1
    described = SeriesDataModule(dated, 4, 2).describe()
    assert described["val"] == "3 windows, 4 steps, 2024-01-29 to 2024-02-01"


def test_data_too_large_to_hold_is_read_lazily_into_the_same_batches(monkeypatch):
    held = SeriesDataModule(Waves(60), 5, 2, batch_size=4)
    want = [joined(loader) for loader in loaders(held)]
    monkeypatch.setattr(reading, "HELD_VALUES", 0)
    monkeypatch.setattr("data_modules.utils.CHUNK_VALUES", 14)
    lazy = pickle.loads(pickle.dumps(SeriesDataModule(Waves(60), 5, 2, batch_size=4)))
    assert_same([joined(loader) for loader in loaders(lazy)], want)
    assert isinstance(lazy.rows, reading.Reader)
    torch.testing.assert_close(vars(lazy.scaling), vars(held.scaling))


def test_no_validation_loader_when_the_split_asks_for_none():
    data = SeriesDataModule(source_of(steps(40)), 4, 2, (0.8, 0, 0.2))
    data.setup("fit")
    assert data.val_dataloader() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_len": 27}, "gives train 28 of its 40 steps, and one window needs 29"),
        (
            {"horizon": 5, "split": (0.7, 0.1001, 0.1999)},
            "gives val 4 of its 40 steps, and one window needs 5",
        ),
        ({"split": (30, 10, 10)}, "asks for 50 steps, and the data has 40"),
        ({"split": (0.7, 0.2, 0.2)}, "sum to 1"),
        ({"split": (0.8, 0.2)}, "three fractions"),
        ({"split": (1.2, -0.1, -0.1)}, "three fractions"),
        ({"split": (30, 20)}, "earlier first"),
        ({"split": ("2024-01-05", "2024-01-09")}, "no dates"),
        ({"season": 0}, "season"),
        ({"batch_size": 0}, "batch_size"),
        ({"scaling": "cel"}, "Did you mean 'cell'"),
        ({"source": source_of(steps(40), targets=("a", "b"))}, "1 feature.*'a', 'b'"),
        ({"source": source_of(steps(40).log())}, r"infinite.*row 0 at cell \(0,\)"),
        ({"source": source_of((steps(40) - 28).sqrt())}, "No target is observed in train"),
    ],
)
def test_mistakes_are_refused_before_training(options, message):
    arguments = {"source": source_of(steps(40)), "input_len": 4, "horizon": 2} | options
    with pytest.raises(ValueError, match=message):
        SeriesDataModule(**arguments).setup()


def test_a_users_own_class_works_from_yaml_and_takes_flags(tmp_path):
    (tmp_path / "own.yaml").write_text("""
data:
  class_path: data_modules.SeriesDataModule
  init_args:
    source: {class_path: tests.data_modules.support.Waves, init_args: {length: 50}}
    input_len: 4
    horizon: 2
    scaling: data_modules.reading.scaling.per_feature
""")
    parser = LightningArgumentParser()
    parser.add_argument("--config", action="config")
    parser.add_lightning_class_args(LatticeDataModule, "data", subclass_mode=True)
    flags = ["--config", str(tmp_path / "own.yaml"), "--data.source.init_args.sensors=3"]
    data = parser.instantiate(parser.parse_args(flags)).data
    want = torch.tensor(Waves(50, 3).values).float()
    assert_same(data.batch("test", [-1])["targets"][0], want[48:])
    torch.testing.assert_close(data.scaling.mean, want[:35].mean().expand(3, 1))


def test_counts_that_leave_steps_out_are_reported():
    def notes(split):
        return " ".join(SeriesDataModule(Waves(240), 4, 2, split).info.notes)

    assert "leaves 140 of the 240" in notes((80, 10, 10))
    assert notes((200, 20, 20)) == notes((0.8, 0.1, 0.1)) == ""


def test_with_no_training_split_a_baseline_falls_back_on_the_first_inputs_and_not_on_zero():
    data = SeriesDataModule(source_of(100 + steps(20)), 3, 1, split=(0, 0, 1), season=10)
    assert data.batch("test", [0])["seasonal"].flatten().tolist() == [101, 101]
