import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, for this process and those that it starts."""
    monkeypatch.setenv("TIMELANE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reference(make_device):
    return make_device("reference", lanes=1)
