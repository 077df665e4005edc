"""What the models do with their files. test_like_transformers.py checks their arithmetic."""

import math

import ml_dtypes
import numpy as np
import pytest

import timelane as tl
from helpers.checkpoints import WIDTH, tiny_bert, tiny_llama
from timelane import models

IDS = np.arange(3, 250, 19)[None]
QUERY = "bert.encoder.layer.1.attention.self.query"


def test_erf_is_the_same_traced_or_not():
    x = np.linspace(-3, 3, 13, dtype="float32")
    for got in (tl.erf(x), tl.compile(tl.erf, x)(x)):
        np.testing.assert_allclose(got, np.float32([*map(math.erf, x)]), atol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_a_module_does_what_the_encoder_does_on_arrays(tmp_path, dtype):
    encoder = models.Encoder(models.Checkpoint(tiny_bert(tmp_path, "abc", dtype=dtype)))
    got = models.compile(tmp_path, "text-classification")(IDS, IDS % 2)
    np.testing.assert_allclose(got, encoder.classify(IDS, IDS % 2)["logits"], atol=1e-5)


@pytest.mark.parametrize(("weights", "error"), [(None, 1e-5), ("int8", 0.05), ("int4", 0.5)])
def test_a_stream_does_what_the_decoder_does_on_a_whole_text(tmp_path, weights, error):
    decoder = models.Decoder(models.Checkpoint(tiny_llama(tmp_path, dtype=ml_dtypes.bfloat16)))
    stream = models.compile(tmp_path, "text-generation", weights=weights)
    assert ("block_matmul" in stream.ir("input")) == bool(weights)
    for start, stop in [(0, 9), (9, 10), (10, 13)]:
        expected, got = decoder.generate(IDS[:, :stop])["logits"], stream(IDS[:, start:stop])
        assert got.shape == expected.shape == (1, 1, 258)
        assert np.linalg.norm(got - expected) < error * np.linalg.norm(expected)


def test_logits_at_chosen_positions(tmp_path):
    decoder = models.Decoder(models.Checkpoint(tiny_llama(tmp_path)))
    stream = models.compile(tmp_path, "text-generation", logit_positions=True)
    expected = [decoder.generate(IDS[:, :stop])["logits"] for stop in (3, 9)]
    np.testing.assert_allclose(stream(IDS[:, :9], [2, 8]), np.concatenate(expected, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"config": {"is_decoder": True}}, "is_decoder"),
        ({"config": {"hidden_act": "mish"}}, "hidden_act"),
        ({"config": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"files": {"adapter_config.json": {}}}, "adapters are not applied"),
        ({"config": {"hidden_size": None}}, "lacks the setting hidden_size"),
        ({"config": {"num_attention_heads": 7}}, "num_attention_heads"),
        ({"config": {"model_type": "t5"}}, "'t5', which is not one of"),
        ({"config": {"num_hidden_layers": 1}}, r"tensor bert\.encoder\.layer\.1\..* does not use"),
        ({"tensors": {f"{QUERY}.lora_A.weight": np.ones(2)}}, "lora_A.* does not use"),
        (
            {"tensors": {f"{QUERY}.bias": None}},
            r"lacks the tensor .*1\.attention\.self\.query\.bias",
        ),
        ({"tensors": {f"{QUERY}.bias": np.ones(1)}}, rf"{QUERY}\.bias .* \(1,\), .* \(40,\)"),
        ({"tensors": {f"{QUERY}.bias": np.ones(WIDTH, "int8")}}, "int8, not float"),
        ({"tensors": {"pooler.dense.bias": np.ones(WIDTH)}}, "has both"),
    ],
)
def test_an_encoder_refuses_by_name(tmp_path, changes, message):
    with pytest.raises(tl.CompileError, match=message):
        models.compile(tiny_bert(tmp_path, **changes), "feature-extraction")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"rope_type": "mrope"}}, "rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "lacks the setting factor"),
        ({"rope_parameters": {"rope_theta": 9, "alpha": 2}}, "alpha"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"tie_word_embeddings": False}, r"lacks the tensor lm_head\.weight"),
        ({"is_causal": False}, "cannot generate"),
    ],
)
def test_a_decoder_refuses_by_name(tmp_path, config, message):
    with pytest.raises(tl.CompileError, match=message):
        models.compile(tiny_llama(tmp_path, config), "text-generation")
