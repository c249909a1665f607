import numpy as np
import pytest
import torch

from data_modules import SeriesDataModule, SyntheticDataModule, SyntheticSource
from data_modules.sources.synthetic.calendar import Calendar
from data_modules.sources.synthetic.sampler import Sampler
from data_modules.sources.synthetic.source import _KINDS, share_of


def test_a_source_is_seeded_and_serves_a_series_data_module():
    first, again, other = (SyntheticSource([s], (2, 3), 90, (7,), 1, 2) for s in (0, 0, 1))
    torch.testing.assert_close(first[:], again[:], equal_nan=True)
    assert not torch.equal(first[:].nan_to_num(), other[:].nan_to_num())
    batch = SeriesDataModule(first, 14, 7).batch("train", [0])
    assert batch["covariates"].shape == (1, 21, 6, 3)


def test_series_share_factors_within_a_lattice_and_not_between_lattices():
    noise = Sampler([0], 40, (2,), 400).noise()
    within = np.mean([np.corrcoef(pair)[0, 1] for pair in noise])
    between = np.mean([np.corrcoef(noise[i, 0], noise[i + 1, 0])[0, 1] for i in range(39)])
    assert within > 0.1 and abs(between) < 0.03


def test_lingering_equals_its_recurrence():
    sampler = Sampler([0], 2, (), 9)
    shocks, kept = sampler.own(), np.array([[0.8], [-0.3]])
    shocks[:, 0] = 0
    want = shocks.copy()
    for step in range(1, 9):
        want[:, step] += kept[:, 0] * want[:, step - 1]
    np.testing.assert_allclose(sampler.lingering(shocks, kept), want, atol=1e-12)


def test_batches_vary_and_hide_the_future_of_past_covariates():
    data = SyntheticDataModule(batch_size=4)
    batches = [data.batch("train", [i]) for i in range(30)]
    assert len({batch["layout"].seasons for batch in batches}) >= 4
    assert not any(batch["values"].isinf().any() for batch in batches)
    with_past = [batch for batch in batches if batch["layout"].past]
    assert with_past
    for batch in with_past:
        layout = batch["layout"]
        assert batch["covariates"][:, layout.input_len :, :, : layout.past].isnan().all()
    assert data.batch("val", [0])["layout"] != batches[0]["layout"]


@pytest.mark.parametrize("kind", _KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("seasons", [(), (2,), (2, 10), (3, 5), (7, 364), (12,), (24, 168), (52,)])
def test_every_kind_is_finite_at_any_step_that_can_draw_it(kind, seasons):
    for seed, (shape, steps) in enumerate([((1,), 7), ((2, 2), 90)]):
        draw = Sampler([seed], 2, shape, steps)
        calendar = Calendar(draw, seasons)
        values = kind(draw, calendar, np.zeros(1)) if share_of(kind, calendar) else draw.own()
        assert values.shape == (2, *shape, steps) and np.isfinite(values).all()
