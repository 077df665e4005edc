"""Times single operations on awkward sizes, layouts and dtypes, to find the next cliff.

python benchmarks/ops.py [WORD ...] [--fixed] [--growth]

Each row is Timelane's time over that of the faster of onnxruntime and NumPy, from turns in the same
run. Words select the rows whose names hold them. It exits with 1 if a row whose peer takes more
than 50 µs is more than twice as slow. --growth also times each row with its longest axis cut to a
tenth, and shows how many times as much Timelane's time grows from there as the peer's does.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import scipy.special
from onnx import helper, numpy_helper

import timelane as tl

CLIFF = 2.0
LEAST_SECONDS = 50e-6
TURNS, TURN_SECONDS = 3, 0.015
BLAS_REST = 0.15
"""After a matmul, NumPy's threads spin for a while and take a core from whatever runs next."""
random = np.random.default_rng(0)


class Case(NamedTuple):
    """Timelane compiles the `node` if there is no `function`. Every size of an input is named."""

    name: str
    inputs: list
    function: Callable | None
    node: tuple | None
    """An ONNX operator, its constant inputs and its attributes."""
    fixed: Container[int] = ()
    """The axes whose sizes are numbers after all."""


def array(*shape, dtype="float32"):
    return (random.standard_normal(shape, "float32") * 40).astype(dtype)


def show(*arrays):
    return " by ".join(f"{each.dtype}[{'x'.join(map(str, each.shape))}]" for each in arrays)


