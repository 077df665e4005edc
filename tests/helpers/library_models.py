"""Tiny models as transformers saves them, with their ONNX files. Importing this needs PyTorch.

Exporting takes seconds, so each network is exported once, and the settings round it vary.
"""

import copy
import functools
import json
import warnings
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from .text_models import write

torch.set_num_threads(1)  # At these sizes, more would only spin.

WORDS = ["the", "bread", "was", "stale", "and", "old", "rain", "a", "query", "passage", "user"]
PIECES = [
    *WORDS,
    *("The", "BREAD", "Café", "naïve", "ΟΔΟΣ", "İ", "駅は", "🙂", "ﬁ", "12", "2024", "don't"),
    *(".", ",", "!", "  ", "\n", "\n\n", "\t", "\u00a0", "<", "[", "x" * 120),
]
SPELLED = ["[SEP]", "[MASK]", "</s>", "<s>", "<mask>", "<|turn|>", "<think>", "<extra>"]
VOCABULARY, POSITIONS = 400, 48
QUICK_SEEDS = 30

TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}",
    "{% for m in messages %}\n  {% if m.role != 'assistant' %}\n"
    "[{{ m.role }}] {{ m.content | trim }}\n  {% else %}\n"
    "{{ m.content.split('<think>')[-1] }}{% endif %}\n{% endfor %}<think>",
]


def seeds(many):
    slow = (pytest.param(seed, marks=pytest.mark.models) for seed in range(QUICK_SEEDS, many))
    return [*range(QUICK_SEEDS), *slow]


def random_text(random, longest, pieces=(*PIECES, *SPELLED)):
    count = random.choice([0, 1, 3, random.randint(0, longest)])
    return "".join(random.choice(["", " ", " ", " "]) + random.choice(pieces) for _ in range(count))


def _bpe(alphabet, space, specials):
    """Each of WORDS is merged from its start."""
    vocabulary, merges = [*specials, *alphabet], []
    for word in WORDS:
        for end in range(1, len(word) + 1):
            if space + word[:end] not in vocabulary:
                vocabulary.append(space + word[:end])
                merges.append((space + word[: end - 1], word[end - 1]))
    return {"vocab": {token: n for n, token in enumerate(vocabulary)}, "merges": merges}


LETTERS = [*"abcdefghijklmnopqrstuvwxyzTBREADC0124.,!'<>[]|/éïοδςσ駅"]
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _bert_tokenizer(random):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = dict.fromkeys([*specials, *WORDS, *LETTERS, *(f"##{each}" for each in LETTERS)])
    return transformers.BertTokenizer(
        {token: n for n, token in enumerate(tokens)},
        do_lower_case=random.random() < 0.5,
        strip_accents=random.choice([None, True, False]),
        tokenize_chinese_chars=random.random() < 0.7,
    )


def _roberta_tokenizer(random):
    parts = _bpe(BYTES, "Ġ", ROBERTA_TOKENS)
    return transformers.RobertaTokenizer(**parts, add_prefix_space=random.random() < 0.5)


def _unigram_tokenizer(random):
    pieces = dict.fromkeys(["▁", *LETTERS, *(f"▁{word}" for word in WORDS)])
    scored = [(piece, -1 - 5 * random.random()) for piece in pieces]
    return transformers.XLMRobertaTokenizer([*((token, 0.0) for token in ROBERTA_TOKENS), *scored])


def _gpt2_tokenizer(random):
    return transformers.GPT2Tokenizer(
        **_bpe(BYTES, "Ġ", ROBERTA_TOKENS),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<pad>",
        add_prefix_space=random.random() < 0.3,
        add_bos_token=random.random() < 0.3,
    )


def _llama_tokenizer(random):
    alphabet = ["▁", *LETTERS[:26], *(f"<0x{byte:02X}>" for byte in range(256))]
    return transformers.LlamaTokenizer(
        **_bpe(alphabet, "▁", ROBERTA_TOKENS),
        pad_token="<pad>",
        legacy=random.random() < 0.5,
        add_prefix_space=random.random() < 0.7,
        add_bos_token=random.random() < 0.7,
        add_eos_token=random.random() < 0.2,
    )


def _generic(make):
    """With no class of its own, so that tokenizer.json says everything."""

    def generic(random):
        made = make(random)
        inputs = random.choice([{}, {"model_input_names": made.model_input_names}])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=made.backend_tokenizer, **made.special_tokens_map, **inputs
        )

    return generic


