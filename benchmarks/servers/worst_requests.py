"""For each route and stage of the server, the worst that a client can send within its limits.

A case is a function that gives what to send, on one connection or on several at once.
"""

import gzip
import json
import zlib

import numpy as np
import onnx
import onnx.parser
from tests.support.text_models import tiny_embedder, tiny_generator, tiny_reranker

import timelane as tl
from timelane.serving import Limits

from .client import post

LIMITS = Limits()
JSON, BODY = LIMITS.max_json_bytes - 4096, LIMITS.max_body_bytes - 4096
VALUES, STRING = LIMITS.max_values - 100, LIMITS.max_string_bytes - 100
CONNECTIONS = 2000
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
LABELS = """<ir_version: 8, opset_import: ["ai.onnx.ml" : 2]>
    words (string[n] x) => (string[n] y) {
        y = ai.onnx.ml.LabelEncoder<keys_strings = ["a"], values_strings = ["b"]>(x)
    }"""
MAPS = """<ir_version: 8, opset_import: ["ai.onnx.ml" : 2]>
    maps (float[n, 4] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3]>(x)
    }"""


def write_models(folder):
    """Models that do next to nothing, so that what is timed is the server."""
    programs = {
        "same": (lambda x: x * 2, tl.Spec("n")),
        "total": (lambda x: x.sum(), tl.Spec(("n", "m"))),
        "any": (lambda x: x.any(), tl.Spec("n", "bool")),
        "outer": (lambda x: x[:, None] * x, tl.Spec("n")),
        "scratch": (lambda x: (x[:, None] * x).cumsum(0)[-1], tl.Spec("n")),
    }
    for name, program in programs.items():
        tl.compile(*program).save(folder / f"{name}.tlm")
    for name, text in {"words": LABELS, "maps": MAPS}.items():
        onnx.save(onnx.parser.parse_model(text), folder / f"{name}.onnx")
    tiny_embedder(folder / "embed")
    tiny_reranker(folder / "rank")
    tiny_generator(folder / "write", {"config.json": {"max_position_embeddings": 100_000}})
    return sorted(folder.iterdir())


