"""Folders of text models: tiny ones whose answers are known, and real ones with no exporter."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import safetensors
from onnx import TensorProto, helper, numpy_helper, parser
from safetensors.numpy import load_file

from .models import download

ANSWERS = json.loads((Path(__file__).parents[1] / "text" / "answers.json").read_text())
MINILM = "Xenova/all-MiniLM-L6-v2"

START, END, WORDS = 256, 257, 258
"""In the tiny models, each other token is the byte of that value."""
TABLE = np.random.default_rng(0).standard_normal((WORDS, 8), "float32")
SCRIPT = "ab é駅🙂xyz"
"""What the tiny generator writes after a "?". After a digit, it counts for ever."""
TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role + ':' + m.content }}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].content != '0' %}?{% endif %}"
)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, folder / name)
        elif content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


async def text_of(stream):
    return "".join([piece async for piece in stream])


def modules(*kinds):
    """What modules.json holds, with these after the model."""
    listed = [("", "Transformer"), *((f"{n}_{kind}", kind) for n, kind in enumerate(kinds, 1))]
    return [{"path": path, "type": f"sentence_transformers.models.{k}"} for path, k in listed]


def _model(signature, body, weights):
    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]> m {signature} {{ {body} }}'
    )
    for name, weight in weights.items():
        is_array = isinstance(weight, np.ndarray)
        model.graph.initializer.append(
            numpy_helper.from_array(weight, name) if is_array else weight
        )
    return model


def byte_tokenizer(wraps):
    """If it `wraps`, START and END go round a text, as [CLS] and [SEP] do."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(others)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    specials = {"<s>": START, "</s>": END}
    wrapping = {"type": "BertProcessing", "cls": ["<s>", START], "sep": ["</s>", END]}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": s, "special": True, **flags} for s, n in specials.items()
        ],
        "pre_tokenizer": level,
        "post_processor": wrapping if wraps else None,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary | specials, "merges": []},
    }


def tiny_embedder(folder, files=()):
    """Each token's vector is its row of TABLE. A text's is their mean, at unit length."""
    model = _model(
        "(int64[b, n] input_ids) => (float[b, n, 8] last_hidden_state)",
        "last_hidden_state = Gather(table, input_ids)",
        {"table": TABLE},
    )
    usual = {
        "model.onnx": model,
        "tokenizer.json": byte_tokenizer(wraps=True),
        "config.json": {"max_position_embeddings": 32},
        "modules.json": modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode": "mean"},
    }
    return write(folder, usual | dict(files))


def tiny_reranker(folder, files=()):
    """The logit is the number of tokens in the second text, with its END."""
    model = _model(
        "(int64[b, n] input_ids, int64[b, n] token_type_ids) => (float[b, 1] logits)",
        "second = Cast<to = 1>(token_type_ids)\nlogits = ReduceSum(second, axis)",
        {"axis": np.array([1])},
    )
    config = {"architectures": ["TinyForSequenceClassification"], "max_position_embeddings": 32}
    usual = {"model.onnx": model, "tokenizer.json": byte_tokenizer(wraps=True)}
    return write(folder, usual | {"config.json": config} | dict(files))


def tiny_generator(folder, files=()):
    """The next token depends only on the last. The likeliest has a logit of 8, and others of 0."""
    table = np.zeros((WORDS, WORDS), "float32")
    for chain in ([*b"?", *SCRIPT.encode(), END], b"01234567890", [START, *b"?"]):
        table[list(chain[:-1]), list(chain[1:])] = 8
    model = _model(
        "(int64[b, n] input_ids, float[b, p] past_ids)"
        f" => (float[b, n, {WORDS}] logits, float[b, t] present_ids)",
        """logits = Gather(table, input_ids)
        new = Cast<to = 1>(input_ids)
        present_ids = Concat<axis = 1>(past_ids, new)""",
        {"table": table},
    )
    usual = {
        "model.onnx": model,
        "tokenizer.json": byte_tokenizer(wraps=False),
        "config.json": {"architectures": ["TinyForCausalLM"], "max_position_embeddings": 10**8},
        "generation_config.json": {"eos_token_id": [END]},
        "tokenizer_config.json": {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE},
    }
    return write(folder, usual | dict(files))


def _with_settings(folder, repository, model, *more):
    write(folder, {"model.onnx": model})
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", *more):
        shutil.copyfile(download(repository, name), folder / name)
    return folder