def convolutions():
    for shape, features, side, stride, groups, dilation in [
        ((1, 72, 57, 57), 72, (3, 3), 1, 72, 1),
        ((1, 240, 29, 29), 240, (5, 5), 2, 240, 1),
        ((2, 96, 28, 28), 96, (7, 7), 1, 96, 2),
        ((1, 3, 300, 301), 3, (5, 5), 1, 3, 1),
        ((1, 144, 1001), 144, (31,), 1, 144, 1),
        ((1, 128, 28, 28), 128, (3, 3), 1, 32, 1),
        ((1, 168, 15, 15), 168, (3, 3), 2, 7, 1),
        ((1, 3, 225, 225), 24, (3, 3), 2, 1, 1),
        ((1, 1, 160, 161), 10, (5, 5), 1, 1, 1),
        ((1, 1, 16000), 100, (10,), 5, 1, 1),
        ((1, 58, 29, 29), 58, (1, 1), 1, 1, 1),
        ((1, 35, 41, 41), 19, (3, 3), 1, 1, 3),
        ((1, 32, 100, 100), 1, (3, 3), 1, 1, 1),
        ((1, 12, 9, 20, 20), 20, (3, 3, 3), 1, 1, 1),
        ((4, 400, 7, 7), 400, (3, 3), 1, 400, 1),
        ((1, 32, 112, 112), 64, (3, 3), 2, 32, 1),
        ((1, 16, 90, 91), 16, (1, 7), 1, 1, 1),
        ((1, 64, 56, 56), 64, (3, 3), 1, 1, 1),
        ((1, 512, 14, 14), 200, (1, 1), 1, 1, 1),
        ((1, 3, 224, 224), 96, (4, 4), 4, 1, 1),
    ]:
        x, weight = array(*shape), array(features, shape[1] // groups, *side) / 400
        attributes = {"group": groups, "pads": [n // 2 * dilation for n in side] * 2}
        attributes |= {"strides": [stride] * len(side), "dilations": [dilation] * len(side)}
        name = f"conv {show(x, weight)}, stride {stride}, dilation {dilation}"
        yield Case(name, [x], None, ("Conv", [weight], attributes), (1,))
    x, weight = array(1, 24, 60, 81), array(24, 20, 4, 4) / 400
    node = "ConvTranspose", [weight], {"strides": [2, 2], "pads": [1] * 4}
    yield Case(f"conv, transposed, {show(x, weight)}", [x], None, node, (1,))


def pools():
    for operator, shape, side, stride in [
        ("MaxPool", (1, 64, 113, 113), 3, 2),
        ("MaxPool", (1, 250, 20, 20), 9, 1),
        ("MaxPool", (1, 3, 480, 641), 2, 2),
        ("AveragePool", (2, 100, 35, 35), 3, 1),
        ("AveragePool", (1, 128, 56, 56), 2, 2),
    ]:
        x = array(*shape)
        attributes = {"kernel_shape": [side] * 2, "strides": [stride] * 2}
        node = operator, [], attributes | {"pads": [(side - 1) // 2] * 4}
        yield Case(f"pool, {operator} {side}, stride {stride}, {show(x)}", [x], None, node, (1,))
    for x in (array(2, 120, 57, 57), array(8, 2000, 7, 7)):
        yield Case(f"pool, global, {show(x)}", [x], None, ("GlobalAveragePool", [], {}), (1,))
    for mode in ("nearest", "linear"):
        for x in (array(1, 40, 45, 61), array(1, 3, 240, 321)):
            scales = [np.empty(0, "float32"), np.array([1, 1, 2, 2], "float32")]
            node = "Resize", scales, {"mode": mode}
            yield Case(f"resize, {mode}, {show(x)}", [x], None, node, (1,))


def matmuls():
    for left, right, dtype in [
        ((2001,), (2001, 1999), "float32"),
        ((2001, 1999), (1999,), "float32"),
        ((1, 2001), (2001, 1999), "float32"),
        ((2001, 1999), (1999, 1), "float32"),
        ((3, 1000), (1000, 1001), "float32"),
        ((1001, 1000), (1000, 3), "float32"),
        ((513, 511), (511, 515), "float32"),
        ((300, 301), (301, 299), "float64"),
        ((100, 101), (101, 99), "int32"),
        ((500, 9, 17), (500, 17, 9), "float32"),
        ((7, 100_000), (100_000, 5), "float32"),
        ((4_000_001,), (4_000_001,), "float32"),
        ((200_000, 3), (3, 3), "float32"),
        ((20_000, 4, 4), (20_000, 4, 4), "float64"),
        ((1500, 1), (1, 1501), "float32"),
        ((64, 1, 300), (64, 300, 65), "float32"),
    ]:
        pair = [array(*left, dtype=dtype), array(*right, dtype=dtype)]
        yield Case(f"matmul {show(*pair)}", pair, np.matmul, ("MatMul", [], {}))
    x = array(700, 301)
    yield Case(f"matmul x.T @ x, {show(x)}", [x], lambda x: x.T @ x[::-1], None)
    yield Case(f"matmul x @ x.T, {show(x)}", [x], lambda x: x @ x[::-1].T, None)


def reductions():
    for name, shape, axis, dtype in [
        ("sum", (3001, 1001), 0, "float32"),
        ("sum", (3001, 1001), 1, "float32"),
        ("sum", (500_000, 3), 0, "float32"),
        ("sum", (500_000, 3), 1, "float32"),
        ("sum", (50, 301, 70), 1, "float64"),
        ("max", (3001, 1001), 0, "float32"),
        ("max", (100_000, 10), 1, "float32"),
        ("max", (2001, 1001), 1, "uint8"),
        ("min", (1001, 2001), 0, "int8"),
        ("mean", (40_000, 25), 1, "float32"),
        ("mean", (3000, 20, 17), 1, "float32"),
        ("sum", (2000, 300, 2), 1, "int64"),
    ]:
        x, reduce = array(*shape, dtype=dtype), getattr(np, name)
        node = f"Reduce{name.title()}", [np.array([axis])], {"keepdims": 0}
        yield Case(f"reduce, {name} {axis}, {show(x)}", [x], along(reduce, axis), node)
    x = array(1001, 1001)
    for axis in (0, 1):
        node = "ArgMax", [], {"axis": axis, "keepdims": 0}
        yield Case(f"reduce, argmax {axis}, {show(x)}", [x], along(np.argmax, axis), node)
        yield Case(f"reduce, softmax {axis}, {show(x)}", [x], None, ("Softmax", [], {"axis": axis}))
        node = "CumSum", [np.array(axis)], {}
        yield Case(f"scan, cumsum {axis}, {show(x)}", [x], along(np.cumsum, axis), node)
    x = array(100_000, 5) / 40
    yield Case(f"reduce, softmax 1, {show(x)}", [x], None, ("Softmax", [], {"axis": 1}))
    yield Case(f"reduce, argmin 1, {show(x)}", [x], along(np.argmin, 1), None)
    yield Case(f"scan, cumsum 1, {show(x)}", [x], along(np.cumsum, 1), None)
    x = array(2001, 1001) > 150
    yield Case(f"reduce, any 0, {show(x)}", [x], along(np.any, 0), None)
    yield Case(f"reduce, count 1, {show(x)}", [x], along(np.count_nonzero, 1), None)
    x = array(2, 32, 101, 99)
    node = "InstanceNormalization", [array(32), array(32)], {}
    yield Case(f"reduce, instance norm, {show(x)}", [x], None, node, (1,))


def along(function, axis):
    return lambda x: function(x, axis)


def movements():
    for shape, order, dtype in [
        ((1001, 1003), (1, 0), "float32"),
        ((1024, 1024), (1, 0), "float64"),
        ((1001, 1003), (1, 0), "uint8"),
        ((480, 641, 3), (2, 0, 1), "float32"),
        ((3, 480, 641), (1, 2, 0), "float32"),
        ((4, 197, 12, 33), (0, 2, 1, 3), "float32"),
        ((70, 81, 90), (2, 1, 0), "float32"),
        ((720, 1281, 3), (2, 0, 1), "uint8"),
        ((1001, 1003), (1, 0), "float16"),
        ((30, 2, 2, 90, 91), (0, 3, 1, 4, 2), "float32"),
        ((20_000, 7, 6), (0, 2, 1), "float32"),
    ]:
        x, node = array(*shape, dtype=dtype), ("Transpose", [], {"perm": order})
        yield Case(f"transpose {order}, {show(x)}", [x], along(transposed, order), node)
    for shape, axis, count in [
        ((30_000, 65), 0, 9000),
        ((301, 2000), 1, 999),
        ((10**6,), 0, 10**5),
        ((100_000, 3), 0, 200_000),
        ((200_000, 6), 1, 2),
    ]:
        inputs = [array(*shape), random.integers(0, shape[axis], count)]
        node = "Gather", [], {"axis": axis}
        yield Case(f"gather {axis}, {show(*inputs)}", inputs, taking(axis), node)
    for shapes, axis in [
        ([(3, 1000, 65), (3, 1, 65)], 1),
        ([(3001, 37), (3001, 5), (3001, 100)], 1),
        ([(200_000, 1), (200_000, 2)], 1),
    ]:
        inputs, node = [array(*shape) for shape in shapes], ("Concat", [], {"axis": axis})
        yield Case(f"concat {axis}, {show(*inputs)}", inputs, joining(axis), node)
    x = array(720, 1281, 3)
    for name, function in {
        "every other pixel": lambda x: x[::2, ::2].copy(),
        "mirror": lambda x: x[:, ::-1].copy(),
        "pad": lambda x: np.pad(x, [(2, 2), (3, 3), (0, 0)]),
    }.items():
        yield Case(f"copy, {name}, {show(x)}", [x], function, None)


def elementwise():
    x, y = array(500, 1001) / 40, abs(array(500, 1001)) / 40
    for function, inputs in [
        (np.exp, [x.astype("float64")]),
        (np.log, [y.astype("float64")]),
        (np.tanh, [x.astype("float64")]),
        (np.log10, [y]),
        (np.power, [y, x]),
        (np.arctan2, [x, y]),
        (np.maximum, [array(2001, 1001, dtype="uint8")] * 2),
        (np.subtract, [array(300_000, 3), array(3)]),
    ]:
        yield Case(f"elementwise, {function.__name__}, {show(*inputs)}", inputs, function, None)


def transposed(x, order):
    return x.transpose(order).copy()


def taking(axis):
    return lambda x, indices: np.take(x, indices, axis)


def joining(axis):
    return lambda *pieces: np.concatenate(pieces, axis)


def sorts():
    for function, shape, dtype in [
        (np.sort, (1_000_001,), "float32"),
        (np.sort, (500_001,), "float64"),
        (np.sort, (1001, 1001), "int32"),
        (np.sort, (50_000, 9), "float32"),
        (np.argsort, (500_001,), "float32"),
        (np.argsort, (301, 1001), "float64"),
        (np.median, (1_000_001,), "float32"),
        (np.sort, (500_001,), "int16"),
        (np.argsort, (200_001,), "int64"),
        (np.median, (1001, 301), "float64"),
    ]:
        x = array(*shape, dtype=dtype)
        yield Case(f"sort, {function.__name__}, {show(x)}", [x], along(function, -1), None)
    for shape, count in [
        ((1, 50_257), 50),
        ((1, 1_000_001), 10),
        ((1001, 1001), 5),
        ((4, 8400), 300),
    ]:
        x, node = array(*shape), ("TopK", [np.array([count])], {})
        yield Case(f"sort, top {count}, {show(x)}", [x], None, node)


def detections():
    corners, scores = (
        random.random((1, 8400, 2), "float32") * 600,
        random.random((1, 80, 8400), "float32"),
    )
    inputs = [np.concatenate([corners, corners + 50], 2), scores**60]
    for least in (0.9, 0):
        constants = [np.array([100]), np.float32([0.5]), np.float32([least])]
        name = f"suppression of scores over {least}, {show(*inputs)}"
        yield Case(name, inputs, None, ("NonMaxSuppression", constants, {}), (0,))


def ufuncs():
    names = "exp2 expm1 log2 log10 log1p cbrt hypot power sin cos tan sinh cosh arcsin arccos"
    names += " arctan arctan2 arcsinh arccosh arctanh logaddexp fmod remainder floor_divide"
    for ufunc in (getattr(np, name) for name in names.split()):
        for dtype in ("float32", "float64"):
            inputs = [random.uniform(0.1, 0.9, 300_001).astype(dtype) for _ in range(ufunc.nin)]
            inputs[0] += ufunc is np.arccosh
            yield Case(f"ufunc, {ufunc.__name__}, {show(*inputs)}", inputs, ufunc, None)


def everyday():
    line, table = array(500_001) / 40, array(20_001, 16) / 40
    ids, far = random.integers(0, 100_000, 200_000), random.integers(0, 2**50, 200_000)
    square, stack = array(64, 64, dtype="float64"), array(5001, 4, 4, dtype="float64")
    for name, function, inputs in [
        ("isin, near", np.isin, [ids, ids[:5000] + 1]),
        ("isin, far", np.isin, [far, far[:5000]]),
        ("unique", np.unique, [ids]),
        ("bincount", np.bincount, [ids]),
        ("searchsorted", np.searchsorted, [np.sort(line[:5000]), line]),
        ("interp", np.interp, [line, np.sort(line[:500]), line[:500]]),
        ("histogram", lambda x: np.histogram(x, 50)[0], [line]),
        ("nonzero", lambda x: np.flatnonzero(x > 0), [line]),
        ("convolve", lambda x: np.convolve(x, np.ones(5, "float32"), "same"), [line]),
        ("convolve", np.convolve, [line[:100_000], line[:257]]),
        ("gradient", np.gradient, [line]),
        ("percentile", lambda x: np.percentile(x, [25, 75], 0), [table]),
        ("cov", lambda x: np.cov(x, rowvar=False), [table]),
        ("nanstd", lambda x: np.nanstd(x, 0), [table]),
        ("delete", lambda x: np.delete(x, 3, 0), [table]),
        ("roll", lambda x: np.roll(x, 3, 0), [table]),
        ("softmax", lambda x: scipy.special.softmax(x, 1), [table]),
        ("logsumexp", lambda x: scipy.special.logsumexp(x, 1), [table]),
        (
            "einsum",
            lambda u, x: np.einsum("ir,jr,j", u, u, x, optimize=True),
            [table, line[:20_001]],
        ),
        *(("inv", np.linalg.inv, [x]) for x in (square, stack)),
        *(("det", np.linalg.det, [x / 100]) for x in (square, stack)),
        *(("cholesky", np.linalg.cholesky, [x @ x.mT]) for x in (square, stack)),
    ]:
        yield Case(f"everyday, {name}, {show(*inputs)}", inputs, function, None)


FAMILIES = (
    convolutions,
    pools,
    matmuls,
    reductions,
    movements,
    elementwise,
    sorts,
    detections,
    ufuncs,
    everyday,
)


def shapes_of(case):
    """Equal sizes share a name, so that the operation can tell that they fit."""
    return [
        [size if axis in case.fixed else f"n{size}" for axis, size in enumerate(each.shape)]
        for each in case.inputs
    ]


def model_of(case):
    operator, constants, attributes = case.node
    inputs = [
        helper.make_tensor_value_info(f"x{n}", helper.np_dtype_to_tensor_dtype(x.dtype), shape)
        for n, (x, shape) in enumerate(zip(case.inputs, shapes_of(case), strict=True))
    ]
    weights = [numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(constants)]
    outputs = ["y", "indices"] if operator == "TopK" else ["y"]
    names = [each.name for each in (*inputs, *weights)]
    node = helper.make_node(operator, names, outputs, **attributes)
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph([node], operator, inputs, results, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def contenders(case):
    inputs, found = case.inputs, {}
    if case.function is None:
        module = tl.compile(model_of(case))
    else:
        specs = map(tl.Spec, map(tuple, shapes_of(case)), (each.dtype for each in inputs))
        function = case.function
        module = tl.compile(lambda *arrays: function(*arrays), *specs)
        found["NumPy"] = lambda: case.function(*inputs)
    if case.node is not None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model_of(case).SerializeToString(), options)
        feed = {f"x{n}": each for n, each in enumerate(inputs)}
        found["onnxruntime"] = lambda: session.run(None, feed)[0]
    return {"timelane": lambda: module(*inputs)} | found


def tenth(case):
    longest = max(size for each in case.inputs for size in each.shape)

    def cut(x):
        key = (
            np.s_[: n // 10] if n == longest and at not in case.fixed else np.s_[:]
            for at, n in enumerate(x.shape)
        )
        x = x[tuple(key)].copy()
        is_index = "gather" in case.name and x.dtype.kind == "i" and longest in case.inputs[0].shape
        return x // 11 if is_index else x

    return case._replace(inputs=list(map(cut, case.inputs)))


def check(case, runs):
    ours, theirs = runs["timelane"](), list(runs.values())[-1]()
    ours = ours[0] if isinstance(ours, tuple) else ours
    if "argsort" in case.name:  # Equal elements may come in either order.
        ours, theirs = (np.take_along_axis(case.inputs[0], each, -1) for each in (ours, theirs))
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max())


def turn(run):
    times, end = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return times


def seconds(runs, rest):
    times = {name: [] for name in runs}
    for _ in range(TURNS):
        time.sleep(rest)
        turn(runs["timelane"])  # Else the first alone would pay for bringing the inputs into cache.
        for name, run in sorted(runs.items(), key=lambda each: each[0] == "NumPy"):
            times[name] += turn(run)
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--check", action="store_true", help="only compile, and compare answers")
    parser.add_argument("--fixed", action="store_true", help="compile for the inputs' own sizes")
    parser.add_argument("--growth", action="store_true", help="compare with a tenth of the size")
    options, ratios, cliffs = parser.parse_args(), [], 0
    for family in FAMILIES:
        for case in family():
            if options.words and not any(word in case.name for word in options.words):
                continue
            runs = contenders(case._replace(fixed=range(8)) if options.fixed else case)
            check(case, runs)
            if options.check:
                continue
            times = seconds(runs, BLAS_REST if family in (matmuls, everyday) else 0)
            ours, peer = times.pop("timelane"), min(times, key=times.get)
            ratios.append(ours / times[peer])
            cliff = ratios[-1] > CLIFF and times[peer] > LEAST_SECONDS
            cliffs += cliff
            mark = "!" if cliff else " "
            if options.growth:
                small = seconds(contenders(tenth(case)), 0)
                mark += f" grows {ratios[-1] * small[peer] / small['timelane']:5.2f}x"
            print(
                f"{ratios[-1]:5.2f}x{mark} {ours * 1e6:7.0f} µs  {peer:11}  {case.name}", flush=True
            )
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"{len(ratios)} rows, {mean:.2f}x the peer's time on average; {cliffs} over {CLIFF:g}x"
        )
    return cliffs > 0


if __name__ == "__main__":
    sys.exit(main())
