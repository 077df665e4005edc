"""Each level of precision on pretrained models, against float32."""

import pydoc_data.topics

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.models import download, exported
from helpers.precision import BOUNDS, error_of
from timelane.text import Embedder, Generator

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]

LOWER = ("high", "medium", "low")
PARAGRAPHS = [" ".join(each.split()) for each in pydoc_data.topics.topics["types"].split("\n\n")]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_embeddings(name):
    download(name, "model.safetensors")

    def vectors(level):
        embedder = Embedder(name, "model.safetensors", precision=level)
        return anyio.run(lambda: embedder.embed(PARAGRAPHS[:32], truncate=True))

    exact = vectors("highest")
    for level in LOWER:
        assert error_of(vectors(level), exact) < BOUNDS[level]


def test_perplexity():
    download(name := "HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")

    def perplexity(level):
        generator, losses = Generator(name, "model.safetensors", precision=level), []
        ids = generator._tokenizer.encode(" ".join(PARAGRAPHS), 2048, "right").ids[:2048]
        pieces = ids.reshape(16, -1)
        streams = [generator.module.instance() for _ in pieces]
        for given, following in zip(pieces.T, pieces.T[1:], strict=False):
            calls = [
                stream.submit([[token]], [0]) for stream, token in zip(streams, given, strict=True)
            ]
            logits = np.array([call.result()[0, 0] for call in calls], "f8")
            losses.append(np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), following])
        return np.exp(np.mean(losses))

    assert perplexity("low") == pytest.approx(perplexity("highest"), rel=0.02)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("resnet18", (1, 3, 224, 224)), ("vit", (1, 3, 224, 224)), ("whisper_encoder", (1, 80, 3000))],
)
def test_images_and_speech(name, shape):
    smooth = np.sin(np.random.default_rng(0).standard_normal(shape, "float32").cumsum(-1) / 8)
    exact = tl.compile(exported(name))(smooth)
    for level in LOWER:
        assert error_of(tl.compile(exported(name), precision=level)(smooth), exact) < BOUNDS[level]
