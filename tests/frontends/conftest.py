import pytest


@pytest.fixture
def reference(make_device):
    """The device that compiles no kernels, for tests of what a frontend makes."""
    return make_device("reference")
