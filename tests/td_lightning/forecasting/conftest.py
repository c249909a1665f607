import pytest

from tests.td_lightning.forecasting.support import forecaster, sales


@pytest.fixture(scope="package")
def fitted():
    """A refitted forecaster with quantiles and totals. Tests leave it as it is."""
    return forecaster(quantiles=[0.1, 0.9], totals=[["store"], []]).fit(sales())
