"""Tiny checkpoints with random weights, which need no PyTorch."""

import numpy as np
from safetensors.numpy import save_file

from .text_models import END, TEMPLATE, WORDS, byte_tokenizer, write

WIDTH, INNER = 40, 72
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}


def _save(folder, shapes, files, tensors, dtype, seed):
    """`tensors` replace the random ones, and None leaves one out."""
    random = np.random.default_rng(seed)
    drawn = {
        name: (random.normal(len(shape) == 1 and "bias" not in name, 0.2, shape)).astype(dtype)
        for name, shape in shapes.items()
    }
    kept = {name: each for name, each in (drawn | dict(tensors)).items() if each is not None}
    save_file(kept, write(folder, files) / "model.safetensors")
    return folder


def tiny_bert(folder, labels=(), config=(), tensors=(), files=(), dtype="float32", seed=0):
    """With `labels`, it has a head for them."""
    weights = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            weights[f"{layer}.attention.{name}"] = WIDTH, WIDTH
        weights[f"{layer}.intermediate.dense"] = INNER, WIDTH
        weights[f"{layer}.output.dense"] = WIDTH, INNER
        for name in ("attention.output.LayerNorm", "output.LayerNorm"):
            weights[f"{layer}.{name}"] = (WIDTH,)
    weights = {f"bert.{name}": shape for name, shape in weights.items()}
    weights |= {"classifier": (len(labels), WIDTH)} if labels else {}
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    for name, rows in {"word": WORDS, "position": 64, "token_type": 2}.items():
        shapes[f"bert.embeddings.{name}_embeddings.weight"] = rows, WIDTH
    settings = _SIZES | {"model_type": "bert", "architectures": ["BertModel"]}
    if labels:
        settings["architectures"] = ["BertForSequenceClassification"]
        settings["id2label"] = dict(enumerate(labels))
    usual = {"config.json": settings | dict(config), "tokenizer.json": byte_tokenizer(wraps=True)}
    return _save(folder, shapes, usual | dict(files), tensors, dtype, seed)


def tiny_llama(folder, config=(), tensors=(), files=(), dtype="float32", seed=0):
    shapes = {"embed_tokens": (WORDS, WIDTH), "norm": (WIDTH,)}
    for layer in ("layers.0", "layers.1"):
        for name, rows in {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "o": WIDTH}.items():
            shapes[f"{layer}.self_attn.{name}_proj"] = rows, WIDTH
        shapes[f"{layer}.mlp.gate_proj"] = shapes[f"{layer}.mlp.up_proj"] = INNER, WIDTH
        shapes[f"{layer}.mlp.down_proj"] = WIDTH, INNER
        shapes[f"{layer}.input_layernorm"] = shapes[f"{layer}.post_attention_layernorm"] = (WIDTH,)
    settings = _SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    settings |= {"num_key_value_heads": 2, "tie_word_embeddings": True, "eos_token_id": END}
    usual = {
        "config.json": settings | dict(config),
        "tokenizer.json": byte_tokenizer(wraps=False),
        "tokenizer_config.json": {"bos_token": "<s>", "chat_template": TEMPLATE},
    }
    shapes = {f"model.{name}.weight": shape for name, shape in shapes.items()}
    return _save(folder, shapes, usual | dict(files), tensors, dtype, seed)
