"""Valid inputs and attributes for onnxruntime's own operators. See `node_recipes`."""

import ml_dtypes
import numpy as np

from helpers import node_recipes
from helpers.node_recipes import levels, scale, window

RECIPES = {}


def recipe(*names):
    def register(function):
        RECIPES.update({f"com.microsoft.{name}": function for name in names})
        return function

    return register


def int32(items):
    return np.array(items, np.int32)


def quantised(d, dtype, *shape):
    return [levels(d, dtype, *shape), scale(d), levels(d, dtype) // 4]


def weight_levels(d, depth, width):
    """Of 7 bits, since without VNNI onnxruntime saturates the sums of pairs of products."""
    dtype, shape = d.of("i1", "u1"), d.of((), (width,))
    return levels(d, dtype, depth, width) // 2, scale(d, *shape) / 9, levels(d, dtype, *shape) // 9


@recipe("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
def gelu(d, schema):
    return [d.reals(*d.shape), d.reals(d.shape[-1])], {"alpha": d.of(None, 1.0)}


def simplified_layer_norm(d, schema):
    axis = d.axis()
    return [d.reals(*d.shape), d.reals(*d.shape[axis:])], {"axis": axis, "outputs": 1}


RECIPES[".SimplifiedLayerNormalization"] = simplified_layer_norm


@recipe("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_norm(d, schema):
    given = [d.reals(2, 3, 8), d.reals(*d.of((2, 3, 8), (1, 3, 8), (3, 8))), d.reals(8)]
    return [*given, d.maybe(d.reals(8)), d.maybe(d.reals(8))], {"outputs": d.of(1, 4)}


@recipe("EmbedLayerNormalization", "QEmbedLayerNormalization")
def embed_layer_norm(d, schema):
    ids, segments = int32(d.ints(0, 6, 2, 4)), d.maybe(int32(d.ints(0, 1, 2, 4)))
    mask = d.maybe(int32(np.arange(4) < d.ints(1, 4, 2, 1)))
    shapes = [(7, 8), (5, 8), None if segments is None else (2, 8), (8,), (8,)]
    if schema.name[0] == "Q":
        parts = [quantised(d, "u1", *shape) if shape else [None] * 3 for shape in shapes]
        tables, scales, zeros = zip(*parts, strict=True)
        return [ids, segments, *tables, mask, *scales, *zeros], {"outputs": 2}
    tables = [shape and d.reals(*shape) for shape in shapes]
    segments = d.maybe(segments)
    positions = d.maybe(int32(d.ints(0, 4, d.int(1, 2), 4)))
    return [ids, segments, *tables, mask, positions], {"outputs": d.int(2, 3)}


ACTIVATIONS = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4]}


@recipe("FusedGemm")
def fused_gemm(d, schema):
    given, named = node_recipes.gemm(d, schema)
    name = d.of(*ACTIVATIONS)
    named |= dict(zip(("activation_alpha", "activation_beta"), ACTIVATIONS[name], strict=False))
    return given, named | {"activation": name, "alpha": 0.5, "beta": d.of(None, 2.0)}


@recipe("FusedConv")
def fused_conv(d, schema):
    given, named = node_recipes.conv(d, schema)
    name, parameters = d.of(*ACTIVATIONS.items(), ("Clip", [0.0, 6.0]))
    if d.int(0, 1):
        given, named = [d.reals(2, 3, 4, 4), d.reals(3, 3, 1, 1), None, d.reals(2, 3, 4, 4)], {}
    return given, named | {"activation": name, "activation_params": parameters or None}


@recipe("FusedMatMul", "TransposeMatMul")
def fused_matmul(d, schema):
    flags = {name: d.int(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    return [d.reals(3, 3, 3, 3), d.reals(3, 3, 3, 3)], flags | {"alpha": d.of(None, 0.5)}


@recipe("CausalConvWithState")
def causal_convolution(d, schema):
    length, dilation, is_last = d.of(1, 2, 4), d.of(1, 2), d.of(0, 1)
    x, past = (
        d.reals(2, steps, 6) if is_last else d.reals(2, 6, steps)
        for steps in (d.of(1, 5), (length - 1) * dilation)
    )
    attributes = {"dilation": dilation, "channels_last": is_last, "activation": d.of(None, "silu")}
    return [x, d.reals(6, 1, length), d.of(None, d.reals(6)), d.of(None, past)], attributes


@recipe("CDist")
def distances(d, schema):
    return [d.reals(4, 3), d.reals(5, 3)], {"metric": d.of("euclidean", "sqeuclidean")}


def any_mask(d, length, total):
    ends = d.ints(2, total, 2)
    raw = np.arange(total) < ends[:, None]
    by_query = raw[:, None] & (d.ints(0, 3, 2, length, total) > 0) | (np.arange(total) == 0)
    return d.of(None, int32(ends), int32(raw), int32(by_query), int32([*ends, 0, 0]))


@recipe("Attention", "QAttention")
def attention(d, schema):
    length, past = d.int(2, 4), d.of(0, 3)
    cache, mask = d.reals(2, 2, 2, past, 4) if past else None, any_mask(d, length, length + past)
    named = {"num_heads": 2, "unidirectional": d.int(0, 1), "scale": d.of(None, 0.3)}
    named["outputs"] = 2 if past else 1
    if schema.name == "QAttention":
        (x, x_scale, x_zero), weights = quantised(d, "u1", 2, length, 8), weight_levels(d, 8, 24)
        given = [x, weights[0], d.reals(24), x_scale / 9, weights[1], mask, x_zero, weights[2]]
        return [*given, cache], named
    sizes = None if past else d.maybe([8, 8, 12])
    bias = d.maybe(d.reals(d.int(1, 2), d.int(1, 2), length, length)) if not past else None
    given = [d.reals(2, length, 6), d.reals(6, sum(sizes or [24])) / 4, d.reals(sum(sizes or [24]))]
    return [*given, mask, cache, bias], named | {"qkv_hidden_sizes": sizes}


@recipe("MultiHeadAttention")
def multi_head_attention(d, schema):
    length, past = d.int(1, 4), d.of(0, 3)
    keys = max(length, 2) if past or d.int(0, 1) else d.int(2, 5)
    shape = d.of((2, keys, 8), (2, keys, 8), (2, 2, keys, 4))
    given = [d.reals(2, length, 8), d.reals(*shape), d.reals(*shape), d.maybe(d.reals(24))]
    given += [any_mask(d, length, keys + past), d.maybe(d.reals(1, 2, length, keys + past))]
    given += [d.reals(2, 2, past, 4) if past else None for _ in range(2)]
    named = {"num_heads": 2, "unidirectional": d.int(0, 1), "scale": d.of(None, 0.3)}
    return given, named | {"outputs": 3 if past else 1}


@recipe("GroupQueryAttention")
def group_query_attention(d, schema):
    """A first prompt, a later one, or a step. The cache may have room to spare, or be shared."""
    length, past = d.of((3, 0), (3, 2), (1, 4), (1, 0))
    batch, total = 1 if length > 1 and past else 2, past + length
    added, window = d.of(length, length, 0), d.of(-1, -1, 1, 2)
    # With a window, onnxruntime's own kernels disagree about a padding token.
    ends = [total, d.int(1 if window < 0 else length, total)][:batch]
    given = [d.reals(batch, n, 16 * heads) / 2 for n, heads in ((length, 4), *[(added, 2)] * 2)]
    if added and d.int(0, 1):
        given = [np.concatenate(given, -1), None, None]
    room = d.of(total - added, 8)
    filled = np.arange(room)[:, None] < np.array(ends)[:, None, None, None] - added
    given += [d.reals(batch, 2, room, 16) * filled for _ in range(2)]
    given += [int32(ends) - 1, int32(total)]
    named = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "scale": d.of(None, 0.3)}
    named |= {"softcap": d.of(None, 2.0, -2.0), "local_window_size": window}
    named |= {"causal": d.int(0, 1) if window < 0 else None}
    if d.int(0, 1):
        named |= {"outputs": 4, "qk_output": d.int(1, 2)}
    named |= {"do_rotary": d.int(0, 1), "rotary_interleaved": d.int(0, 1)}
    given += [d.reals(12, 8) / 2 if named["do_rotary"] else None for _ in range(2)]
    given += [d.maybe(d.ints(0, 8, batch, length))]
    given += [d.maybe(d.reals(d.int(1, batch), d.of(1, 4), length, total)), d.maybe(d.reals(4))]
    return given, named | {"smooth_softmax": d.of(None, 1)}


@recipe("RotaryEmbedding")
def rotary(d, schema):
    given, named = node_recipes.rotary(d, schema)
    positions = d.of(given[3], np.array([2]))
    return [given[0], positions, *given[1:3]], named | {"interleaved": d.int(0, 1)}


@recipe("MatMulNBits")
def matmul_n_bits(d, schema):
    depth, width, bits, block = d.of(32, 40, 96), d.int(1, 9), d.of(2, 4, 4, 8), d.of(16, 32)
    blocks = -(-depth // block)
    zeros = d.of(None, levels(d, "u1", width, -(-blocks * bits // 8)), d.positive(width, blocks))
    given = [d.reals(2, 3, depth), levels(d, "u1", width, blocks, block * bits // 8)]
    given += [d.positive(*d.of([width, blocks], [width * blocks])) / 9, zeros]
    given += [
        d.maybe(int32(d.ints(0, blocks - 1, depth))) if bits == 4 else None,
        d.maybe(d.reals(width)),
    ]
    return given, {"K": depth, "N": width, "bits": bits, "block_size": block}


@recipe("MatMulBnb4")
def matmul_bitsandbytes(d, schema):
    named = {"K": 24, "N": 5, "block_size": 16, "quant_type": d.int(0, 1)}
    return [d.reals(3, 24), levels(d, "u1", 60), d.positive(8)], named


@recipe("GatherBlockQuantized")
def gather_block_quantized(d, schema):
    indices, width = int32(d.ints(-20, 19, *d.sizes(d.int(1, 2)))), d.of(32, 48)
    if d.int(0, 1):
        bits = d.of(2, 4, 8)
        zeros = d.maybe(levels(d, "u1", 20, -(-width // 16 * bits // 8)))
        given = [
            levels(d, "u1", 20, width * bits // 8),
            indices,
            d.positive(20, width // 16),
            zeros,
        ]
        return given, {"bits": bits, "block_size": 16}
    dtype, axis = d.of(ml_dtypes.int4, ml_dtypes.uint4), d.int(0, 1)
    shape = [(2, width), (20, width // 16)][axis]
    table, zeros = (d.ints(0, 15, *each).astype(dtype) for each in ((20, width), shape))
    named = {"block_size": 16, "quantize_axis": axis, "gather_axis": d.int(0, 1)}
    return [table, indices, d.positive(*shape), d.maybe(zeros)], named


@recipe("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm")
def integer_matmul(d, schema):
    depth = d.of(5, 8)
    (a, a_scale, a_zero), (b, b_scale, b_zero) = (
        quantised(d, "u1", 3, depth),
        weight_levels(d, depth, 4),
    )
    if schema.name == "DynamicQuantizeMatMul":
        return [d.reals(2, 3, depth), b, b_scale, d.maybe(b_zero), d.maybe(d.reals(4))], {}
    if schema.name == "MatMulIntegerToFloat":
        return [a, b, a_scale, b_scale, d.maybe(a_zero), d.maybe(b_zero), d.maybe(d.reals(4))], {}
    named = {"transA": d.int(0, 1), "transB": d.int(0, 1), "alpha": d.of(None, 0.5)}
    given = [a.T if named["transA"] else a, a_scale, a_zero, b.T if named["transB"] else b]
    given += [b_scale, b_zero, d.maybe(int32(d.ints(-99, 99, 4)))]
    return [*given, *d.of([], quantised(d, "u1")[1:])], named


@recipe("DynamicQuantizeLSTM")
def dynamic_lstm(d, schema):
    ways, shape = d.int(1, 2), d.of((), (12,))
    weights = [levels(d, "i1", ways, depth, 12) // 2 for depth in (5, 3)]
    given = [d.reals(4, 2, 5), *weights, d.maybe(d.reals(ways, 24)), None, None, None, None]
    given += [scale(d, ways, *shape) / 20, np.zeros((ways, *shape), "i1")] * 2
    return given, {"hidden_size": 3, "direction": ["forward", "bidirectional"][ways - 1]}


@recipe("QuantizeLinear", "DequantizeLinear")
def quantize(d, schema):
    dtype, shape = d.of("i1", "u1", "i2", "u2"), d.of((), (3,))
    given = d.reals(2, 3, 4) if schema.name[0] == "Q" else levels(d, dtype, 2, 3, 4)
    return [given, d.positive(*shape) / 9, levels(d, dtype, *shape) // 4], {"axis": 1}


@recipe("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax")
def on_levels(d, schema):
    dtype = d.of("i1", "u1")
    given = quantised(d, dtype, *d.shape)
    if schema.name in ("QLinearAdd", "QLinearMul"):
        given += quantised(d, dtype, *d.smaller(d.shape))
    result = quantised(d, dtype)[1:]
    if schema.name == "QLinearSoftmax":
        result = [np.float32(1 / 256), np.array(np.iinfo(dtype).min, dtype)]
    return [*given, *result], {"alpha": 0.2, "axis": d.axis(), "opset": d.of(11, 13)}


@recipe("QLinearConcat", "QLinearWhere")
def join_levels(d, schema):
    dtype = d.of("i1", "u1")
    given = [*quantised(d, dtype, *d.shape), *quantised(d, dtype, *d.shape)]
    if schema.name == "QLinearWhere":
        return [d.reals(*d.shape) > 0, *given, *quantised(d, dtype)[1:]], {}
    return [*quantised(d, dtype)[1:], *given], {"axis": d.axis()}


@recipe("QLinearAveragePool", "QLinearGlobalAveragePool", "NhwcMaxPool")
def pool_levels(d, schema):
    dtype = d.of("i1", "u1")
    given = [*quantised(d, dtype, 2, 5, 6, 7), *quantised(d, dtype)[1:]]
    named = window(d, 2, dilated=False) | {"count_include_pad": d.int(0, 1)}
    return given[: 1 if "Max" in schema.name else 5], named | {"channels_last": d.int(0, 1)}


@recipe("QLinearConv")
def conv_levels(d, schema):
    named = window(d, 2) | {"channels_last": d.int(0, 1)}
    weight = levels(d, "i1", 4, 6, *named["kernel_shape"]) // 2
    given = [*quantised(d, "u1", 2, 6, 6, 6), weight, scale(d, 4) / 99, np.zeros(4, "i1")]
    return [*given, *quantised(d, "u1")[1:], d.maybe(int32(d.ints(-99, 99, 4)))], named
