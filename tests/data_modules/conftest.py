import pytest


@pytest.fixture
def offline_datasets(tmp_path, monkeypatch):
    """Gives ``datasets`` a cache of its own, and no network."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
