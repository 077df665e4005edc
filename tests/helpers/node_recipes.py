"""Valid inputs and attributes for the standard's operators, where a schema cannot tell them.

A recipe gives the first inputs in order, and by name any that are inputs at some opsets and
attributes at others. An attribute that it does not mention is drawn from its schema.
"""

import math

import numpy as np
from onnx import TensorProto, numpy_helper

RECIPES = {}
TESTED_ELSEWHERE = {
    *("If", "Loop", "Scan", "Constant", "Optional", "OptionalGetElement", "OptionalHasElement"),
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("SequenceLength", "SequenceMap", "SplitToSequence", "ConcatFromSequence", "ZipMap"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"),
    *("Multinomial", "StringConcat", "StringNormalizer", "StringSplit", "RegexFullMatch"),
    *("ImageDecoder", "CastMap", "DictVectorizer", "CategoryMapper"),
}
"""Operators of graphs, sequences, maps, strings or chance."""
FIXED_SIZES = {"Squeeze", "DFT", "STFT", "Attention", "RotaryEmbedding"}
CODES = (TensorProto.FLOAT, TensorProto.INT32, TensorProto.DOUBLE, TensorProto.INT64)
CHOICES = {
    "dtype": CODES,
    "to": (*CODES, TensorProto.BOOL, TensorProto.FLOAT16),
    "output_datatype": CODES[::2],
    "approximate": ("none", "tanh"),
    "stash_type": (1,),
    "epsilon": (1e-5, 0.1),
    "norm": ("MAX", "L1", "L2"),
    "post_transform": ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"),
    "aggregate_function": ("SUM", "AVERAGE", "MIN", "MAX"),
    "kernel_type": ("LINEAR", "POLY", "RBF", "SIGMOID"),
    "p": (1, 2),
    "k": (-2, 0, 1),
    "start": (-7, -1, 0, 1),
    "end": (-1, 1, 2, 7),
}
SLACK = dict.fromkeys(
    (
        *("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"),
        *("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearConcat", "QLinearWhere"),
        *("QLinearConv", "QLinearMatMul", "QGemm"),
    ),
    1e-5,
) | {"DynamicQuantizeLSTM": 0.05}
"""Where a tie may round to the next level, or onnxruntime computes in fewer bits."""


def _skips_elements(named, inputs, opset):
    steps = named.get("strides", ())
    wide = any(step > size for step, size in zip(steps, named["kernel_shape"], strict=False))
    return wide and named.get("auto_pad", b"").startswith(b"SAME")


def _of_integers(named, inputs, opset):
    return inputs[0].dtype.kind in "iu" and named.get("mode") != b"nearest"


def _crops_an_unscaled_axis(named, inputs, opset):
    if named.get("coordinate_transformation_mode") != b"tf_crop_and_resize":
        return False
    x, _, scales, sizes = (*inputs, None)[:4]
    return 1 in (scales if sizes is None else sizes / x.shape)[2:]


def _reorders_packed_zero_points(named, inputs, opset):
    zeros, groups = (*inputs, None, None)[3:5]
    return groups is not None and zeros is not None and zeros.dtype == np.uint8


DEPARTURES = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool", "ConvTranspose"), _skips_elements),
    **dict.fromkeys(("NhwcMaxPool", "QLinearAveragePool"), _skips_elements),
    **dict.fromkeys(("Upsample", "Shrink", "ReduceLogSumExp"), _of_integers),
    "Resize": lambda *node: _of_integers(*node) or _crops_an_unscaled_axis(*node),
    "Attention": lambda named, inputs, _: named.get("is_causal") and inputs[0].shape[-2] == 1,
    "MatMulNBits": _reorders_packed_zero_points,
    "LabelEncoder": lambda named, _, opset: opset < 4 and "keys_floats" in named,
    "TreeEnsemble": lambda named, *_: named["post_transform"] in (1, 2),
    "TreeEnsembleRegressor": lambda named, *_: (
        (named["n_targets"] == 1 and named["post_transform"] != b"NONE")
        or ("base_values" in named and len(set(named["target_ids"])) < named["n_targets"])
    ),
    "TreeEnsembleClassifier": lambda named, *_: (
        (len(named["classlabels_int64s"]), len(set(named["class_ids"]))) not in ((2, 1), (3, 3))
        or (named.get("post_transform") == b"LOGISTIC" and min(named["class_weights"]) >= 0)
    ),
}
"""The nodes on which onnxruntime departs from the standard. docs/onnx.md lists them."""


