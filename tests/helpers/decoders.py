"""Small decoders in the forms that exporters write them, and the calls that drive them."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper, parser

WORDS, GROUPS, HEADS, WIDTH = 50, 2, 6, 16
CACHE = f'float["batch", {GROUPS}, "past", {WIDTH}]'
PRESENT = f'float["batch", {GROUPS}, "total", {WIDTH}]'

_PROJECT = f"""
    x = Gather(table, input_ids)
    q0 = MatMul(x, wq)
    k0 = MatMul(x, wk)
    v0 = MatMul(x, wv)
    by_head = Constant<value_ints = [0, 0, -1, {WIDTH}]>()
"""


def _heads(*names):
    return "".join(
        f"{n}1 = Reshape({n}0, by_head)\n{n} = Transpose<perm = [0, 2, 1, 3]>({n}1)\n"
        for n in names
    )


def _repeated(name, source):
    return f"""
    {name}_5 = Unsqueeze({source}, two)
    {name}_wide = Expand({name}_5, repeats)
    {name} = Reshape({name}_wide, all_heads)
    """


def _attend(keys, values):
    """As transformers writes it: the keys are repeated and scaled, and the mask is added."""
    return f"""
    two = Constant<value_ints = [2]>()
    repeats = Constant<value_ints = [1, 1, {HEADS // GROUPS}, 1, 1]>()
    batch = Shape<end = 1>({keys})
    count = Shape<start = 2, end = 3>({keys})
    heads = Constant<value_ints = [{HEADS}]>()
    width = Constant<value_ints = [{WIDTH}]>()
    all_heads = Concat<axis = 0>(batch, heads, count, width)
    {_repeated("keys", keys)} {_repeated("values", values)}
    scale = Constant<value_float = 0.5>()
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)
    left = Mul(q, scale)
    right = Mul(turned, scale)
    products = MatMul(left, right)
    new = Shape<start = 1>(input_ids)
    corner = Concat<axis = 0>(new, count)
    hidden = ConstantOfShape<value = float[1] {{-1e9}}>(corner)
    held = Sub(count, new)
    one = Constant<value_ints = [1]>()
    above = Add(held, one)
    diagonal = Squeeze(above)
    mask = Trilu(hidden, diagonal)
    scores = Add(products, mask)
    shares = Softmax(scores)
    mixed = MatMul(shares, values)
    rows = Transpose<perm = [0, 2, 1, 3]>(mixed)
    flat = Constant<value_ints = [0, 0, -1]>()
    joined = Reshape(rows, flat)
    """


def _appended(keys, values):
    return f"""
    {keys} = Concat<axis = -2>(past_key, k)
    {values} = Concat<axis = -2>(past_value, v)
    """


def _model(inputs, outputs, body, names):
    model = parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
        decoder (int64["batch", "new"] input_ids, {inputs})
            => (float["batch", "new", {WORDS}] logits, {outputs}) {{ {body} }}"""
    )
    random = np.random.default_rng(0)
    shapes = {"table": (WORDS, 24), "wq": (24, HEADS * WIDTH), "wo": (HEADS * WIDTH, WORDS)}
    for name, shape in (shapes | dict.fromkeys(("wk", "wv"), (24, GROUPS * WIDTH))).items():
        weight = random.normal(0, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    _rename(model.graph, names)
    return model


def _rename(graph, names):
    for each in (*graph.input, *graph.output):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for attribute in node.attribute:
            _rename(attribute.g, names) if attribute.HasField("g") else None


def _names(infix=""):
    return {
        f"{side}_{part}": f"{prefix}.0.{infix}{part}"
        for side, prefix in (("past", "past_key_values"), ("present", "present"))
        for part in ("key", "value")
    }


_INPUTS = f"{CACHE} past_key, {CACHE} past_value"
_OUTPUTS = f"{PRESENT} present_key, {PRESENT} present_value"
_LOGITS = "logits = MatMul(joined, wo)"


def plain(names=None):
    """As optimum exports it."""
    body = _appended("present_key", "present_value") + _attend("present_key", "present_value")
    body = _PROJECT + _heads(*"qkv") + body + _LOGITS
    return _model(_INPUTS, _OUTPUTS, body, _names() if names is None else names)


def grouped():
    """As onnxruntime-genai's builder writes it."""
    cache = f'float["batch", {GROUPS}, "past", "width"]'
    body = f"""{_PROJECT}
    one = Constant<value_ints = [1]>()
    lengths = ReduceSum<keepdims = 0>(attention_mask, one)
    last = Sub(lengths, one)
    ends = Cast<to = {TensorProto.INT32}>(last)
    sizes = Shape(attention_mask)
    second = Constant<value_int = 1>()
    size = Gather(sizes, second)
    total = Cast<to = {TensorProto.INT32}>(size)
    joined, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {GROUPS}>
        (q0, k0, v0, past_key, past_value, ends, total)
    {_LOGITS}"""
    inputs = f'int64["batch", "total"] attention_mask, {cache} past_key, {cache} past_value'
    return _model(inputs, _OUTPUTS, body, _names())


def merged():
    """As optimum joins the first step of an encoder-decoder model and the later ones."""
    ending = "z = MatMul(joined, wo)\nheard = ReduceMean<keepdims = 0>({})\ny = Add(z, heard)"
    outputs = "=> (float[] y, float[] keys_out, float[] values_out, float[] kept_out)"
    later = (
        _appended("keys_out", "values_out")
        + _attend("keys_out", "values_out")
        + ending.format("past_kept")
        + f"\nkept_out = Constant<value = float[0, 1, {WIDTH}] {{}}>()"
    )
    first = "keys_out = Identity(k)\nvalues_out = Identity(v)\nkept_out = Tanh(encoded)\n"
    first += _attend("keys_out", "values_out") + ending.format("kept_out")
    start = _PROJECT + _heads(*"qkv")
    body = f"""logits, present_key, present_value, present_kept = If(use_cache_branch) <
        then_branch = later () {outputs} {{ {start} {later} }},
        else_branch = first () {outputs} {{ {start} {first} }}>"""
    kept = f'float["batch", "heard", {WIDTH}]'
    names = {"past_kept": "past_key_values.0.encoder.key", "present_kept": "present.0.encoder.key"}
    return _model(
        f"{kept} encoded, {_INPUTS}, {kept} past_kept, bool[1] use_cache_branch",
        f"{_OUTPUTS}, {kept} present_kept",
        body,
        _names("decoder.") | names,
    )


def in_float16(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, disable_shape_infer=True, min_positive_val=1e-7)


def tokens(lengths, seed=0, batch=1):
    random = np.random.default_rng(seed)
    return [random.integers(0, WORDS, (batch, length)) for length in lengths]


def feeds(model: onnx.ModelProto, steps):
    """What a caller who carries nothing gives at each step."""
    names, total = {each.name for each in model.graph.input}, 0
    for ids in steps:
        total += ids.shape[1]
        mask = np.ones((len(ids), total), np.int64)
        encoded = np.linspace(-1, 2, len(ids) * 3 * WIDTH, dtype=np.float32).reshape(-1, 3, WIDTH)
        feed = {"input_ids": ids, "attention_mask": mask, "encoded": encoded}
        yield {name: value for name, value in feed.items() if name in names}


def by_hand(model: onnx.ModelProto, steps):
    """The logits of each step from onnxruntime, with the caches passed round by the caller."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [each.name for each in model.graph.input if each.name.startswith("past")]
    batch, has_flag = len(steps[0]), model.graph.input[-1].name == "use_cache_branch"
    shapes = ((batch, 0, WIDTH) if "encoder" in n else (batch, GROUPS, 0, WIDTH) for n in names)
    past = {name: np.zeros(shape, np.float32) for name, shape in zip(names, shapes, strict=True)}
    answers = []
    for number, feed in enumerate(feeds(model, steps)):
        flag = {"use_cache_branch": np.array([number > 0])} if has_flag else {}
        logits, *present = session.run(None, feed | past | flag)
        past |= {name: each for name, each in zip(names, present, strict=True) if each.size}
        answers.append(logits)
    return answers