TOKENIZERS = {
    "bert": [_bert_tokenizer, _bert_tokenizer, _generic(_bert_tokenizer)],
    "roberta": [_roberta_tokenizer, _unigram_tokenizer, _generic(_roberta_tokenizer)],
    "llama": [_llama_tokenizer, _gpt2_tokenizer, _generic(_llama_tokenizer)],
    "phi3": [_generic(_llama_tokenizer)],
}


def random_tokenizer(random, family):
    tokenizer = random.choice(TOKENIZERS[family])(random)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.add_tokens(["<think>"])
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = random.choice(
        ["right", "right", "left"]
    )
    tokenizer.model_max_length = random.choice([12, 25, POSITIONS - 2])
    if random.random() < 0.3:  # As a tokenizer that has been used in training is saved.
        tokenizer.backend_tokenizer.enable_truncation(7, direction=tokenizer.truncation_side)
        tokenizer.backend_tokenizer.enable_padding(length=9)
    assert len(tokenizer) < VOCABULARY
    return tokenizer


def edit(file, **changes):
    """As a person or an older release would. None removes a setting."""
    values = (json.loads(file.read_text()) if file.exists() else {}) | changes
    kept = {name: value for name, value in values.items() if changes.get(name, 0) is not None}
    write(file.parent, {file.name: kept})


def edit_tokenizer_config(random, folder):
    """So that it no longer agrees with tokenizer.json."""
    name, value = random.choice(
        [
            ("do_lower_case", random.random() < 0.5),
            ("strip_accents", random.random() < 0.5),
            ("tokenize_chinese_chars", False),
            ("add_prefix_space", random.random() < 0.5),
            ("legacy", random.random() < 0.5),
            ("add_bos_token", random.random() < 0.5),
            ("add_eos_token", True),
            ("truncation_side", None),
            ("padding_side", "left"),
            ("split_special_tokens", True),
            ("model_input_names", ["input_ids", "attention_mask"]),
            ("extra_special_tokens", ["<|turn|>", "<extra>"]),
            ("image_token", "<extra>"),
            ("clean_up_tokenization_spaces", True),
        ]
    )
    edit(folder / "tokenizer_config.json", **{name: value})


def _config(family):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
        "initializer_range": 0.4,
        "num_labels": 1,
    }
    if family != "bert":
        sizes |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    if family == "phi3":
        factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 2.0}
        sizes |= {"original_max_position_embeddings": POSITIONS // 2, "num_hidden_layers": 2}
        sizes |= {"rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0, **factors}}
    return transformers.AutoConfig.for_model(family, **sizes)


class _Exported(torch.nn.Module):
    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *values):
        inputs = dict(zip(self.names, values, strict=False))
        if not (past := values[len(self.names) :]):
            return self.model(**inputs, use_cache=False)[self.output]
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


HEADS = {
    "embedder": (transformers.AutoModel, "last_hidden_state"),
    "reranker": (transformers.AutoModelForSequenceClassification, "logits"),
    "generator": (transformers.AutoModelForCausalLM, "logits"),
}


@functools.cache
def _network(family, kind, folder):
    torch.manual_seed(0)
    auto, output = HEADS[kind]
    model = auto.from_config(_config(family), attn_implementation="eager").eval()
    ids = torch.arange(5, 9)[None]
    inputs, caches = {"input_ids": ids}, []
    if family == "bert":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    elif family == "roberta" or kind == "generator":
        inputs["position_ids"] = ids - 2
    if kind == "generator":
        layers = range(model.config.num_hidden_layers)
        caches = [f"{layer}.{part}" for layer in layers for part in ("key", "value")]
    inputs["attention_mask"] = torch.ones(1, 4 + 3 * bool(caches), dtype=int)
    pasts, file = (
        [f"past_key_values.{name}" for name in caches],
        Path(folder, f"{family}-{kind}.onnx"),
    )
    axes = {name: {1: "total" if name == "attention_mask" else "new"} for name in inputs}
    axes |= {name: {2: "past"} for name in pasts}
    options = {"dynamo": False, "dynamic_axes": axes}
    if family == "phi3":  # Only the newer exporter, which is far slower, keeps LongRoPE's choice.
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values())
        options = {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Exported(copy.deepcopy(model), list(inputs), output).eval(),
            (*inputs.values(), *(torch.zeros(1, 2, 3, 8) for _ in caches)),
            file,
            input_names=[*inputs, *pasts],
            output_names=[output, *(f"present.{name}" for name in caches)],
            **options,
        )
    return model, file


def save_model(folder, family, kind, tokenizer, exports):
    """Gives the ONNX file, which is kept in the folder `exports`."""
    model, file = _network(family, kind, exports)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return file