def recipe(*names):
    def register(function):
        RECIPES.update(dict.fromkeys(names, function))
        return function

    return register


def simple(names, make):
    """`make` takes the draw, and gives a list of inputs that may end in a dict of named ones."""

    def build(d, schema):
        *given, last = make(d)
        return (given, last) if isinstance(last, dict) else ([*given, last], {})

    recipe(*names.split())(build)


def pointwise(d, schema):
    variadic = schema.max_input > 100
    count = d.int(1, 3) if variadic else schema.min_input
    return [d.reals(*d.shape), *(d.reals(*d.smaller(d.shape)) for _ in range(count - 1))], {}


def x(d):
    return d.reals(*d.shape)


def image(d, rank=None, channels=None, low=1):
    return d.reals(d.int(1, 2), channels or d.int(1, 4), *d.sizes(rank or d.int(1, 3), low, 7))


def levels(d, dtype, *shape):
    return d.ints(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape).astype(dtype)


def scale(d, *shape):
    return (d.positive(*shape) / 20).astype(np.float32)


simple("Div Mod", lambda d: [x(d) * 5, (1 + d.positive(*d.smaller(d.shape))) * d.of(1, -1)])
simple("Pow", lambda d: [d.positive(*d.shape) + 0.5, d.positive(*d.smaller(d.shape))])
simple("BitShift", lambda d: [x(d), d.ints(0, 7, *d.shape), {"direction": d.of("LEFT", "RIGHT")}])
simple("Clip", lambda d: [x(d), {"min": d.maybe(d.reals()), "max": d.maybe(d.reals())}])
simple("IsInf IsNaN", lambda d: [d.rng.choice([np.inf, -np.inf, np.nan, 1], d.shape)])
simple("Round Floor Ceil Sign", lambda d: [np.rint(x(d) * 2) / 2])
simple("ArgMax ArgMin Hardmax NonZero Unique", lambda d: [np.rint(x(d) / 2)])
simple("ReduceLogSum", lambda d: [d.positive(*d.shape) + 1, {"axes": d.maybe(d.axes())}])
simple(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp",
    lambda d: [x(d), {"axes": d.maybe(d.axes())}],
)
simple("SwiGLU", lambda d: [x(d), x(d)])
simple("ReduceProd", lambda d: [x(d) / 4, {"axes": d.maybe(d.axes()[:1])}])
simple("CumSum CumProd", lambda d: [x(d), np.array(d.axis())])
simple(
    "Dropout",
    lambda d: [
        x(d),
        {"ratio": d.maybe(d.positive() / 3), "seed": None, "outputs": 1 + (d.opset >= 12)},
    ],
)
simple("Transpose", lambda d: [x(d), {"perm": d.maybe(d.rng.permutation(d.rank))}])
simple("Tile", lambda d: [x(d), d.ints(0, 3, d.rank)])
simple("Expand", lambda d: [d.reals(*d.smaller(d.shape)), np.array([2, *d.smaller(d.shape)])])
simple("Unsqueeze", lambda d: [x(d), {"axes": d.axes(d.rank + 1)[:1]}])
simple("Squeeze", lambda d: [d.reals(1, 3, 1, 2), {"axes": d.of([0], [2, 0], None)}])
simple("Reshape", lambda d: [x(d), np.array(d.of([-1], [0, -1], [1, -1, d.shape[-1]]))])
simple("Flatten", lambda d: [x(d), {"axis": d.of(d.axis(), d.rank)}])
simple("EyeLike", lambda d: [d.reals(*d.sizes(2))])
simple("Trilu", lambda d: [d.reals(*d.sizes(d.int(2, 3))), d.maybe(d.ints(-3, 3))])
simple("Det", lambda d: [d.reals(*d.sizes(d.int(0, 2)), *d.sizes(1) * 2)])
simple("Range", lambda d: [d.reals() * 3, d.reals() * 3, (d.positive() + 0.5) * d.of(1, -1)])
simple("Compress", lambda d: [x(d), d.reals(min(d.shape))])
simple("TopK", lambda d: [x(d), np.array([k := d.int(1, min(d.shape))]), {"k": k, "sorted": None}])
simple("OneHot", lambda d: [d.ints(-6, 6, *d.shape), np.array(d.int(1, 5)), d.reals(2)])
simple("Concat", lambda d: [x(d) for _ in range(d.int(1, 3))])
simple("MatMul", lambda d: [x(d), d.reals(*d.smaller(d.shape[:-2]), d.shape[-1], d.int(1, 4))])
simple("GlobalAveragePool GlobalMaxPool GlobalLpPool", lambda d: [image(d)])
simple("LRN", lambda d: [image(d, 2), {"size": d.of(1, 3, 5)}])
simple("MeanVarianceNormalization", lambda d: [image(d, 2, low=2), {"axes": d.maybe([0, 2, 3])}])
simple("InstanceNormalization", lambda d: [image(d, None, 3, 2), d.reals(3), d.reals(3)])
simple("BlackmanWindow HannWindow HammingWindow", lambda d: [d.ints(2, 20)])
simple("Einsum", lambda d: [d.reals(2, 3, 3), d.reals(3, 4), {"equation": d.of(*EQUATIONS)}])
simple(
    "Scaler", lambda d: [d.reals(4, 3), {"offset": d.reals(n := d.of(1, 3)), "scale": d.reals(n)}]
)
simple("Normalizer", lambda d: [d.reals(*d.sizes(d.int(1, 2)))])
simple("ArrayFeatureExtractor", lambda d: [x(d), d.ints(0, d.shape[-1] - 1, 3)])
simple(
    "FeatureVectorizer", lambda d: [d.reals(2, 3), d.reals(2, 2), {"inputdimensions": d.sizes(2)}]
)
simple("OneHotEncoder", lambda d: [d.ints(0, 4, *d.shape), {"cats_int64s": [3, 0, 1, 4]}])
simple("BitCast", lambda d: [x(d), {"to": d.of(*CODES)}])
EQUATIONS = ("bij,jk->bik", "...j,jk", "bii,ik->kb", "bij,jk->", "...ij,ik->...kj")


