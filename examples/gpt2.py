"""GPT-2 in plain NumPy, with its key-value cache as the module's state."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import timelane as tl

REPOSITORY = "distilbert/distilgpt2"
END_OF_TEXT = 50256
TOKENS = tl.Spec(("count",), "int64")


class GPT2:
    """Reads the next tokens of one text, and gives the logits of the token after them.

    It remembers up to `context` tokens. A call writes only its own rows of the cache, in place.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], heads: int, context: int) -> None:
        self.weights = {name.removeprefix("transformer."): each for name, each in weights.items()}
        positions, self.width = self.weights["wpe.weight"].shape
        if not 0 < context <= positions:
            raise ValueError(f"the context must be 1 to {positions} tokens, but got {context}")
        self.heads = heads
        empty = np.zeros((heads, context, self.width // heads), "float32")
        layers = sum(name.endswith("ln_1.weight") for name in self.weights)
        self.caches = [(tl.State(empty), tl.State(empty)) for _ in range(layers)]
        self.length = tl.State(np.int64(0))

    def __call__(self, tokens):
        start = self.length.get()
        self.length.set(start + tokens.shape[0])
        positions = start + tl.arange(tokens.shape[0])
        words, places = self.weights["wte.weight"], self.weights["wpe.weight"]
        x = tl.asarray(words)[tokens] + tl.asarray(places)[positions]
        for layer, cache in enumerate(self.caches):
            block = f"h.{layer}"
            x = x + self.attend(f"{block}.attn", self.norm(f"{block}.ln_1", x), cache, start)
            hidden = gelu(self.linear(f"{block}.mlp.c_fc", self.norm(f"{block}.ln_2", x)))
            x = x + self.linear(f"{block}.mlp.c_proj", hidden)
        return (self.norm("ln_f", x[-1:]) @ words.T)[0]

    def attend(self, name, x, cache, start):
        count, size = x.shape[0], self.width // self.heads
        stop = start + count
        parts = self.linear(f"{name}.c_attn", x).reshape(count, 3, self.heads, size)
        query, key, value = (parts[:, part].transpose(1, 0, 2) for part in range(3))
        keys, values = remember(cache[0], key, start, stop), remember(cache[1], value, start, stop)
        scores = query @ keys.transpose(0, 2, 1) * size**-0.5
        visible = tl.arange(keys.shape[1]) <= start + tl.arange(count)[:, None]
        mixed = softmax(np.where(visible, scores, -np.inf)) @ values
        return self.linear(f"{name}.c_proj", mixed.transpose(1, 0, 2).reshape(count, self.width))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        centred = x - x.mean(-1, keepdims=True)
        unit = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return unit * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def remember(state, rows, start, stop):
    """Write `rows` into the cache, and give all of its rows up to them."""
    cache = state.get()
    cache[:, start:stop] = rows
    state.set(cache)
    return cache[:, :stop]


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def load_gpt2(context: int = 256, device: tl.Device | None = None) -> tl.Module:
    """distilgpt2 from the model hub. Give each text a `module.instance()` of its own. Blocks."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return tl.compile(GPT2(weights, config["n_head"], context), TOKENS, device=device)
