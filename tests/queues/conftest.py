import pytest

from support.waiting import Gate


@pytest.fixture(params=["cpu", "reference", "sim", "sync"])
def any_kind(request):
    return request.param


@pytest.fixture(params=["cpu", "reference", "sim"])
def async_kind(request):
    """The devices whose submissions return before their work is done."""
    return request.param


@pytest.fixture
def make_device(make_device):
    def make(kind="cpu", **options):
        # A loaded machine must not look like a deadlock.
        patience = {"patience": 100} if kind == "sim" else {}
        return make_device(kind, **{"lanes": 2, **patience, **options})

    return make


@pytest.fixture
def any_device(any_kind, make_device):
    return make_device(any_kind)


@pytest.fixture
def async_device(async_kind, make_device):
    return make_device(async_kind)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()
