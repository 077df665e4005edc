"""Well-known models load by name, and give the answers of their own libraries."""

import anyio
import numpy as np
import pytest

library = pytest.importorskip("sentence_transformers")

import torch  # noqa: E402
import transformers  # noqa: E402

from helpers.models import download  # noqa: E402
from timelane.text import Classifier, Embedder, Generator, Reranker  # noqa: E402

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]

CHECKPOINT = "model.safetensors"
TEXTS = [
    "",
    " ",
    "Stale bread makes the best toast.",
    "  Ünïcödé, 駅はどこですか? 🙂 \t tabs\r\nand\x00 a null ",
    "[SEP] <pad> [PAD] </s> <mask> [MASK]",
    "x" * 300,
    "The quick brown fox jumps over 13 lazy dogs. " * 60,
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
        "answerdotai/ModernBERT-base",
    ],
)
def test_embedders(name):
    download(name, CHECKPOINT)
    embedder = Embedder(name, CHECKPOINT)
    vectors = anyio.run(lambda: embedder.embed(TEXTS, truncate=True))
    expected = library.SentenceTransformer(name, device="cpu").double().encode(TEXTS, batch_size=1)
    # ModernBERT's are not normalised. On some texts, PyTorch's in float32 are off by 4e-4.
    np.testing.assert_allclose(vectors, expected, atol=1e-4 * max(abs(expected).max() / 10, 1))


def test_reranker():
    download(name := "cross-encoder/ms-marco-MiniLM-L6-v2", CHECKPOINT)
    reranker, query = Reranker(name, CHECKPOINT), "What is old bread good for?"
    scores = anyio.run(lambda: reranker.score(query, TEXTS, truncate=True))
    expected = library.CrossEncoder(name, device="cpu").predict([(query, each) for each in TEXTS])
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_classifier():
    download(name := "distilbert/distilbert-base-uncased-finetuned-sst-2-english", CHECKPOINT)
    classifier = Classifier(name, CHECKPOINT)
    found = anyio.run(lambda: classifier.classify([*TEXTS, ("Good", "Bad")], truncate=True))
    pipeline = transformers.pipeline("text-classification", name, top_k=None, truncation=True)
    expected = pipeline([*TEXTS, {"text": "Good", "text_pair": "Bad"}])
    for scores, listed in zip(found, expected, strict=True):
        assert scores == pytest.approx({each["label"]: each["score"] for each in listed}, abs=1e-4)


@pytest.mark.parametrize("size", ["135M", "360M", "1.7B"])
def test_generators(size):
    download(name := f"HuggingFaceTB/SmolLM2-{size}-Instruct", CHECKPOINT)
    chat = [{"role": "user", "content": TEXTS[3] + "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    expected = model.generate(**inputs, max_new_tokens=8, **options)
    del model

    async def write():
        return "".join([piece async for piece in generator.stream(chat, 8)])

    generator, prompt = Generator(name, CHECKPOINT), inputs["input_ids"].numpy()
    new = expected.sequences[0, prompt.size :]
    assert anyio.run(write) == tokenizer.decode(new, skip_special_tokens=True)
    stream = generator.module.instance()
    for ids, logits in zip([prompt, *new.numpy()[:-1, None, None]], expected.logits, strict=True):
        np.testing.assert_allclose(stream(ids, [ids.size - 1])[0], logits, atol=1e-4)
