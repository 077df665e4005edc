"""The encoder of BERT, RoBERTa, XLM-R, DistilBERT, MPNet and ModernBERT."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import timelane as tl

from .checkpoint import Checkpoint, label_count, refuse_unread
from .layers import FULL, SLIDING, activation, join_heads, layer_types, relu, split_heads
from .rotary import rotaries
from .settings import Settings


class Names(NamedTuple):
    """What a family calls the parts of the same network. The defaults are BERT's."""

    layer: str = "encoder.layer"
    projections: tuple[str, ...] = ("self.query", "self.key", "self.value", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    feed_forward: tuple[str, str] = ("intermediate.dense", "output.dense")
    head: tuple[str, str] = ("pooler.dense", "classifier")
    sizes: tuple[str, ...] = (
        *("hidden_size", "intermediate_size"),
        *("num_hidden_layers", "num_attention_heads"),
    )
    activation: str = "hidden_act"


_ROBERTA = Names(head=("classifier.dense", "classifier.out_proj"))
FAMILIES = {
    "bert": Names(),
    "camembert": _ROBERTA,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Names(
        "transformer.layer",
        ("q_lin", "k_lin", "v_lin", "out_lin"),
        ("sa_layer_norm", "output_layer_norm"),
        ("ffn.lin1", "ffn.lin2"),
        ("pre_classifier", "classifier"),
        ("dim", "hidden_dim", "n_layers", "n_heads"),
        "activation",
    ),
    "mpnet": _ROBERTA._replace(
        projections=("attn.q", "attn.k", "attn.v", "attn.o"),
        norms=("attention.LayerNorm", "output.LayerNorm"),
    ),
    "modernbert": Names(head=("head.dense", "classifier"), activation="hidden_activation"),
}
"""By `model_type`."""
_MODERN_DEFAULTS = {"global_rope_theta": 1.6e5, "local_rope_theta": 1e4, "local_attention": 128}
_HEADS = r"(cls|classifier|decoder|head|lm_head|pooler|pre_classifier|qa_outputs|vocab_\w+)\..*"


class Encoder:
    """Its methods take token ids of shape [batch, tokens], and run traced or on plain arrays."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.family = checkpoint, checkpoint.model_type
        self.names, self.is_modern = FAMILIES[self.family], self.family == "modernbert"
        config = checkpoint.settings(_MODERN_DEFAULTS if self.is_modern else {})
        self.width, self.inner_width, self.layers, self.heads = map(config.count, self.names.sizes)
        if self.width % self.heads:
            raise config.refusal(self.names.sizes[3], f"does not divide a width of {self.width}")
        self.vocabulary, self.labels = config.count("vocab_size"), label_count(config)
        self.positions = config.count("max_position_embeddings")
        self.activate = activation(config, self.names.activation, "gelu")
        has_segments = self.names in (FAMILIES["bert"], _ROBERTA)
        self.segments = (config.size("type_vocab_size") or 2) if has_segments else 0
        self.padding = 1 if self.family == "mpnet" else config.get("pad_token_id", int, 1)
        self.buckets = config.size("relative_attention_num_buckets") or 32
        self.epsilon, self.norm_bias = config.get("layer_norm_eps", float, 1e-12), True
        if self.family == "distilbert":
            self.epsilon = 1e-12  # It has no such setting.
        if self.is_modern:
            self._read_modern(config)
        else:
            config.require("position_embedding_type", "absolute")
        # DistilBERT and ModernBERT often keep these from a BERT, and do not read them.
        refuse_unread(config, "tie_word_embeddings|position_embedding_type|hidden_act")

    def _read_modern(self, config: Settings) -> None:
        self.epsilon = config.get("norm_eps", float, 1e-5)
        self.norm_bias, self.attention_bias, self.mlp_bias, self.classifier_bias = (
            config.get(f"{part}_bias", bool, False)
            for part in ("norm", "attention", "mlp", "classifier")
        )
        period = config.size("global_attn_every_n_layers") or 3
        usual = [SLIDING if number % period else FULL for number in range(self.layers)]
        self.layer_types = layer_types(config, usual)
        self.window = config.count("local_attention") // 2 + 1
        thetas = {FULL: "global_rope_theta", SLIDING: "local_rope_theta"}
        self.rotaries = rotaries(config, thetas, self.width // self.heads)
        config.require("classifier_pooling", "cls", "mean")
        self.pools_mean = config.take("classifier_pooling") == "mean"
        self.activate_head = activation(config, "classifier_activation", "gelu")

    def features(self, input_ids: Any, token_type_ids: Any = None) -> dict[str, Any]:
        x = self._body(input_ids, token_type_ids)
        self.checkpoint.refuse_unused(_HEADS)
        return {"last_hidden_state": x}

    def classify(self, input_ids: Any, token_type_ids: Any = None) -> dict[str, Any]:
        x, linear = self._body(input_ids, token_type_ids), self.checkpoint.linear
        dense, classifier = self.names.head
        if self.is_modern:
            x = linear(
                dense, x.mean(1) if self.pools_mean else x[:, 0], self.width, self.classifier_bias
            )
            x = self._norm("head.norm", self.activate_head(x))
        else:
            x = linear(dense, x[:, 0], self.width)
            x = relu(x) if self.family == "distilbert" else np.tanh(x)
        logits = linear(classifier, x, self.labels)
        self.checkpoint.refuse_unused(r"pooler\..*")
        return {"logits": logits}

    def _body(self, ids: Any, segments: Any) -> Any:
        if self.is_modern:
            x = self._norm("embeddings.norm", self._table("tok", self.vocabulary)[ids])
            turns = {kind: rotary.at(0, ids.shape[1]) for kind, rotary in self.rotaries.items()}
            for number, kind in enumerate(self.layer_types):
                x = self._modern_layer(number, x, turns[kind])
            return self._norm("final_norm", x)
        x = self._table("word", self.vocabulary)[ids]
        if self.segments:
            x = x + self._table("token_type", self.segments)[0 if segments is None else segments]
        if self.family in ("bert", "distilbert"):
            positions = tl.arange(ids.shape[1])
        else:  # These give padding a position of its own, and count the rest from the next.
            positions = (ids != self.padding) * np.cumsum(ids != self.padding, 1) + self.padding
        x = x + self._table("position", self.positions)[positions]
        x = self._norm("embeddings.LayerNorm", x)
        bias = self._relative_bias(ids.shape[1]) if self.family == "mpnet" else None
        for number in range(self.layers):
            x = self._layer(f"{self.names.layer}.{number}", x, bias)
        return x

    def _layer(self, layer: str, x: Any, bias: Any) -> Any:
        """With a norm after each half."""
        linear, names = self.checkpoint.linear, self.names
        *inputs, output = (f"{layer}.attention.{name}" for name in names.projections)
        query, key, value = (split_heads(linear(n, x, self.width), self.heads) for n in inputs)
        mixed = linear(output, join_heads(tl.attention(query, key, value, bias)), self.width)
        x = self._norm(f"{layer}.{names.norms[0]}", mixed + x)
        up, down = (f"{layer}.{name}" for name in names.feed_forward)
        fed = linear(down, self.activate(linear(up, x, self.inner_width)), self.width)
        return self._norm(f"{layer}.{names.norms[1]}", fed + x)

    def _modern_layer(self, number: int, x: Any, turn: Callable[[Any], Any]) -> Any:
        """With a norm before each half, rotary positions, and a gate."""
        linear, layer = self.checkpoint.linear, f"layers.{number}"
        normed = self._norm(f"{layer}.attn_norm", x) if number else x
        joined = linear(f"{layer}.attn.Wqkv", normed, 3 * self.width, self.attention_bias)
        query, key, value = (split_heads(part, self.heads) for part in np.split(joined, 3, -1))
        window = self.window if self.layer_types[number] == SLIDING else None
        mixed = join_heads(tl.attention(turn(query), turn(key), value, window=window))
        x = x + linear(f"{layer}.attn.Wo", mixed, self.width, self.attention_bias)
        normed = self._norm(f"{layer}.mlp_norm", x)
        joined = linear(f"{layer}.mlp.Wi", normed, 2 * self.inner_width, self.mlp_bias)
        gate, up = np.split(joined, 2, -1)
        return x + linear(f"{layer}.mlp.Wo", self.activate(gate) * up, self.width, self.mlp_bias)

    def _relative_bias(self, count: Any) -> Any:
        """MPNet's, as [heads, queries, keys]. From 8 tokens apart, distances share a bucket."""
        offsets = np.arange(-128, 129)
        far = 8 + 2 * np.log2(np.maximum(abs(offsets), 8) / 8)
        buckets = np.minimum(np.minimum(abs(offsets), far.astype(int)), 15) + 16 * (offsets > 0)
        name = "encoder.relative_attention_bias.weight"
        by_offset = self.checkpoint.tensor(name, self.buckets, self.heads).T[:, buckets]
        return by_offset[:, np.clip(tl.arange(count) - tl.arange(count)[:, None], -128, 128) + 128]

    def _table(self, name: str, rows: int) -> Any:
        return self.checkpoint.tensor(f"embeddings.{name}_embeddings.weight", rows, self.width)

    def _norm(self, name: str, x: Any) -> Any:
        """Layer normalisation."""
        centred = x - x.mean(-1, keepdims=True)
        x = centred * (1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + self.epsilon))
        x = x * self.checkpoint.tensor(f"{name}.weight", self.width)
        return x + self.checkpoint.tensor(f"{name}.bias", self.width) if self.norm_bias else x