def repeated(item, count=None):
    return b"[" + b",".join([item] * (count or JSON // (len(item) + 1))) + b"]"


def tensor(model, item, inner=(), datatype="FP32", count=None):
    count = count or JSON // (len(item) + 1)
    head = json.dumps({"name": "x", "datatype": datatype, "shape": [count, *inner]}).encode()
    body = b'{"inputs":[%s,"data":%s}]}' % (head[:-1], repeated(item, count))
    return post(f"/v2/models/{model}/infer", body)


def binary(model, data, shape, datatype="FP32", binary_output=True, compress=False):
    sizes = {"binary_data_size": len(data)}
    given = {"name": "x", "datatype": datatype, "shape": shape, "parameters": sizes}
    head = json.dumps({"inputs": [given], "parameters": {"binary_data_output": binary_output}})
    body, headers = head.encode() + data, [f"Inference-Header-Content-Length: {len(head)}"]
    if compress:
        body, headers = gzip.compress(body), [*headers, "Content-Encoding: gzip"]
    return post(f"/v2/models/{model}/infer", body, *headers)


def floats(model, *shape, **options):
    data = np.random.default_rng(0).random(shape, "float32").tobytes()
    return binary(model, data, shape, **options)


def embed(texts, model="embed", **options):
    return post("/v1/embeddings", {"model": model, "input": texts, "truncate": True, **options})


def labelled(value):
    """A request whose bulk is in an option that is ignored."""
    return post("/v1/embeddings", b'{"model":"embed","input":"a","metadata":%s}' % value)


def chat(messages, **options):
    return post("/v1/chat/completions", {"messages": messages, "max_tokens": 2, **options})


def rerank(query, documents):
    options = {"truncate": True, "return_documents": True}
    return post("/v1/rerank", {"query": query, "documents": documents, **options})


def chunked(chunks):
    head = b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + chunks + b"0\r\n\r\n"


def empty_blocks():
    """Compressed data that gives nothing."""
    deflater = zlib.compressobj()
    start = deflater.flush(zlib.Z_SYNC_FLUSH)
    body = start + b"\0\0\0\xff\xff" * (BODY // 5) + deflater.flush()
    return post("/v1/embeddings", body, "Content-Encoding: deflate")


def with_header(line):
    return HEALTH[:-2] + line + b"\r\n\r\n"


def long_text(unit):
    """Its last character makes Python take four bytes for each."""
    return unit * (STRING // len(json.dumps(unit, ensure_ascii=False)[1:-1].encode())) + "🙂"


USER = {"role": "user", "content": "a"}
PARTS = {"role": "user", "content": [{"type": "text", "text": ""}] * 10_000}
KEYS = json.dumps({str(n): n + 0.5 for n in range(9999)}).encode()
INPUT = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1], "parameters": {}}

CASES = {
    "headers: too many": lambda: [with_header(b"a:\r\n" * 16_000)] * 500,
    "headers: forwarded": lambda: [with_header(b"X-Forwarded-For: " + b"::1," * 16_000)] * 500,
    "headers: a long path": lambda: [b"GET /v2/models/%s HTTP/1.1\r\n\r\n" % (b"%2f" * 2700)] * 500,
    "headers: not HTTP": lambda: [b"GET \0\r\n\r\n"] * CONNECTIONS,
    "connections: all at once": lambda: [embed("a")] * CONNECTIONS,
    "connections: metrics": lambda: [HEALTH.replace(b"health", b"metrics")] * 500,
    "pipelining: one client": lambda: [HEALTH * 50_000],
    "pipelining: all clients": lambda: [HEALTH * 30] * CONNECTIONS,
    "chunks: of one byte": lambda: [chunked(b"1\r\n \r\n" * 1_000_000)] * 4,
    "chunks: of blank lines": lambda: [chunked(b"40000\r\n" + b"\n" * 0x40000 + b"\r\n")],
    "inflating: bombs": lambda: [binary("any", bytes(BODY), [BODY], "BOOL", compress=True)] * 8,
    "inflating: empty blocks": lambda: [empty_blocks()],
    "JSON: small and nested": lambda: [labelled(repeated(b"[[[[]]]]", 3600))] * 1000,
    "JSON: lists": lambda: [labelled(repeated(b"[]", VALUES))] * 4,
    "JSON: keys": lambda: [labelled(repeated(KEYS, VALUES // 10_000))],
    "JSON: too many values": lambda: [labelled(repeated(b"[[[[[[[[[[]]]]]]]]]]"))],
    "JSON: white space": lambda: [labelled(b" " * JSON + b"1")],
    "JSON: long integers": lambda: [labelled(repeated(b"9" * 4000))],
    "tensors: flat": lambda: [tensor("same", b"0")],
    "tensors: flat, 16 at once": lambda: [tensor("same", b"0.123456789")] * 16,
    "tensors: a column": lambda: [tensor("total", b"[0]", [1])],
    "tensors: deep": lambda: [tensor("total", b"[" * 31 + b"0" + b"]" * 31, [1] * 31)],
    "tensors: many": lambda: [post("/v2/models/same/infer", {"inputs": [INPUT] * 10_000})],
    "tensors: binary": lambda: [floats("same", BODY // 4)] * 8,
    "tensors: converted": lambda: [binary("same", bytes(BODY), [BODY // 2], "FP16")],
    "strings: JSON": lambda: [tensor("words", b'"a,\\""', (), "BYTES", VALUES)] * 4,
    "strings: binary": lambda: [binary("words", b"\2\0\0\0ab" * VALUES, [VALUES], "BYTES")],
    "strings: long": lambda: [tensor("words", json.dumps(long_text("\n")).encode(), (), "BYTES")],
    "outputs: maps": lambda: [floats("maps", VALUES, 4, binary_output=False)],
    "outputs: JSON": lambda: [floats("outer", 2048, binary_output=False)] * 4,
    "outputs: binary": lambda: [floats("outer", 11_500)],
    "scratch memory": lambda: [floats("scratch", size) for size in range(4000, 8000, 250)],
    "embeddings: long texts": lambda: [embed([long_text(unit) for unit in "aİ\n"])] * 4,
    "embeddings: many texts": lambda: [embed(["a b " * 2000] * 2048)],
    "embeddings: many batches": lambda: [embed(["a"] * 128)] * 256,
    "embeddings: full batches": lambda: [embed(["ab"] * 2048)] * 256,
    "embeddings: token ids": lambda: [embed([[1] * VALUES])] * 8,
    "rerank: long documents": lambda: [rerank("a", [long_text("\n")] * 3)],
    "rerank: a long query": lambda: [rerank("a" * 8000, ["b"] * 2048)],
    "chat: many messages": lambda: [chat([USER] * 10_000)] * 16,
    "chat: many parts": lambda: [chat([PARTS] * 11)],
    "chat: long messages": lambda: [chat([USER | {"content": long_text("a")}] * 3, n=64)],
    "chat: small and many": lambda: [chat([USER] * 900)] * 256,
    "completions: streams": lambda: [
        post("/v1/completions", {"prompt": "0", "n": 64, "max_tokens": 200, "stream": True})
    ],
    "MiniLM: a batch as floats": lambda: [embed([f"a {n}" for n in range(2048)], "minilm")],
    "MiniLM: each length": lambda: [embed(["a " * n for n in range(1, 255, 2)], "minilm")],
    "MiniLM: long texts": lambda: [embed([long_text("é "), long_text("a")], "minilm")] * 4,
}