def cross_encoder(folder):
    """ms-marco-MiniLM-L6-v2: its weights in the graph of MiniLM, which has the same layers."""
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    weights = load_file(download(repository, "model.safetensors"))
    model = onnx.load(download(MINILM, "onnx/model.onnx"))
    readers = {name: node.name for node in model.graph.node for name in node.input}
    for tensor in model.graph.initializer:
        if (weight := weights.get(f"bert.{tensor.name}")) is None:  # A matmul's has lost its name.
            weight = weights[f"bert{readers[tensor.name].replace('/', '.')[:-6]}weight"].T
        tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
    head = _model(
        "(float[b, n, 384] last_hidden_state) => (float[batch_size, 1] logits)",
        """first = Gather<axis = 1>(last_hidden_state, zero)
        dense = Gemm<transB = 1>(first, pooler_weight, pooler_bias)
        pooled = Tanh(dense)
        logits = Gemm<transB = 1>(pooled, classifier_weight, classifier_bias)""",
        {"zero": np.array(0)}
        | {f"pooler_{end}": weights[f"bert.pooler.dense.{end}"] for end in ("weight", "bias")}
        | {f"classifier_{end}": weights[f"classifier.{end}"] for end in ("weight", "bias")},
    ).graph
    model.graph.node.extend(head.node)
    model.graph.initializer.extend(head.initializer)
    model.graph.output[0].CopyFrom(head.output[0])
    return _with_settings(folder, repository, model)


_LLAMA_LAYER = """
    a{n} = SimplifiedLayerNormalization<epsilon = 1e-5>(x{n}, input_layernorm{n})
    q{n} = Gemm<transB = 1>(a{n}, q_proj{n})
    k{n} = Gemm<transB = 1>(a{n}, k_proj{n})
    v{n} = Gemm<transB = 1>(a{n}, v_proj{n})
    qkv{n} = Concat<axis = 1>(q{n}, k{n}, v{n})
    batch{n} = Unsqueeze(qkv{n}, first)
    mixed{n}, present_key{n}, present_value{n} = com.microsoft.GroupQueryAttention
        <num_heads = 9, kv_num_heads = 3, do_rotary = 1>
        (batch{n}, , , past_key{n}, past_value{n}, ends, total, cos, sin)
    rows{n} = Squeeze(mixed{n}, first)
    o{n} = Gemm<transB = 1>(rows{n}, o_proj{n})
    y{n} = Add(x{n}, o{n})
    b{n} = SimplifiedLayerNormalization<epsilon = 1e-5>(y{n}, post_attention_layernorm{n})
    gate{n} = Gemm<transB = 1>(b{n}, gate_proj{n})
    up{n} = Gemm<transB = 1>(b{n}, up_proj{n})
    open{n} = Sigmoid(gate{n})
    silu{n} = Mul(gate{n}, open{n})
    hidden{n} = Mul(silu{n}, up{n})
    down{n} = Gemm<transB = 1>(hidden{n}, down_proj{n})
    x{next} = Add(y{n}, down{n})
"""


def smollm2(folder):
    """SmolLM2-135M-Instruct, for one text at a time."""
    repository, layers = "HuggingFaceTB/SmolLM2-135M-Instruct", range(30)
    angles = np.outer(np.arange(8192), 100_000 ** -np.linspace(0, 1, 32, endpoint=False))
    weights = {"cos": np.cos(angles, dtype="float32"), "sin": np.sin(angles, dtype="float32")}
    weights |= {"first": np.array([0]), "one": np.array([1])}
    body = ""
    saved = Path(download(repository, "model.safetensors")).read_bytes()
    for path, tensor in sorted(safetensors.deserialize(saved)):
        parts = path.split(".")
        name = parts[-2] + (parts[2] if parts[1] == "layers" else "")
        weights[name] = helper.make_tensor(
            f"stored_{name}", TensorProto.BFLOAT16, tensor["shape"], bytes(tensor["data"]), raw=True
        )
        body += f"{name} = Cast<to = 1>(stored_{name})\n"
    body += f"""
        length = Shape<start = 1>(attention_mask)
        last = Sub(length, one)
        ends = Cast<to = {TensorProto.INT32}>(last)
        total = Cast<to = {TensorProto.INT32}>(length)
        ids = Squeeze(input_ids, first)
        x0 = Gather(embed_tokens, ids)
        {"".join(_LLAMA_LAYER.format(n=n, next=n + 1) for n in layers)}
        normal = SimplifiedLayerNormalization<epsilon = 1e-5>(x30, norm)
        logits = Gemm<transB = 1>(normal, embed_tokens)"""
    caches = [f"{part}{n}" for n in layers for part in ("key", "value")]
    pasts = ", ".join(f"float[1, 3, p, 64] past_{name}" for name in caches)
    presents = ", ".join(f"float[1, 3, t, 64] present_{name}" for name in caches)
    signature = (
        f"(int64[1, n] input_ids, int64[1, t] attention_mask, {pasts})"
        f" => (float[n, 49152] logits, {presents})"
    )
    model = _model(signature, body, weights)
    return _with_settings(folder, repository, model, "generation_config.json")
