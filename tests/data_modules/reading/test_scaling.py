import numpy as np
import pytest
import torch
from torch.testing import assert_close

from data_modules import Scaling, SeriesDataModule
from data_modules.reading.scaling import per_cell, per_feature
from tests.data_modules.support import source_of


@pytest.mark.parametrize("chunk", [1, 7, 100])
@pytest.mark.parametrize(("hook", "over"), [(per_cell, 0), (per_feature, (0, 1))])
def test_moments_of_observed_values_survive_a_large_mean(hook, over, chunk):
    x = (1e6 + torch.randn(100, 3, 2)).masked_fill(torch.rand(100, 3, 2) < 0.3, torch.nan)
    fitted, exact = hook(x.split(chunk)), x.double().numpy()
    for got, want in (fitted.mean, np.nanmean(exact, over)), (fitted.std, np.nanstd(exact, over)):
        assert_close(got.flatten(), torch.tensor(want).float().flatten())


def test_constant_and_unobserved_cells_get_a_finite_scale_in_the_datas_units():
    x = torch.randn(30, 3, 1)
    x[:, 1], x[:, 2] = 0.1, torch.nan
    fitted, in_grams = per_cell(x.split(7)), per_cell((1000 * x).split(7))
    assert fitted.mean[1] == x[0, 1] and (fitted.std > 0.1).all()
    assert_close(in_grams.std, 1000 * fitted.std)
    assert_close(in_grams.mean, 1000 * fitted.mean)
    for blank in torch.full((5, 2, 1), 3.0), torch.full((5, 2, 1), torch.nan):
        assert per_cell([blank]).std.eq(1).all() and per_cell([blank]).mean.isfinite().all()


def test_a_hook_sees_the_training_rows_and_leaves_words_and_the_z_scale_alone():
    def peak(chunks):
        assert sum(map(len, chunks)) == 28
        return Scaling(torch.ones(()), torch.cat(list(chunks)).amax(0))

    x = torch.rand(40, 3, 2)
    source = source_of(x, targets=("y",), past=("wind",), categories={"wind": ("N", "S")})
    data = SeriesDataModule(source, 4, 2, scaling=peak)
    assert data.scaling.mean.tolist() == [[1, 0]] * 3
    assert_close(data.scaling.std, torch.stack([x[:28, :, 0].amax(0), torch.ones(3)], 1))
    assert_close(data.z_scale.std[:, 0], x[:28, :, 0].std(0, correction=0))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((0, 1), "must return"),
        (Scaling(torch.zeros(5), torch.ones(5)), r"broadcast to .* \(3, 2\)"),
        (Scaling(torch.zeros(2), torch.zeros(2)), "positive std"),
    ],
)
def test_a_hooks_wrong_answer_is_refused(answer, message):
    data = SeriesDataModule(source_of(torch.rand(40, 3, 2)), 4, 2, scaling=lambda chunks: answer)
    with pytest.raises(ValueError, match=message):
        _ = data.scaling
