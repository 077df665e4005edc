"""Pretrained models, against the CPU's answers."""

import numpy as np
import pytest

import timelane as tl
from helpers.models import exported
from helpers.oracle import floats
from timelane.text import Embedder, Generator

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.fixture
def gpu(own_gpu):
    """With as few bindings as WebGPU allows, and like Metal with no float64."""
    return own_gpu(["shader-f64"], {"max-storage-buffers-per-shader-stage": 8})


TEXTS = ["Stale bread", "An old, dry loaf lay on the table", "Rates rose"]


@pytest.mark.asyncio
@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-5), ("medium", 2e-3)])
@pytest.mark.parametrize("owner", ["Xenova", "sentence-transformers"])
async def test_minilm(owner, precision, tolerance, gpu):
    name = f"{owner}/all-MiniLM-L6-v2"
    ours = await Embedder.load(name, device=gpu, precision=precision)
    expected = await (await Embedder.load(name)).embed(TEXTS)
    np.testing.assert_allclose(await ours.embed(TEXTS), expected, atol=tolerance)


def test_resnet18(gpu):
    path, images = exported("resnet18"), floats(1, 3, 224, 224)
    result = tl.compile(path, device=gpu)(images)
    np.testing.assert_allclose(result, tl.compile(path)(images), atol=1e-4)


@pytest.mark.asyncio
async def test_a_smollm2_stream(gpu, cpu):
    texts = []
    for device in (gpu, cpu):
        generator = await Generator.load("HuggingFaceTB/SmolLM2-135M-Instruct", device=device)
        stream = generator.stream("The capital of France is", max_tokens=6, logprobs=0)
        texts.append(("".join([piece async for piece in stream]), stream.logprobs))
    (text, logprobs), (expected, wanted) = texts
    assert text == expected and "Paris" in text
    np.testing.assert_allclose(
        [p.logprob for p in logprobs], [p.logprob for p in wanted], atol=1e-3
    )
