"""Builds nodes from the schemas of operators, and compares Timelane with onnxruntime on them.

`python -m helpers.random_nodes ROUNDS [OPERATOR or DOMAIN ...]`, in tests/, lists the differences.
"""

import functools
import sys
import warnings
import zlib
from collections import Counter

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as native

import timelane as tl
from helpers import contrib_recipes, node_recipes
from helpers.onnx_models import peer
from timelane.frontends.onnx_import.graphs import SCHEMAS  # Importing this one fills it.

RECIPES = node_recipes.RECIPES | contrib_recipes.RECIPES
DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TOLERANCES = {"float16": 4e-3, "float32": 5e-5, "float64": 1e-5}


def type_name(dtype):
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype, dtype) })"


@functools.cache
def kernels():
    return [k for k in native.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"]


@functools.cache
def subjects():
    """Each operator at each opset that changed it, as far as onnxruntime has a kernel or body."""
    newest = max(k.version_range[0] for k in kernels() if not k.domain)
    standard = {
        (each.domain, each.name, max(each.since_version, 1 if each.domain else 7))
        for each in defs.get_all_schemas_with_history()
        if each.domain in ("", "ai.onnx.ml") and each.since_version <= newest
        if not each.deprecated and each.name not in node_recipes.TESTED_ELSEWHERE
    }
    return sorted(standard | {(each.domain, each.name, 1) for each in SCHEMAS.values()})


class Draw:
    """The choices that make one node. `shape` is that of its first input, unless it says not."""

    def __init__(self, *key, large=False):
        self.large = large
        self.rng = np.random.default_rng(zlib.crc32(repr(key).encode()))
        self.shape = self.sizes(self.int(1, 4))
        self.rank = len(self.shape)

    def int(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def ints(self, low, high, *shape):
        return self.rng.integers(low, high + 1, shape)

    def sizes(self, count, low=1, high=5):
        return self.int(low, high, count)

    def reals(self, *shape):
        return self.rng.standard_normal(shape) * 2

    def positive(self, *shape):
        return self.rng.uniform(0.1, 2, shape)

    def of(self, *options):
        return options[self.int(0, len(options) - 1)]

    def maybe(self, item):
        return self.of(item, None)

    def axis(self, rank=None):
        rank = rank or self.rank
        return self.int(0, rank - 1) - rank * self.int(0, 1) * (self.opset >= 11)

    def axes(self, rank=None):
        rank = rank or self.rank
        chosen = self.rng.permutation(rank)[: self.int(1, rank)]
        return [int(at) - rank * self.int(0, 1) * (self.opset >= 11) for at in chosen]

    def smaller(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.of(size, size, 1) for size in shape[self.of(0, self.int(0, len(shape))) :]]


def choose_dtypes(draw, schema):
    """For each type variable a dtype, which is more often one that onnxruntime has a kernel for."""
    offered = [
        k.type_constraints
        for k in kernels()
        if k.op_name == schema.name and k.version_range[0] <= draw.opset <= k.version_range[1]
    ]
    kernel, chosen = draw.of(*offered) if offered and draw.int(0, 5) else {}, {}
    for each in schema.type_constraints:
        allowed = [name for name in DTYPES if type_name(name) in each.allowed_type_strs]
        likely = [n for n in allowed if type_name(n) in kernel.get(each.type_param_str, ())]
        if draw.large:
            likely = [name for name in likely if name[-5:] in ("int32", "int64")] or likely
        chosen[each.type_param_str] = draw.of(*(likely or allowed or ["float32"]))
    return chosen | {type_name(name): name for name in DTYPES}


def as_input(item, dtype, large):
    """A recipe's float64 and int64 arrays take the node's dtype. Any other keeps its own.

    If `large`, floats that become integers have more digits than a float of that size holds.
    """
    array = np.asarray(item)
    if array.dtype not in (np.float64, np.int64) or dtype is None:
        return array
    if dtype == "bool":
        return array > 0
    if array.dtype == np.float64 and "int" in dtype and large:
        top = np.iinfo(dtype).max
        array = (np.tanh(abs(array) if dtype[0] == "u" else array) * (top // 2)).astype(dtype) | 1
    elif array.dtype == np.float64 and "int" in dtype:
        array = np.rint(abs(array) * 2 if dtype[0] == "u" else array * 2)
    return np.asarray(array).astype(dtype)


def random_attribute(draw, name, formal):
    if name in node_recipes.CHOICES:
        return draw.of(*node_recipes.CHOICES[name])
    if name in ("axis", "axes"):
        return getattr(draw, name)()
    if formal.type == formal.type.FLOAT:
        return draw.positive().item()
    return draw.int(0, 1) if formal.type == formal.type.INT else None


def random_model(domain, name, version, seed, large=False):
    """A model of one node and its feeds. Inputs are constants or not, with fixed sizes or not."""
    draw = Draw(name, version, seed, large=large)
    draw.opset = version
    own = SCHEMAS.get(f"{domain}.{name}".lstrip("."))
    schema = own or defs.get_schema(name, version, domain)
    draw.dtypes = {"T": draw.of("float32", "float32", "float16")}
    if own is None:
        draw.dtypes = choose_dtypes(draw, schema)
    recipe = RECIPES.get(f"{domain}.{name}") or RECIPES.get(name, node_recipes.pointwise)
    given, named = recipe(draw, schema)
    count = named.pop("outputs", draw.int(max(schema.min_output, 1), min(schema.max_output, 4)))
    formals = [*schema.inputs, *schema.inputs[-1:] * (len(given) - len(schema.inputs))]
    given = [*given, *(named.get(formal.name) for formal in formals[len(given) :])]
    while given and (given[-1] is None or len(given) > schema.max_input):
        given.pop()
    attributes = {}
    for key, formal in sorted(schema.attributes.items()):
        value = named.get(key)
        if key not in named and own is None and (formal.required or draw.int(0, 1)):
            value = random_attribute(draw, key, formal)
        if value is not None:
            attributes[key] = value.tolist() if isinstance(value, np.ndarray) else value
    graph, feeds = onnx.GraphProto(name=name), {}
    names = ["" if item is None else f"x{at}" for at, item in enumerate(given)]
    for label, item, formal in zip(names, given, formals, strict=False):
        if not label:
            continue
        keeps = own is not None and np.asarray(item).dtype == np.int64
        array = as_input(item, None if keeps else draw.dtypes.get(formal.type_str), large)
        if "int4" in array.dtype.name or (
            feeds and (formal.name in ("axes", "axis") or array.ndim == 0 or draw.int(0, 2))
        ):
            graph.initializer.append(numpy_helper.from_array(array, label))
            continue
        feeds[label], shape = array, list(array.shape)
        if label == "x0" and array.ndim > 1 and name not in node_recipes.FIXED_SIZES:
            shape[0] = draw.of(shape[0], "n")
            shape[-1] = draw.of(shape[-1], "m") if own is None and not domain else shape[-1]
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(label, code, shape))
    results = [f"y{at}" for at in range(count)]
    graph.node.append(helper.make_node(name, names, results, domain=domain, **attributes))
    graph.output.extend(onnx.ValueInfoProto(name=result) for result in results)
    opsets = {"": 17, domain: version} if domain or own is None else {"": 17}
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=imports), feeds


def assert_alike(got, expected, tolerance, slack):
    if isinstance(expected, list):
        assert [list(row) for row in got] == [list(row) for row in expected]
        got, expected = ([list(row.values()) for row in rows] for rows in (got, expected))
        got, expected = np.array(got), np.array(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got, expected)
    if expected.dtype.kind == "f":
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        np.testing.assert_allclose(got, expected, rtol=0, atol=max(tolerance, slack) * largest)
    elif slack:
        np.testing.assert_allclose(got.astype(int), expected.astype(int), rtol=0, atol=1)
    else:
        np.testing.assert_array_equal(got, expected)


def compare(subject, seed, device, large=False):
    """Gives "invalid", "departs" or "agrees". A difference or a refusal is raised."""
    model, feeds = random_model(*subject, seed, large)
    (node,) = model.graph.node
    try:
        expected = peer(model).run(None, feeds)
    except Exception:  # onnxruntime's errors share no base.
        return "invalid"
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    arrays = feeds | {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    inputs = [arrays.get(name) for name in node.input]
    departs = node_recipes.DEPARTURES.get(node.op_type)
    if departs is not None and departs(attributes, inputs, subject[2]):
        return "departs"
    try:
        with warnings.catch_warnings(action="ignore"):
            results = tl.compile(model, device=device)(feeds, timeout=60)
        results = results if isinstance(results, tuple) else (results,)
        dtypes = [x.dtype.name for x in (*arrays.values(), *expected) if hasattr(x, "dtype")]
        tolerance = max(TOLERANCES.get(name, 0) for name in dtypes)
        for got, wanted in zip(results, expected, strict=True):
            assert_alike(got, wanted, tolerance, node_recipes.SLACK.get(node.op_type, 0))
    except Exception as error:
        shown = [None if x is None else f"{x.dtype}{list(x.shape)}" for x in inputs]
        error.add_note(f"in {subject}, seed {seed}: {attributes} on {shown}, fed {list(feeds)}")
        raise
    return "agrees"


if __name__ == "__main__":
    tally, valid, failed = Counter(), Counter(), Counter()
    with tl.Device("reference") as reference:
        for subject in (each for each in subjects() if {*each[:2]} & {*(sys.argv[2:] or each)}):
            for seed in range(int(sys.argv[1])):
                try:
                    outcome = compare(subject, seed, reference)
                except Exception as error:
                    outcome = "differs"
                    failed[subject[1]] += 1
                    if failed[subject[1]] <= 3:
                        text = " ".join(repr(error).replace("\\n", " ").split())
                        where = " ".join(getattr(error, "__notes__", [""])[-1].split())
                        print(where[:400], "\n   ", text[:240])
                tally[outcome] += 1
                valid[subject[1]] += outcome != "invalid"
    print(dict(tally), dict(failed))
    print("never valid:", [name for name, count in valid.items() if not count])
