"""Runs the onnx package's own node cases.

`python tests/support/node_cases.py` runs them all and rewrites the table in docs/onnx.md.
"""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import timelane as tl
from timelane.frontends.onnx_import.fallback import fallback_operators
from timelane.scheduler.ir import DTYPE_NAMES

DOCUMENT = Path(__file__).parents[2] / "docs" / "onnx.md"
BOUND = ("axes", "axis")
"""Inputs of these names fix a rank or an axis, so they are made constants."""
RANDOM = ("Bernoulli", "RandomUniformLike")
"""Only the types of what these give can be compared."""


def _is_plain(info):
    code = info.type.tensor_type.elem_type
    return bool(code) and helper.tensor_dtype_to_np_dtype(code) in DTYPE_NAMES


@functools.cache
def eligible_cases():
    """Those in the default domain whose inputs and outputs are bool, integer or float tensors."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if all(map(_is_plain, (*case.model.graph.input, *case.model.graph.output)))
        and all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
    ]


def _array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def run_case(case, device):
    """Gives "native" or "fallback", or raises: a `tl.Error` if Timelane refuses the case."""
    ((inputs, outputs),) = case.data_sets
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {info.name: _array(item) for info, item in zip(model.graph.input, inputs, strict=True)}
    for name in feeds.keys() & BOUND:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    with warnings.catch_warnings(action="ignore"):
        module = tl.compile(model, device=device)
        results = module(feeds, timeout=60)
    results = results if isinstance(results, tuple) else (results,)
    for got, expected in zip(results, map(_array, outputs), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if not any(node.op_type in RANDOM for node in model.graph.node):
            exact = expected.dtype.kind != "f"
            tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": case.rtol, "atol": case.atol}
            np.testing.assert_allclose(got, expected, **tolerance)
    return "fallback" if fallback_operators(module._compiled.source) else "native"


def outcome(case, device):
    try:
        return run_case(case, device)
    except tl.Error:
        return "refused"
