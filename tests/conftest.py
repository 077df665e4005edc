import os
import signal
import sys

import pytest

import timelane as tl
from helpers import lock_checks
from helpers.kinds import open_device
from helpers.models import download
from helpers.systems import WINDOWS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Else onnxruntime reports each session to its makers.

LOOPS = {"asyncio": "asyncio", "uvloop": ("asyncio", {"use_uvloop": True}), "trio": "trio"}
SYSTEMS = {
    "posix": ("needs forks, signals, links, modes or terminals, as Windows has not", not WINDOWS),
    "linux": ("looks at what only Linux shows", sys.platform == "linux"),
}
"""Markers, each with its meaning and whether such a test can run here."""


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    lock_checks.install()
    for name, (meaning, _) in SYSTEMS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_runtest_setup(item):
    for name, (meaning, runs_here) in SYSTEMS.items():
        if item.get_closest_marker(name) and not runs_here:
            pytest.skip(f"it {meaning}")


def pytest_collection_modifyitems(items):
    if WINDOWS:  # There is no uvloop for it.
        items[:] = [item for item in items if "uvloop" not in item.name]


@pytest.fixture(autouse=True)
def lock_is_held_where_required():
    yield
    found = lock_checks.violations.copy()
    lock_checks.violations.clear()
    assert not found, "".join(f"{name} needs the lock:\n{stack}" for name, stack in found.items())


@pytest.fixture(params=LOOPS.values(), ids=LOOPS)
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache of kernels and models. Workers share theirs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["TIMELANE_CACHE"] = str(shared / "cache")


@pytest.fixture
def make_device():
    made = []

    def make(kind="cpu", **options):
        made.append(open_device(kind, **options))
        return made[-1]

    yield make
    for device in made:
        device.__exit__(RuntimeError, None, None)


@pytest.fixture
def cpu(make_device):
    return make_device("cpu", lanes=2)


@pytest.fixture(params=["cpu", "reference", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, make_device):
    """Each of the ways to run kernels."""
    return make_device(request.param, lanes=2)


@pytest.fixture(scope="session")
def minilm_path():
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="session")
def minilm(minilm_path):
    return tl.compile(minilm_path)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, for this process and those that it starts."""
    monkeypatch.setenv("TIMELANE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reference(make_device):
    return make_device("reference", lanes=1)