@recipe("ConstantOfShape")
def constant_of_shape(d, schema):
    value = numpy_helper.from_array(np.array([3], d.of("f2", "f4", "i8", "u1", "?")))
    return [np.array(d.sizes(d.int(1, 3), 0))], {"value": d.maybe(value)}


@recipe("Gemm")
def gemm(d, schema):
    (m, k, n), flips = d.sizes(3), {"transA": d.int(0, 1), "transB": d.int(0, 1)}
    a, b = d.reals(m, k), d.reals(k, n)
    given = [a.T if flips["transA"] else a, b.T if flips["transB"] else b]
    return [*given, d.reals(*d.smaller([m, n])) if d.opset < 11 or d.int(0, 1) else None], flips


@recipe("Slice")
def slice_(d, schema):
    axes = d.axes()
    starts, ends = (d.ints(-8, 8, len(axes)) for _ in range(2))
    steps = d.maybe(d.rng.choice([-3, -1, 1, 2], len(axes)))
    return [x(d)], {"starts": starts, "ends": ends, "axes": d.maybe(axes), "steps": steps}


@recipe("Split")
def split(d, schema):
    axis, parts = d.axis(), d.sizes(d.int(1, 3), 0)
    d.shape[axis] = sum(parts) or 6
    sizes = {"split": parts, "num_outputs": None} if d.int(0, 1) else {"num_outputs": len(parts)}
    return [x(d)], {"axis": axis, "outputs": len(parts), **sizes}


@recipe("Pad")
def pad(d, schema):
    mode, axes = d.of("constant", "reflect", "edge", "wrap"), d.maybe(d.axes())
    d.shape, axes = d.sizes(d.rank, 4, 6), axes if d.opset >= 18 else None
    pads, value = d.ints(-1, 2, 2 * len(axes or d.shape)), d.maybe(d.reals())
    mode = "edge" if mode == "wrap" and d.opset < 19 else mode
    named = {"pads": pads, "mode": mode, "axes": axes}
    return [x(d)], named | {"value": value, "constant_value": value}


@recipe("CenterCropPad")
def center_crop_pad(d, schema):
    axes = d.axes()
    return [x(d), d.ints(1, 7, len(axes))], {"axes": axes}


@recipe("Gather")
def gather(d, schema):
    size = d.shape[axis := d.axis()]
    return [x(d), d.ints(-size, size - 1, *d.sizes(d.int(0, 2)))], {"axis": axis}


