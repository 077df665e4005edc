import pytest

from helpers.devices import *  # noqa: F403
from timelane.queues.memory import allocator
from timelane.runtime.state import caches


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(allocator, "MIN_CAPACITY", 2)
    monkeypatch.setattr(allocator, "GROWTH", 2)
    monkeypatch.setattr(caches, "MIN_SHARED_ROWS", 2)
