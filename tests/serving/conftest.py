import pytest

import timelane as tl
from helpers.servers import Held
from helpers.systems import WINDOWS
from helpers.text_models import tiny_embedder, tiny_generator, tiny_reranker
from timelane.text import Embedder, Generator, Reranker


@pytest.fixture(scope="module")
def anyio_backend():
    """What uvicorn runs on."""
    return "asyncio", {"use_uvloop": not WINDOWS}


@pytest.fixture(scope="module")
def shared_device():
    with tl.Device(lanes=2) as device:
        yield device


@pytest.fixture(scope="module")
def text_models(tmp_path_factory, shared_device):
    folder = tmp_path_factory.mktemp("models")
    return {
        "us/embed": Embedder(tiny_embedder(folder / "embed"), device=shared_device),
        "rank": Reranker(tiny_reranker(folder / "rank"), device=shared_device),
        "write": Generator(tiny_generator(folder / "write"), device=shared_device),
    }


@pytest.fixture
def held(cpu):
    return Held(cpu)