@recipe("GatherElements", "Scatter", "ScatterElements")
def by_elements(d, schema):
    size, part = d.shape[axis := d.axis()], tuple(slice(d.int(1, n)) for n in d.shape)
    indices = np.argsort(x(d), axis)[part] - size * d.int(0, 1)
    reduction = d.of("none", "add", "mul", *["max", "min"] * (d.opset >= 18))
    return [x(d), indices, d.reals(*indices.shape)], {"axis": axis, "reduction": reduction}


@recipe("GatherND")
def gather_nd(d, schema):
    shared = d.int(0, d.rank - 1) * (d.opset >= 12)
    sizes = d.shape[shared : d.int(shared + 1, d.rank)]
    indices = np.stack([d.ints(-n, n - 1, *d.shape[:shared], 3) for n in sizes], -1)
    return [x(d), indices], {"batch_dims": shared}


@recipe("ScatterND")
def scatter_nd(d, schema):
    depth = d.int(1, d.rank)
    places = d.rng.permutation(math.prod(d.shape[:depth]))[:3]
    indices = np.stack(np.unravel_index(places, d.shape[:depth]), -1)
    reduction = d.of("none", "add", "mul", *["max", "min"] * (d.opset >= 18))
    return [x(d), indices, d.reals(len(places), *d.shape[depth:])], {"reduction": reduction}


@recipe("TensorScatter")
def tensor_scatter(d, schema):
    given = [d.reals(2, 3, 6, 2), d.reals(2, 3, 2, 2), d.maybe(d.ints(0, 4, 2))]
    return given, {"axis": d.of(2, -2), "mode": d.of("linear", "circular")}


@recipe("ReverseSequence")
def reverse_sequence(d, schema):
    time, shape = d.int(0, 1), d.sizes(d.int(2, 3))
    lengths = d.ints(1, shape[time], shape[1 - time])
    return [d.reals(*shape), lengths], {"time_axis": time, "batch_axis": 1 - time}


@recipe("DepthToSpace", "SpaceToDepth")
def blocks(d, schema):
    side = d.int(1, 3)
    given = d.reals(2, 2 * side * side, 2 * side, side)
    return [given], {"blocksize": side, "mode": d.of("DCR", "CRD")}


