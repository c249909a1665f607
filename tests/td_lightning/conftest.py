import pytest

from tests.td_lightning.forecasting.support import forecaster, sales


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def fitted():
    """A refitted forecaster with quantiles and totals. Tests leave it as it is."""
    return forecaster(quantiles=[0.1, 0.9], totals=[["store"], []]).fit(sales())
