"""Each family gives what transformers does, on random checkpoints with odd sizes and settings."""

import json
from random import Random

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from timelane import models  # noqa: E402

WORDS, POSITIONS = 101, 300
ENCODERS = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "modernbert"]
DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.models) for seed in range(1, 6))]
ACTIVATIONS = ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]
ORIGINAL = {"original_max_position_embeddings": 24}
SCALINGS = {
    "linear": {"factor": 2.5},
    "dynamic": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "yarn, unrounded": {"factor": 9.0, "beta_fast": 3, "truncate": False, **ORIGINAL},
    "yarn, with mscale": {"factor": 9.0, "mscale": 0.7, "mscale_all_dim": 1.3, **ORIGINAL},
    "longrope": {"short_factor": [1, 1.1, 1.5, 2], "long_factor": [1, 2, 5, 9], **ORIGINAL},
}


def random_config(family, random):
    """In the words of transformers 4, which later releases also read."""

    def coin():
        return random.random() < 0.5

    heads, head, layers = random.choice([2, 6]), random.choice([4, 12, 20]), random.choice([3, 4])
    config = {"vocab_size": WORDS, "max_position_embeddings": POSITIONS, "pad_token_id": 1}
    config |= {"bos_token_id": 0, "eos_token_id": 2, "num_labels": random.choice([1, 2, 7])}
    inner, act = random.choice([7, 50]), random.choice(ACTIVATIONS)
    if family == "distilbert":
        sizes = {"dim": heads * head, "hidden_dim": inner, "n_layers": layers, "n_heads": heads}
        return config | sizes | {"activation": act, "sinusoidal_pos_embds": coin()}
    config |= {"hidden_size": heads * head, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    config["hidden_activation" if family.startswith(("gemma", "modern")) else "hidden_act"] = act
    if family == "modernbert":
        config |= {f"{part}_bias": coin() for part in ("norm", "attention", "mlp", "classifier")}
        config |= {"local_attention": random.choice([5, 8]), "global_attn_every_n_layers": 2}
        config |= {"global_rope_theta": 900.0, "local_rope_theta": 70.0, "norm_eps": 0.01}
        config |= {"cls_token_id": 0, "sep_token_id": 2}
        return config | {"classifier_pooling": random.choice(["cls", "mean"])}
    if family in ENCODERS:
        return (
            config
            | {"layer_norm_eps": 0.01}
            | ({} if family == "mpnet" else {"type_vocab_size": 3})
        )
    config |= {"num_key_value_heads": random.choice([1, 2, heads]), "rms_norm_eps": 0.01}
    config |= {"rope_theta": 500.0, "tie_word_embeddings": coin()}
    config |= {"head_dim": 8} if family not in ("phi3", "qwen2") else {}
    config |= {"attention_bias": coin()} if family in ("llama", "qwen3", "gemma3_text") else {}
    window, slides = {"sliding_window": random.choice([3, 9])}, random.random() < 0.8
    qwen = window | {"use_sliding_window": slides, "max_window_layers": 1}
    gemma = {"sliding_window_pattern": 2, "rope_local_base_freq": 40.0, "query_pre_attn_scalar": 5}
    gemma |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    own = {
        "llama": {"mlp_bias": coin()},
        "mistral": window if slides else {"sliding_window": None},
        "gemma3_text": window | gemma | {"final_logit_softcapping": 3.0 if coin() else None},
        "phi3": window | {"partial_rotary_factor": random.choice([0.5, 1.0])},
    }
    return config | own.get(family, qwen)


def saved(folder, kind, family, config, random):
    """The model, as transformers loads it again in float32."""
    torch.manual_seed(random.randrange(1000))
    model = kind.from_config(
        transformers.AutoConfig.for_model(family, **json.loads(json.dumps(config)))
    )
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and "bias" not in name and "gemma" not in family
        weight.data.normal_(float(is_gain), 0.2)
    model.to(random.choice([torch.float32, torch.float16, torch.bfloat16]))
    model.save_pretrained(folder, max_shard_size=random.choice(["1GB", "20KB"]))
    if random.random() < 0.5:  # As transformers 4 would have written it.
        (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))
    return kind.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def texts(random, *lengths):
    """With some padding tokens among them."""
    return [np.array([random.choices([1, 1, *range(WORDS)], k=n)]) for n in lengths]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected.numpy(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", ENCODERS + DECODERS)
def test_features_and_classes(tmp_path, family, seed):
    random = Random(f"{family}{seed}")
    kind = transformers.AutoModelForSequenceClassification
    model = saved(tmp_path, kind, family, random_config(family, random), random)
    features = models.compile(tmp_path, "feature-extraction")
    classes = models.compile(tmp_path, "text-classification")
    for ids in texts(random, 1, 13, 200):
        inputs = {"input_ids": ids}
        inputs |= {"token_type_ids": ids % 3} if "token_type_ids" in features.inputs else {}
        given = {name: torch.tensor(each) for name, each in inputs.items()}
        assert_close(features(inputs), model.base_model(**given).last_hidden_state)
        assert_close(classes(inputs), model(**given).logits)


def check_generation(folder, model, ids, cuts):
    stream = models.compile(folder, "text-generation")
    for start, stop in zip([0, *cuts], cuts, strict=False):
        expected = model(torch.tensor(ids[:, :stop]), use_cache=False).logits[:, -1:]
        assert_close(stream(ids[:, start:stop]), expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", DECODERS)
def test_generation(tmp_path, family, seed):
    random = Random(f"{seed}{family}")
    config = random_config(family, random)
    model = saved(tmp_path, transformers.AutoModelForCausalLM, family, config, random)
    check_generation(tmp_path, model, *texts(random, 280), [5, 6, 7, 270, 271, 280])


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rotary_scaling(tmp_path, scaling):
    random, family = Random(scaling), "phi3" if scaling == "longrope" else "llama"
    config = random_config(family, random) | {"max_position_embeddings": 96}
    config["rope_scaling"] = {"rope_type": scaling.partition(",")[0], **SCALINGS[scaling]}
    if family == "phi3":
        config |= {"hidden_size": 96, "num_attention_heads": 6, "partial_rotary_factor": 0.5}
        config |= ORIGINAL
    model = saved(tmp_path, transformers.AutoModelForCausalLM, family, config, random)
    check_generation(tmp_path, model, *texts(random, 24), [20, 21, 24])
    check_generation(tmp_path, model, *texts(random, 120), [120])


@pytest.mark.parametrize(
    ("family", "setting"),
    [("gemma3_text", {"use_bidirectional_attention": True}), ("qwen3", {"is_causal": False})],
)
def test_a_decoder_that_attends_both_ways(tmp_path, family, setting):
    random = Random(family)
    config = random_config(family, random) | setting
    model = saved(tmp_path, transformers.AutoModel, family, config, random)
    (ids,), module = texts(random, 30), models.compile(tmp_path, "feature-extraction")
    assert_close(module(ids), model(torch.tensor(ids)).last_hidden_state)


def test_the_text_of_a_gemma_that_also_sees(tmp_path):
    random = Random(0)
    text = random_config("gemma3_text", random) | {"final_logit_softcapping": None}
    sizes = ("hidden_size", "intermediate_size", "image_size", "patch_size")
    vision = dict.fromkeys(sizes, 8) | {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"text_config": text | {"tie_word_embeddings": True}, "vision_config": vision}
    config["mm_tokens_per_image"] = 1
    model = saved(tmp_path, transformers.AutoModelForImageTextToText, "gemma3", config, random)
    check_generation(tmp_path, model, *texts(random, 20), [19, 20])
