"""The module in tests/runtime/format/version1.tlm, and what it must give.

`python tests/helpers/saved.py FILE` saves it. Each version of the format keeps the file that it was
released with, so never write over one: a change that needs that needs a new version.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import scipy.special
from onnx import parser

import timelane as tl
from timelane.scheduler.ir.program import walk

VERSION1 = Path(__file__).parents[1] / "runtime" / "format" / "version1.tlm"
WEIGHT = (np.arange(24, dtype="float32").reshape(4, 6) % 7 - 3) / 4
ROWS = tl.Spec(("rows", 4), "float32")
HEAD = '<ir_version: 10, opset_import: ["" : 21]>'
ONNX = {
    "determinant": "g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }",
    "pool": """g (float[1, 1, n] x) => (float[1, 1, m] y) {
        y = MaxPool <kernel_shape = [2], strides = [2]> (x) }""",
    "nonzero": "g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }",
}
ORACLES = {
    "determinant": np.linalg.det,
    "pool": lambda x: x.reshape(1, 1, -1, 2).max(-1),
    "nonzero": lambda x: np.array(np.nonzero(x)),
}
FLOATS = (
    *(np.abs, np.negative, np.sign, np.floor, np.ceil, np.rint, np.trunc, np.sqrt, np.exp, np.log),
    *(np.expm1, np.log1p, np.log2, np.log10, np.exp2, np.cbrt, np.sin, np.cos, np.tan, np.tanh),
    *(np.sinh, np.cosh, np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arctanh, np.isnan),
    *(np.isinf, np.signbit, scipy.special.erf, lambda x: np.arccosh(x + 1)),
)
PAIRS = (
    *(np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.fmod),
    *(np.power, np.maximum, np.minimum, np.arctan2, np.copysign, np.hypot, np.nextafter),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
)
BITS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift)


def functions(inner):
    """Name -> (function, specs), with fresh state. `inner` has a callable for each of `ONNX`."""
    total, history = tl.State(np.ones(6, "float32")), tl.State(np.zeros((3, 6), "float32"))

    def step(x, slot):
        y = np.tanh(x @ WEIGHT).sum(0)
        y = tl.cond(y[0] > 0, lambda v: v * 2, lambda v: v - 1, y)
        total.set(total.get() + y)
        rows = history.get()
        rows[slot] = y
        history.set(rows)
        return {"total": total.get(), "history": rows}

    def loops(x):
        halved = tl.while_loop(lambda v: np.abs(v).sum() > 1, lambda v: v / 2, x)
        last, sums = tl.scan(lambda c, row: (c + row, c * row), np.zeros(4, "float32"), x)
        return halved, last, sums

    def arrange(x):
        joined = np.concatenate([x[::-1, 1:].T, x.reshape(4, -1)])
        order = np.argsort(x, 1)
        picked = np.where(order > 1, tl.asarray(WEIGHT[0])[order], x.shape[0])
        return joined, np.cumsum(x, 0), picked, tl.arange(x.shape[0]), x.max(1)

    def arithmetic(x, k):
        floats = [f(x) for f in FLOATS] + [f(x, x[::-1]) for f in PAIRS]
        integers = [*(f(k, k[::-1]) for f in BITS), ~k]
        return np.stack([each.astype("float64") for each in floats]), np.stack(integers)

    def models(x):
        flat = x.reshape(-1)
        pooled = inner["pool"](flat[None, None])
        return inner["determinant"](x.reshape(-1, 2, 2)), pooled, inner["nonzero"](flat)

    return {
        "step": (step, [ROWS, tl.Spec((), "int64")]),
        "loops": (loops, [ROWS]),
        "arrange": (arrange, [ROWS]),
        "arithmetic": (arithmetic, [tl.Spec(2, "float64"), tl.Spec(2, "uint8")]),
        "models": (models, [ROWS]),
    }


def calls():
    x = np.array([[1, -2, 0, 3], [0.5, 4, -1, 2], [2, 0, 1, -3]], "float32")
    return [
        ("step", (x, np.array(1))),
        ("step", (-x[:2], np.array(2))),
        ("loops", (x,)),
        ("arrange", (x,)),
        ("arithmetic", (np.array([0.25, 0.625]), np.array([3, 5], "uint8"))),
        ("models", (x,)),
    ]


def check(module):
    """A fresh `module` gives what the same functions give as plain NumPy."""
    plain = functions(ORACLES)
    for name, args in calls():
        expected = plain[name][0](*args)
        expected = expected.values() if isinstance(expected, dict) else expected
        for got, wanted in zip(module(*args, function=name), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)


def build(device):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        inner = {
            name: tl.compile(parser.parse_model(HEAD + text), device=device)
            for name, text in ONNX.items()
        }
        return tl.compile(functions(inner), device=device)


if __name__ == "__main__":
    module = build(tl.Device("reference"))
    for function in module.loaded.compiled.artifacts.source.functions.values():
        for op in walk(function.body):
            op.location = op.location.replace(f"{Path(__file__).parent}/", "")
    module.save(sys.argv[1])
