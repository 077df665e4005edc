"""The decoder of Llama, Mistral, Qwen2, Qwen3, Gemma 3 and Phi-3."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import timelane as tl

from .checkpoint import Checkpoint, label_count, refuse_unread
from .layers import FULL, SLIDING, activation, join_heads, layer_types, split_heads
from .rotary import rotaries
from .settings import Settings

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "pad_token_id": 32000,
        "rms_norm_eps": 1e-5,
    },
}
"""By `model_type`: what transformers takes for the settings that a config.json leaves out."""
_IDLE_SETTINGS = {"gemma3": "hidden_act", "phi3": "auto_map|full_attn_mod|interpolate_factor"}
"""transformers does not read these, and its own Phi-3 is the code that `auto_map` names."""
_IMAGES = r"(vision_tower|multi_modal_projector)\..*"


class Decoder:
    """Its methods take token ids of shape [batch, tokens], and run traced or on plain arrays."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.family = checkpoint, checkpoint.model_type.removesuffix("_text")
        config = checkpoint.settings({"rope_theta": 1e4} | FAMILIES[checkpoint.model_type])
        self.is_gemma = self.family == "gemma3"
        self.vocabulary, self.width = config.count("vocab_size"), config.count("hidden_size")
        self.inner_width = config.count("intermediate_size")
        self.heads = config.count("num_attention_heads")
        self.key_heads = config.size("num_key_value_heads") or self.heads
        if self.heads % self.key_heads:
            raise config.refusal("num_key_value_heads", f"does not divide {self.heads} heads")
        self.head_width = config.size("head_dim") or self.width // self.heads
        self.epsilon = config.get("rms_norm_eps", float, 1e-6)
        self.attention_bias = config.get("attention_bias", bool, False)
        self.mlp_bias = config.get("mlp_bias", bool, False)
        self.is_causal = config.get("is_causal", bool, True)
        self.is_causal &= not config.get("use_bidirectional_attention", bool, False)
        self.labels, self.padding = label_count(config), config.get("pad_token_id", int, -1)
        self.layers, self.window = self._layers(config)

        thetas = {FULL: "rope_theta", SLIDING: "rope_theta"}
        if self.is_gemma:
            thetas[SLIDING] = "rope_local_base_freq"
            self.activate = activation(config, "hidden_activation", "gelu_pytorch_tanh")
            self.scale = config.positive("query_pre_attn_scalar") ** -0.5
            self.logit_cap = config.get("final_logit_softcapping", float)
        else:
            self.activate = activation(config, "hidden_act", "silu")
            self.scale, self.logit_cap = self.head_width**-0.5, None
        self.rotaries = rotaries(config, thetas, self.head_width, scales_all=not self.is_gemma)

        # A checkpoint may keep tied weights under either name.
        self.table, self.head = "embed_tokens", "lm_head"
        if config.get("tie_word_embeddings", bool, False):
            self.table = self.table if f"{self.table}.weight" in checkpoint else self.head
            self.head = self.head if f"{self.head}.weight" in checkpoint else self.table
        refuse_unread(config, _IDLE_SETTINGS.get(self.family, ""))

    def _layers(self, config: Settings) -> tuple[list[str], int | None]:
        """The type of each layer, and the window of those that slide."""
        count = config.count("num_hidden_layers")
        window = None if self.family == "llama" else config.size("sliding_window")
        if self.is_gemma:
            period = config.count("sliding_window_pattern")
            types = layer_types(
                config, [SLIDING if (n + 1) % period else FULL for n in range(count)]
            )
        elif self.family.startswith("qwen"):
            window = window if config.get("use_sliding_window", bool) else None
            first = config.get("max_window_layers", int, 0)
            types = layer_types(config, [SLIDING if n >= first else FULL for n in range(count)])
        else:
            types = [SLIDING] * count
        if window and not self.is_causal:
            window = (window // 2 if self.is_gemma else window) + 1
        return types, window

    def features(self, input_ids: Any) -> dict[str, Any]:
        x = self._norm("norm", self._body(input_ids, ())[0])
        self.checkpoint.refuse_unused(rf"(lm_head|score)\.weight|{_IMAGES}")
        return {"last_hidden_state": x}

    def classify(self, input_ids: Any) -> dict[str, Any]:
        """From the last token that is not padding."""
        x, _ = self._body(input_ids, ())
        last = np.argmax(tl.arange(input_ids.shape[1]) * (input_ids != self.padding), 1)
        x = self._norm("norm", np.take_along_axis(x, last[:, None, None], 1)[:, 0])
        logits = self.checkpoint.linear("score", x, self.labels, has_bias=False)
        self.checkpoint.refuse_unused(rf"lm_head\.weight|{_IMAGES}")
        return {"logits": logits}

    def generate(self, input_ids: Any, *past: Any) -> dict[str, Any]:
        """The logits of the next token. `past` has the keys and the values for each layer."""
        x, present = self._body(input_ids, past)
        return self._generated(x[:, -1:], present)

    def generate_at(self, input_ids: Any, logit_positions: Any, *past: Any) -> dict[str, Any]:
        """As `generate`, with the logits after each of these positions in `input_ids`."""
        x, present = self._body(input_ids, past)
        return self._generated(np.take(x, logit_positions, 1), present)

    def _generated(self, x: Any, present: Sequence[Any]) -> dict[str, Any]:
        outputs = {"logits": self.logits(x)}
        self.checkpoint.refuse_unused(_IMAGES)
        return outputs | {f"present{number}": each for number, each in enumerate(present)}

    def cache_specs(self) -> list[tl.Spec]:
        """Quantised products lose more digits than a cache of float16 does."""
        dtype = "float32" if self.checkpoint.weights is None else "float16"
        return [tl.Spec((1, self.key_heads, "past", self.head_width), dtype)] * 2 * len(self.layers)

    def logits(self, x: Any) -> Any:
        logits = self.checkpoint.linear(self.head, self._norm("norm", x), self.vocabulary, False)
        return np.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits

    def _body(self, ids: Any, past: Sequence[Any]) -> tuple[Any, list[Any]]:
        x = self.checkpoint.tensor(f"{self.table}.weight", self.vocabulary, self.width)[ids]
        x = x * self.width**0.5 if self.is_gemma else x
        start, present = past[0].shape[2] if past else 0, []
        turns = {kind: rotary.at(start, ids.shape[1]) for kind, rotary in self.rotaries.items()}
        for number, kind in enumerate(self.layers):
            layer, cache = f"layers.{number}", past[2 * number : 2 * number + 2]
            normed = self._norm(f"{layer}.input_layernorm", x)
            window = self.window if kind == SLIDING else None
            mixed, *cache = self._attend(f"{layer}.self_attn", normed, cache, turns[kind], window)
            present += cache
            if self.is_gemma:  # It has a norm after each half of a layer too.
                x = x + self._norm(f"{layer}.post_attention_layernorm", mixed)
                fed = self._feed(layer, self._norm(f"{layer}.pre_feedforward_layernorm", x))
                x = x + self._norm(f"{layer}.post_feedforward_layernorm", fed)
            else:
                x = x + mixed
                x = x + self._feed(layer, self._norm(f"{layer}.post_attention_layernorm", x))
        return x, present

    def _attend(
        self, name: str, x: Any, cache: Sequence[Any], turn: Callable[[Any], Any], window: Any
    ) -> tuple[Any, Any, Any]:
        """The result, and the keys and values of all tokens so far."""
        linear, counts = self.checkpoint.linear, (self.heads, self.key_heads, self.key_heads)
        widths = [count * self.head_width for count in counts]
        if self.family == "phi3":
            joined = linear(f"{name}.qkv_proj", x, sum(widths), self.attention_bias)
            parts = np.split(joined, [widths[0], widths[0] + widths[1]], -1)
        else:
            has_bias = self.attention_bias or self.family == "qwen2"
            named = zip("qkv", widths, strict=True)
            parts = [linear(f"{name}.{part}_proj", x, width, has_bias) for part, width in named]
        query, key, value = map(split_heads, parts, counts)
        if self.family in ("gemma3", "qwen3"):
            query, key = self._norm(f"{name}.q_norm", query), self._norm(f"{name}.k_norm", key)
        query, key = turn(query), turn(key)
        if cache:
            pairs = zip(cache, (key, value), strict=True)
            key, value = (np.concatenate([old, new.astype(old.dtype)], 2) for old, new in pairs)
        keys, values = key.astype(np.float32), value.astype(np.float32)
        mixed = tl.attention(query, keys, values, None, self.is_causal, window, self.scale)
        result = linear(f"{name}.o_proj", join_heads(mixed), self.width, self.attention_bias)
        return result, key, value

    def _feed(self, layer: str, x: Any) -> Any:
        """The gated feed-forward network."""

        def linear(name: str, x: Any, width: int) -> Any:
            return self.checkpoint.linear(f"{layer}.mlp.{name}_proj", x, width, self.mlp_bias)

        if self.family == "phi3":
            gate, up = np.split(linear("gate_up", x, 2 * self.inner_width), 2, -1)
        else:
            gate, up = linear("gate", x, self.inner_width), linear("up", x, self.inner_width)
        return linear("down", self.activate(gate) * up, self.width)

    def _norm(self, name: str, x: Any) -> Any:
        """RMS normalisation."""
        gain = self.checkpoint.tensor(f"{name}.weight", x.shape[-1])
        unit = x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon))
        return unit * (1 + gain if self.is_gemma else gain)
