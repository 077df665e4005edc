"""Fixtures for the tests that every device must pass."""

import pytest

from helpers.waiting import Gate
from timelane.testing import SimDevice


@pytest.fixture(params=["cpu", "reference", "sim", "sync", "opaque", "gpu"])
def any_kind(request):
    return request.param


@pytest.fixture(params=["cpu", "reference", "sim", "opaque", "gpu"])
def async_kind(request):
    """The devices whose submissions return before their work is done."""
    return request.param


@pytest.fixture(autouse=True)
def patient_simulator(monkeypatch):
    """A loaded machine must not look like a deadlock."""
    monkeypatch.setitem(SimDevice.__init__.__kwdefaults__, "patience", 100)


@pytest.fixture
def any_device(any_kind, make_device):
    return make_device(any_kind, lanes=2)


@pytest.fixture
def async_device(async_kind, make_device):
    return make_device(async_kind, lanes=2)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()
