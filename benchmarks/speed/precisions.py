"""The contenders that compute in less than float32, and the table of their speeds and errors."""

import math
import statistics
from pathlib import Path

import numpy as np

import timelane as tl

from .contest import OURS, Result
from .peers import WORK, onnxruntime_peers, openvino_peers

LEVELS = ("high", "medium", "low")
OPENVINO, DYNAMIC = "OpenVINO's default", "onnxruntime's int8"


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def error_of(outputs, exact):
    """Relative, in the 2-norm. NaN if even the shape is another."""
    result, exact = first(outputs), first(exact).astype("f8")
    is_alike = result.shape == exact.shape
    return np.linalg.norm(result - exact) / np.linalg.norm(exact) if is_alike else math.nan


def dynamic_int8(path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    WORK.mkdir(parents=True, exist_ok=True)
    if not (quantised := WORK / f"{Path(path).stem}-int8.onnx").exists():
        quantize_dynamic(path, quantised, ["MatMul"], weight_type=QuantType.QInt8)
    return quantised


async def narrow_contenders(module, path, feed, is_transformer):
    """For each kind, its set-ups by name; and each kind's error.

    A level that gives the very bits of the one above it runs the same code, and shares its name.
    """
    exact = await module.invoke(feed)
    kinds, errors, last = {}, {}, ({OURS: module.invoke}, exact)
    for level in LEVELS:
        outputs = await (invoke := tl.compile(path, precision=level).invoke)(feed)
        if not np.array_equal(first(outputs), first(last[1])):
            last = {f"{OURS}, {level}": invoke}, outputs
        kinds[level], errors[level] = last[0], error_of(outputs, exact)
    kinds[OPENVINO] = openvino_peers(path, feed, is_float32=False)
    if is_transformer:
        kinds[DYNAMIC] = onnxruntime_peers(dynamic_int8(path), label=DYNAMIC)
    kinds = {kind: setups for kind, setups in kinds.items() if setups}
    for kind in kinds.keys() - errors.keys():
        for serve in kinds[kind].values():
            errors[kind] = error_of(await serve(feed), exact)
    return kinds, errors


def ratio(result: Result, kind: str) -> float:
    """As a multiple of the best float32 peer's speed."""
    return result.median(result.best_peer) / result.median(result.narrow[kind])


def cell(result: Result, kind: str) -> str:
    if kind not in result.narrow:
        return ""
    error = result.errors[kind]
    return f"{ratio(result, kind):.2f}x, {'another shape' if math.isnan(error) else f'{error:.0e}'}"


def mean(results, figure) -> str:
    figures = [figure(each) for each in results]
    return f"{statistics.geometric_mean(figures):.2f}x" if figures else ""
