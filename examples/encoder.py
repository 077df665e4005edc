"""The sentence encoder that the examples share: MiniLM with mean pooling, as one module."""

import re
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import timelane as tl

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
TOKENS = tl.Spec(("batch", "length"), "int64")


@dataclass(frozen=True)
class Encoder:
    """`module` takes the (ids, mask) that `tokenize` makes, and gives one unit vector a text."""

    name: str
    tokenize: Callable[[Sequence[str]], tuple[np.ndarray, np.ndarray]]
    module: tl.Module


def load_encoder(device: tl.Device | None = None) -> Encoder:
    """MiniLM from the model hub, or a small built-in model if that cannot be reached. Blocks."""
    from huggingface_hub import hf_hub_download

    try:
        files = [hf_hub_download(REPOSITORY, f) for f in ("onnx/model.onnx", "tokenizer.json")]
    except Exception as error:
        print(
            f"Cannot download {REPOSITORY} ({type(error).__name__}). "
            "Using a small built-in model, which matches spelling and not meaning.",
            file=sys.stderr,
        )
        return built_in(device)
    return minilm(*files, device)


def minilm(model_path: str, tokenizer_path: str, device: tl.Device | None = None) -> Encoder:
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(tokenizer_path).compile()
    model = tl.compile(model_path, device=device)

    def embed(ids, mask):
        return mean_pool(model(ids, mask, np.zeros_like(ids)), mask)

    def tokenize(texts):
        cut = Truncation(MAX_TOKENS)
        return pad([tokenizer.encode(text, padding=None, truncation=cut).ids for text in texts])

    return Encoder(REPOSITORY, tokenize, tl.compile(embed, TOKENS, TOKENS, device=device))


def built_in(device: tl.Device | None = None) -> Encoder:
    """The mean of a random vector for each run of three letters."""
    table = np.random.default_rng(0).standard_normal((8192, 384), "float32")

    def embed(ids, mask):
        return mean_pool(tl.asarray(table)[ids], mask)

    def trigrams(text):
        words = [f" {word} " for word in re.findall(r"\w+", text.lower())]
        runs = [word[i : i + 3] for word in words for i in range(len(word) - 2)] or [""]
        return [zlib.crc32(run.encode()) % len(table) for run in runs[:MAX_TOKENS]]

    def tokenize(texts):
        return pad([trigrams(text) for text in texts])

    return Encoder("built-in", tokenize, tl.compile(embed, TOKENS, TOKENS, device=device))


def mean_pool(hidden, mask):
    """Plain NumPy. The division by the token count is left out: normalising cancels it."""
    total = np.sum(hidden * mask[:, :, None].astype("float32"), axis=1)
    return total / np.maximum(np.sqrt(np.sum(total * total, axis=1, keepdims=True)), 1e-12)


def pad(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    ids = np.zeros((len(rows), max(map(len, rows), default=0)), "int64")
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
        mask[index, : len(row)] = 1
    return ids, mask