def window(d, rank, dilated=True):
    lengths, mode = d.sizes(rank, 1, 3), d.of(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = None if mode else [d.int(0, length - 1) for length in lengths * 2]
    dilations = d.maybe(d.sizes(rank, 1, 2)) if dilated and mode in (None, "VALID") else None
    named = {"kernel_shape": lengths, "strides": d.maybe(d.sizes(rank, 1, 3))}
    return named | {"auto_pad": mode, "pads": pads, "dilations": dilations}


@recipe("MaxPool", "AveragePool", "LpPool")
def pool(d, schema):
    given = image(d, low=5)
    return [given], window(d, given.ndim - 2)


@recipe("Conv", "ConvInteger", "QLinearConv", "ConvTranspose")
def conv(d, schema):
    groups, depth, width = d.sizes(3, 1, 3)
    given = image(d, channels=groups * depth, low=5)
    named = window(d, given.ndim - 2) | {"group": groups}
    weight = d.reals(groups * width, depth, *named["kernel_shape"])
    if schema.name == "ConvTranspose":
        weight = d.reals(groups * depth, width, *named["kernel_shape"])
        extra = [d.int(0, step - 1) for step in named["strides"] or ()]
        named["output_padding"] = d.maybe(extra or None)
    if schema.name == "ConvInteger":
        return [given, weight, d.maybe(d.reals()), d.maybe(d.reals())], named
    if schema.name == "QLinearConv":
        scales = scale(d, *d.of((), (groups * width,)))
        given = [given, scale(d), d.reals(), weight, scales, np.zeros(scales.shape), scale(d)]
        return [*given, d.reals(), d.maybe(d.ints(-99, 99, groups * width))], named
    return [given, weight, d.maybe(d.reals(groups * width))], named


@recipe("MaxUnpool")
def max_unpool(d, schema):
    indices = np.arange(2)[:, None, None] * 16 + np.array([[0, 2], [8, 10]]) + d.of(0, 1, 4, 5)
    size = d.maybe(np.array([1, 2, 4, 4]))
    return [d.reals(1, 2, 2, 2), indices[None], size], {"kernel_shape": [2, 2], "strides": [2, 2]}


@recipe("MaxRoiPool")
def max_roi_pool(d, schema):
    regions = np.array([[0, *d.int(0, 2, 2), *d.int(3, 5, 2)]], float)
    return [d.reals(1, 2, 7, 7), regions], {"pooled_shape": d.sizes(2, 1, 3)}


@recipe("Col2Im")
def col2im(d, schema):
    steps = d.sizes(2, 1, 2)
    dilations, pads = d.sizes(2, 1, 2), d.sizes(4, 0, 2)
    count = math.prod((4 + pads[n] + pads[n + 2] - dilations[n]) // steps[n] + 1 for n in range(2))
    attributes = {"strides": steps, "dilations": dilations, "pads": pads}
    return [d.reals(2, 8, count), np.array([5, 5]), np.array([2, 2])], attributes


@recipe("DeformConv")
def deform_conv(d, schema):
    given = [d.reals(1, 2, 4, 4), d.reals(3, 2, 2, 2), d.reals(1, 8, 3, 3), d.maybe(d.reals(3))]
    return [*given, d.maybe(d.positive(1, 4, 3, 3))], {"group": 1, "offset_group": 1}


@recipe("BatchNormalization")
def batch_norm(d, schema):
    training = d.int(0, 1) * (d.opset >= 14)
    spatial = d.opset >= 9 or d.int(0, 1)
    given = image(d, None, 3, 2)
    shape = given.shape[1:2] if spatial else given.shape[1:]
    given = [given, d.reals(*shape), d.reals(*shape), d.reals(*shape), d.positive(*shape)]
    return given, {"training_mode": training, "outputs": 1 + 2 * training, "spatial": int(spatial)}


@recipe("LayerNormalization", "RMSNormalization")
def layer_norm(d, schema):
    d.shape = d.sizes(d.rank, 2)
    inner = d.shape[(axis := d.axis()) :]
    return [x(d), d.reals(*inner), d.maybe(d.reals(*inner))], {"axis": axis}


@recipe("GroupNormalization")
def group_norm(d, schema):
    return [image(d, None, 4, 2), d.reals(4), d.reals(4)], {"num_groups": d.of(1, 2, 4)}


@recipe("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(d, schema):
    rest = d.sizes(d.int(0, 2))
    given = [d.reals(3, 4, *rest), d.ints(0, 3, 3, *rest), d.maybe(d.positive(4))]
    return given, {"reduction": d.of("none", "sum", "mean")}


@recipe("RNN", "GRU", "LSTM")
def recurrent(d, schema):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[schema.name]
    (steps, batch, depth, size), way = d.sizes(4), d.of("forward", "reverse", "bidirectional")
    ways = 1 + (way == "bidirectional")
    given = [d.reals(steps, batch, depth), d.reals(ways, gates * size, depth) / 4]
    given += [d.reals(ways, gates * size, size) / 4, d.maybe(d.reals(ways, 2 * gates * size))]
    given += [d.maybe(d.ints(0, steps, batch))]
    given += [d.maybe(d.reals(ways, batch, size)) for _ in range(2)]
    names = [d.of("Tanh", "Sigmoid", "Softsign", "Relu") for _ in range(ways * functions)]
    named = {"hidden_size": size, "direction": way, "layout": None, "activations": d.maybe(names)}
    if d.int(0, 2) == 0:
        names = [d.of("HardSigmoid", "ScaledTanh", "Affine") for _ in names]
        named |= {f"activation_{n}": d.positive(len(names)) / 3 for n in ("alpha", "beta")}
        named["activations"] = names
    return [*given, d.maybe(d.reals(ways, 3 * size) / 4)], named


@recipe("Resize", "Upsample")
def resize(d, schema):
    given, mode = image(d, 2, low=3), d.of("nearest", "nearest", "linear", "cubic")
    mode = "linear" if mode == "cubic" and d.opset < 11 else mode
    factors = (1, 1.5, 2, 1.7, 3, *[0.5, 0.6, 1 / 3, 0.75] * (schema.name == "Resize"))
    scales = np.array([1, 1, d.of(*factors), d.of(*factors)], np.float32)
    sizes = np.array([*given.shape[:2], *d.sizes(2, 1, 9)])
    ways = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    ways += ["tf_half_pixel_for_nn"] * (d.opset < 13) + ["half_pixel_symmetric"] * (d.opset >= 19)
    region = np.array([0, 0, *d.positive(2) / 5, 1, 1, *d.positive(2) / 3 + 0.5], np.float32)
    named = {"mode": mode, "coordinate_transformation_mode": d.of(*ways), "axes": None}
    named["nearest_mode"] = d.of("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    named["cubic_coeff_a"] = d.of(None, -0.5)
    named["exclude_outside"] = d.int(0, 1) * (mode == "cubic")
    named["antialias"] = d.int(0, 1) * (mode != "nearest")
    if d.opset >= 11 and d.int(0, 1):
        empty = np.zeros(0, np.float32) if d.opset < 13 else None
        return [given], named | {"roi": region, "scales": empty, "sizes": sizes}
    return [given], named | {"roi": region, "scales": scales}


@recipe("GridSample")
def grid_sample(d, schema):
    modes = ("linear", "cubic") if d.opset >= 20 else ("bilinear", "bicubic")
    named = {"mode": d.of("nearest", *modes), "padding_mode": d.of("zeros", "border", "reflection")}
    return [d.reals(2, 2, *d.sizes(2, 2)), d.reals(2, *d.sizes(2), 2) / 2], named


@recipe("AffineGrid")
def affine_grid(d, schema):
    rank = d.int(2, 3)
    return [d.reals(2, rank, rank + 1), np.array([2, 1, *d.sizes(rank, 2)])], {}


@recipe("RoiAlign")
def roi_align(d, schema):
    corners = d.positive(3, 2) * 3 - 2
    regions = np.concatenate([corners, corners + d.positive(3, 2) * 4], 1)
    named = {"output_height": d.int(1, 3), "output_width": d.int(1, 3), "mode": d.of("avg", "max")}
    named["coordinate_transformation_mode"] = d.of(None, "half_pixel", "output_half_pixel")
    given = [d.reals(2, 3, 7, 6), regions, d.ints(0, 1, 3)]
    return given, named | {"sampling_ratio": d.int(0, 2)}


@recipe("NonMaxSuppression")
def non_max_suppression(d, schema):
    batch, classes, count = *d.sizes(2, 1, 3), d.int(1, 20)
    given = [d.positive(batch, count, 4), np.round(d.reals(batch, classes, count), 1)]
    return [*given, d.ints(0, 9, 1), d.maybe(d.positive(1) / 4), d.maybe(d.reals(1))], {}


@recipe("QuantizeLinear", "DequantizeLinear")
def quantize(d, schema):
    axis, block, shape = d.axis(), 0, []
    if d.opset >= 13 and d.int(0, 1):
        shape = [d.shape[axis]]
    if d.opset >= 21 and d.int(0, 1):
        shape, block = list(d.shape), d.int(2, 3)
        shape[axis] = -(-shape[axis] // block)
    named = {"axis": axis, "block_size": block, "output_dtype": None, "precision": None}
    return [x(d) * 9, d.positive(*shape), d.maybe(d.reals(*shape))], named


@recipe("MatMulInteger", "QLinearMatMul")
def integer_matmul(d, schema):
    (m, n), k, columns = d.sizes(2), d.of(3, 8), d.int(0, 1)
    a, b, shape = d.reals(*[2] * d.int(0, 1), m, k) * 5, d.reals(k, n) * 5, [n] * columns
    if schema.name == "MatMulInteger":
        return [a, b, d.maybe(d.reals()), d.maybe(d.reals(*shape))], {}
    scales = [d.positive(*each) / 9 for each in ([], shape, [])]
    return [a, scales[0], d.reals(), b, scales[1], d.reals(*shape), scales[2], d.reals()], {}


@recipe("DFT")
def dft(d, schema):
    parts, axis, inverse = d.int(1, 2), d.int(1, 2), d.int(0, 1)
    named = {"axis": np.array(axis), "inverse": inverse}
    named["onesided"] = d.int(0, 1) * (parts == 1) * (1 - inverse)
    return [d.reals(2, *d.sizes(2, 2, 9), parts), d.maybe(d.ints(2, 9))], named


@recipe("STFT")
def stft(d, schema):
    length = d.int(2, 9)
    return [d.reals(2, 24, 1), d.ints(1, 5), d.maybe(d.positive(length)), np.array(length)], {}


@recipe("MelWeightMatrix")
def mel_weights(d, schema):
    return [d.ints(2, 8), d.ints(16, 32), np.array(8000), np.array(20.0), np.array(3800.0)], {}


@recipe("TfIdfVectorizer")
def tf_idf(d, schema):
    named = {"min_gram_length": d.int(1, 2), "max_gram_length": 2, "max_skip_count": d.int(0, 2)}
    named |= {"ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2, 3], "weights": d.positive(4)}
    named |= {"pool_int64s": [0, 1, 1, 2, 0, 0], "mode": d.of("TF", "IDF", "TFIDF")}
    return [d.ints(0, 2, *[2] * d.int(0, 1), 7)], named


@recipe("Attention")
def attention(d, schema):
    (length, keys, past), heads = d.sizes(3), d.of(2, 4)
    cache = [d.reals(2, 2, past, 4) for _ in range(2)] if d.int(0, 1) else []
    mask = d.maybe(d.reals(length, keys + past * bool(cache)))
    given = [d.reals(2, heads, length, 4), d.reals(2, 2, keys, 4), d.reals(2, 2, keys, 4), mask]
    unused = ("q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode")
    return [*given, *cache], dict.fromkeys(unused) | {"outputs": 3 if cache else 1}


@recipe("RotaryEmbedding")
def rotary(d, schema):
    turned = d.of(0, 4)
    tables = [d.reals(9, (turned or 8) // 2) for _ in range(2)]
    given = d.of(d.reals(2, 2, 3, 8), d.reals(2, 3, 16))
    return [given, *tables, d.ints(0, 8, 2, 3)], {"num_heads": 2, "rotary_embedding_dim": turned}


@recipe("CausalConvWithState")
def causal_conv(d, schema):
    length = d.int(2, 4)
    given = [d.reals(2, 3, d.int(1, 5)), d.reals(3, 1, length), d.maybe(d.reals(3))]
    return [*given, d.maybe(d.reals(2, 3, length - 1))], {"activation": d.of("none", "silu")}


@recipe("LinearAttention")
def linear_attention(d, schema):
    rule = d.of("linear", "gated", "delta", "gated_delta")
    given = [d.reals(2, 3, 8) / 4 for _ in range(3)]
    given += [d.maybe(d.reals(2, 2, 4, 4)), -d.positive(2, 3, 2) if "gated" in rule else None]
    given += [d.positive(2, 3, 2) / 2 if "delta" in rule else None]
    return given, {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": rule, "chunk_size": None}


@recipe("Imputer")
def imputer(d, schema):
    if "int" in d.dtypes["T"]:
        return [d.ints(0, 2, 4, 3)], {"imputed_value_int64s": d.ints(5, 9, d.of(1, 3))}
    named = {"imputed_value_floats": d.reals(d.of(1, 3)), "replaced_value_float": d.of(np.nan, 1.0)}
    return [d.rng.choice([np.nan, 1, 2], (4, 3))], named


@recipe("LabelEncoder")
def label_encoder(d, schema):
    keys = d.of(("keys_int64s", "i8", [7, -1, 2]), ("keys_floats", "f4", [2, np.nan, -1.5]))
    values = d.of({"values_int64s": [4, 5, 6]}, {"values_floats": [0.5, 1.5, 2.5]})
    given = d.rng.choice([*keys[2], 0], d.shape).astype(keys[1])
    d.dtypes = {}
    return [given], {keys[0]: np.array(keys[2], keys[1]), **values}


@recipe("LinearClassifier", "LinearRegressor")
def linear(d, schema):
    count = d.int(1, 3)
    named = {"coefficients": d.reals(count * 4), "intercepts": d.reals(count), "targets": count}
    named |= {"post_transform": "NONE"} if count == 1 else {}
    d.dtypes["T2"] = "int64"
    return [d.reals(5, 4)], named | {"classlabels_ints": [7, 3, 5][: max(count, 2)]}


@recipe("SVMClassifier", "SVMRegressor")
def svm(d, schema):
    counts = d.sizes(d.int(2, 4))
    total, pairs = sum(counts), math.comb(len(counts), 2)
    named = {"support_vectors": d.reals(total * 3), "kernel_params": [0.2, 0.5, d.of(2.0, 3.0)]}
    if schema.name == "SVMRegressor":
        named |= {"n_supports": total, "coefficients": d.reals(total), "rho": d.reals(1)}
        return [d.reals(5, 3)], named | {"post_transform": "NONE"}
    named |= {"coefficients": d.reals((len(counts) - 1) * total), "rho": d.reals(pairs)}
    named |= {"vectors_per_class": counts, "classlabels_ints": [7, 3, 5, 1][: len(counts)]}
    if d.int(0, 1):
        named |= {"prob_a": -d.positive(pairs) / 9, "prob_b": d.reals(pairs) / 9}
    return [d.reals(5, 3)], named


def features(d):
    return d.rng.choice(
        [-1, 0, 0.5, 1, 2, *[np.nan] * ("float" in "".join(d.dtypes.values()))], (9, 3)
    )


@recipe("TreeEnsembleClassifier", "TreeEnsembleRegressor")
def trees(d, schema):
    """Each node `n` that is no leaf has the children `2 * n + 1` and `2 * n + 2`."""
    targets, nodes, votes = d.int(1, 3), [], []
    modes = d.of(["LEQ"], ["LT"], ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
    for tree in range(d.int(1, 4)):
        tests, own = d.int(0, 6), d.of(range(targets), [tree % targets])
        for n in range(2 * tests + 1):
            mode = f"BRANCH_{d.of(*modes)}" if n < tests else "LEAF"
            children = [2 * n + 1, 2 * n + 2] if n < tests else [0, 0]
            nodes.append([tree, n, d.int(0, 2), mode, d.of(0.0, 0.5, 1.0), d.int(0, 1), *children])
            votes += [[tree, n, target, d.reals().item()] for target in own if n >= tests]
    columns = "treeids nodeids featureids modes values missing_value_tracks_true"
    columns = [f"nodes_{name}" for name in f"{columns} truenodeids falsenodeids".split()]
    side = "class" if "Classifier" in schema.name else "target"
    named = dict(zip(columns, zip(*nodes, strict=True), strict=True))
    columns = [f"{side}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    named |= dict(zip(columns, zip(*votes, strict=True), strict=True))
    named |= {"n_targets": targets, "classlabels_int64s": [7, 3, 5][: max(targets, 2)]}
    named |= {"post_transform": d.of("NONE", "LOGISTIC")} if targets < 3 else {}
    given = features(d)
    given = np.nan_to_num(given) if "int" in d.dtypes[schema.inputs[0].type_str] else given
    return [given], named | {"base_values": d.maybe(d.reals(targets))}


@recipe("TreeEnsemble")
def tree_ensemble(d, schema):
    def tensor(items, dtype=d.dtypes["T"]):
        return numpy_helper.from_array(np.array(items, dtype))

    modes, targets = d.int(0, 6, 4), d.int(1, 3)
    sets = [n for _ in range(modes.count(6)) for n in (*d.of([1], [-1, 0.5, 2]), np.nan)]
    named = {"nodes_featureids": d.int(0, 2, 4), "nodes_modes": tensor(modes, np.uint8)}
    named |= {"nodes_splits": tensor(d.int(0, 1, 4)), "tree_roots": [0, 3], "n_targets": targets}
    named |= {"nodes_truenodeids": [1, 0, 2, 4], "nodes_trueleafs": [0, 1, 1, 1]}
    named |= {"nodes_falsenodeids": [2, 1, 3, 5], "nodes_falseleafs": [0, 1, 1, 1]}
    named |= {"leaf_targetids": d.int(0, targets - 1, 6), "leaf_weights": tensor(d.reals(6))}
    named |= {"aggregate_function": d.int(0, 3), "post_transform": d.int(0, 3) * (targets > 1)}
    named |= {"nodes_missing_value_tracks_true": d.maybe(d.int(0, 1, 4))}
    return [features(d)], named | {"membership_values": tensor(sets) if sets else None}


@recipe("Attention")
def standard_attention(d, schema):
    length, past, groups, is_joined = d.int(2, 4), d.of(0, 3), d.of(1, 2, 4), d.int(0, 1)
    keys = length if past or d.int(0, 1) else d.int(2, 5)

    def matrix(heads, rows, width):
        return d.reals(2, rows, heads * width) if is_joined else d.reals(2, heads, rows, width)

    bias = d.reals(*d.of((), (2, 1), (1, 4)), length, keys + past)
    allowed = (bias > -1) | (np.arange(keys + past) == 0)
    given = [matrix(4, length, 6), matrix(groups, keys, 6), matrix(groups, keys, 3)]
    given += [d.of(None, bias, allowed)]
    given += [d.reals(2, groups, past, width) if past else None for width in (6, 3)]
    named = {"q_num_heads": 4, "kv_num_heads": groups} if is_joined else {}
    named |= {"scale": d.of(None, 0.3), "softcap": d.of(None, 2.0), "is_causal": d.int(0, 1)}
    named |= {"qk_matmul_output_mode": d.of(0, 3), "outputs": d.of(3, 4) if past else 1}
    unused = "q_num_heads", "kv_num_heads", "softmax_precision"
    return given, dict.fromkeys((*unused, "left_window_size", "right_window_size")) | named
