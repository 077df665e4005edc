"""Builds small ONNX models, and compares Timelane with onnxruntime on any."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import timelane as tl


def parse(text, opset=21, **weights):
    """A model from ONNX's text syntax. Its functions may be in the domain "local"."""
    others = '"local" : 1, "com.microsoft" : 1, "ai.onnx.ml" : 3'
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, {others}]>{text}')
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def single(operator, *inputs, opset=21, outputs=1, varying=(), **attributes):
    """A model of one node, and what to feed it.

    The first input is fed, with the axes in `varying` left open. The others are constants.
    """
    names = ["" if item is None else f"x{number}" for number, item in enumerate(inputs)]
    results = [f"y{number}" for number in range(outputs)]
    shape = [f"n{at}" if at in varying else size for at, size in enumerate(inputs[0].shape)]
    code = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)],
        operator,
        [helper.make_tensor_value_info("x0", code, shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [
            numpy_helper.from_array(np.asarray(item), name)
            for item, name in zip(inputs[1:], names[1:], strict=True)
            if name
        ],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return model, {"x0": inputs[0]}


def peer(source):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(data, options)


def assert_matches(source, *calls, device=None, tolerance=1e-5):
    """Each call gives what onnxruntime gives, to within `tolerance` of the largest element."""
    module, session = tl.compile(source, device=device), peer(source)
    for feeds in calls:
        results = module(feeds, timeout=300)
        results = results if isinstance(results, tuple) else (results,)
        for got, expected in zip(results, session.run(None, feeds), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest)
            else:
                np.testing.assert_array_equal(got, expected)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
