"""GPT-2 in plain NumPy, with a key-value cache that each stream carries from call to call.

python examples/gpt2.py "The last train of the night"
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import timelane as tl

REPOSITORY = "distilbert/distilgpt2"
END_OF_TEXT = 50256
TOKENS = tl.Spec(("count",), "int64")


class GPT2:
    """From the next tokens of one text, and the keys and values of those before, to the logits of
    the token after them and the keys and values of all.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], heads: int) -> None:
        self.weights = {name.removeprefix("transformer."): each for name, each in weights.items()}
        self.heads, self.width = heads, self.weights["wpe.weight"].shape[1]
        self.layers = sum(name.endswith("ln_1.weight") for name in self.weights)

    def __call__(self, tokens, *past):
        start, present = past[0].shape[1], []
        positions = start + tl.arange(tokens.shape[0])
        words, places = self.weights["wte.weight"], self.weights["wpe.weight"]
        x = tl.asarray(words)[tokens] + tl.asarray(places)[positions]
        for layer in range(self.layers):
            block, cache = f"h.{layer}", past[2 * layer : 2 * layer + 2]
            mixed, *cache = self.attend(f"{block}.attn", self.norm(f"{block}.ln_1", x), *cache)
            x, present = x + mixed, present + cache
            hidden = gelu(self.linear(f"{block}.mlp.c_fc", self.norm(f"{block}.ln_2", x)))
            x = x + self.linear(f"{block}.mlp.c_proj", hidden)
        logits = (self.norm("ln_f", x[-1:]) @ words.T)[0]
        return {"logits": logits} | {f"present{n}": each for n, each in enumerate(present)}

    def attend(self, name, x, keys, values):
        count, start, size = x.shape[0], keys.shape[1], self.width // self.heads
        parts = self.linear(f"{name}.c_attn", x).reshape(count, 3, self.heads, size)
        query, key, value = (parts[:, part].transpose(1, 0, 2) for part in range(3))
        keys, values = np.concatenate([keys, key], 1), np.concatenate([values, value], 1)
        scores = query @ keys.transpose(0, 2, 1) * size**-0.5
        visible = tl.arange(keys.shape[1]) <= start + tl.arange(count)[:, None]
        mixed = softmax(np.where(visible, scores, -np.inf)) @ values
        joined = mixed.transpose(1, 0, 2).reshape(count, self.width)
        return self.linear(f"{name}.c_proj", joined), keys, values

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        centred = x - x.mean(-1, keepdims=True)
        unit = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return unit * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def compile_gpt2(model: GPT2, device: tl.Device | None = None) -> tl.Module:
    """Its one input is the next tokens. A call appends their keys and values in place."""
    caches = [tl.Spec((model.heads, "past", model.width // model.heads))] * (2 * model.layers)
    carry = {f"past{n}": f"present{n}" for n in range(len(caches))}
    return tl.compile(model, TOKENS, *caches, device=device, carry=carry)


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def load_gpt2(device: tl.Device | None = None) -> tl.Module:
    """distilgpt2 from the model hub. Give each text a `module.instance()` of its own. Blocks."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return compile_gpt2(GPT2(weights, config["n_head"]), device)


def main(prompt: str, count: int = 20) -> None:
    """Print the prompt and the likeliest tokens after it."""
    from tokenizers import Tokenizer

    tokenizer, stream = Tokenizer.from_pretrained(REPOSITORY), load_gpt2()
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    tokens = new = tokenizer.encode(prompt).ids or [END_OF_TEXT]
    for _ in range(count):
        new = [int(stream(new).argmax())]
        tokens = tokens + new
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
