"""Ufuncs and operators, with NumPy's own rules for promotion."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...scheduler.ir.elementwise import ELEMENTWISE
from ...scheduler.ir.program import BOOL, DType, Value
from ..capture.builder import emit, no_contents, refuse, supported
from ..capture.shaping import broadcast, cast, splat, stretch
from ..capture.tracer import HANDLERS, HOST_CALL, Compound, Size, Tracer, lift
from .registry import call, implements, title

_ON_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}
_KEEP_WHOLE_NUMBERS = ("floor", "ceil", "trunc", "absolute")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_METHODS: dict[tuple[str, str], Any] = {
    ("add", "reduce"): np.sum,
    ("multiply", "reduce"): np.prod,
    ("maximum", "reduce"): np.max,
    ("minimum", "reduce"): np.min,
    ("logical_and", "reduce"): np.all,
    ("logical_or", "reduce"): np.any,
    ("add", "accumulate"): np.cumsum,
    ("multiply", "accumulate"): np.cumprod,
    ("maximum", "accumulate"): np.maximum.accumulate,
    ("minimum", "accumulate"): np.minimum.accumulate,
}


def _truth(x: Tracer) -> Any:
    return x.astype(bool)


def _ignoring_nan(choose: Any) -> Callable[..., Any]:
    return lambda x, y: np.where(x != x, y, np.where(y != y, x, choose(x, y)))


def _log_add_exp(x: Any, y: Any) -> Any:
    return np.where(x == y, x + math.log(2), np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))))


COMPOSITES: dict[str, Callable[..., Any]] = {
    "greater": lambda x, y: y < x,
    "greater_equal": lambda x, y: y <= x,
    "positive": np.copy,
    "conjugate": np.copy,
    "fabs": np.absolute,
    "square": lambda x: x * x,
    "reciprocal": lambda x: (1 / x).astype(x.dtype),
    "float_power": np.power,
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x) ^ _truth(y),
    "logical_not": lambda x: ~_truth(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "fmax": _ignoring_nan(np.maximum),
    "fmin": _ignoring_nan(np.minimum),
    "logaddexp": _log_add_exp,
    "heaviside": lambda x, y: np.where(x == 0, y, np.maximum(np.sign(x), 0)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "degrees": lambda x: x * (180 / math.pi),
    "expit": lambda x: 1 / (1 + np.exp(-x)),
}
"""Ufuncs written with others. Their operands arrive promoted."""


def promotion_key(item: Any) -> Any:
    """A dtype, or `int` or `float` for what stands for a Python number."""
    if type(item) in (int, float):
        return type(item)
    if isinstance(item, Size):
        return int
    tracer = lift(item)
    return (float if tracer.dtype.kind == "f" else int) if tracer.weak else tracer.dtype


def promoted(items: Sequence[Any]) -> DType:
    keys = [promotion_key(item) for item in items]
    return np.result_type(
        *(key() if key in (int, float) and isinstance(key, type) else key for key in keys)
    )


def convert(item: Any, dtype: DType) -> Value:
    if type(item) not in (int, float, bool):
        return cast(lift(item).value, dtype)
    try:
        with np.errstate(over="ignore"):
            return splat((), item, dtype)
    except (OverflowError, ValueError) as error:
        raise refuse(str(error)) from None


def pointwise(name: str, *operands: Any) -> Tracer:
    """The primitive operation `name`, on operands of one dtype."""
    return Tracer(emit(name, broadcast([lift(operand).value for operand in operands])))


def _is_complex(item: Any) -> bool:
    typed = isinstance(item, np.ndarray | np.generic) and item.dtype.kind == "c"
    return typed or isinstance(item, Compound | complex)


@implements("operator")
def operate(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    if any(operand is None or isinstance(operand, str) for operand in operands):
        return NotImplemented
    if any(map(_is_complex, operands)):
        return HANDLERS[complex](ufunc, operands)
    result = apply(ufunc, "__call__", operands, {})
    python = all(
        isinstance(promotion_key(x), type) for x in operands if not isinstance(x, np.ndarray)
    )
    plain = not any(isinstance(operand, np.ndarray) for operand in operands)
    result.weak = python and plain and result.dtype != BOOL
    return result


@implements(np.ufunc)
def apply(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if any(map(_is_complex, inputs)) and method == "__call__" and not options:
        return HANDLERS[complex](ufunc, inputs)
    options = dict(options)
    (out,) = options.pop("out", (None,))[:1]
    if out is not None and not isinstance(out, Tracer):
        raise no_contents(
            "a plain array cannot take traced values in place. Write `a = a + x` for `a += x`, or "
            "make it with `tl.full` or `tl.asarray`"
        )
    if (ufunc.__name__, method) in _METHODS:
        result = call(_METHODS[ufunc.__name__, method], inputs, {"axis": 0, **options})
    elif method == "outer" and not options:
        left, right = map(copy, inputs)
        result = ufunc(left.reshape((*left.shape, *[1] * right.ndim)), right)
    elif method == "at":
        return HANDLERS["at"](ufunc, *inputs)
    elif method != "__call__":
        raise refuse(f"{title(ufunc)}.{method} is not supported on traced values")
    elif ufunc in HANDLERS:
        result = call(ufunc, inputs, options)
    else:
        result = _call(ufunc, inputs, options)
    if out is None:
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise refuse(f"cannot write the {result.dtype} result of {title(ufunc)} into {out.dtype}")
    out.assign(stretch(cast(result.value, out.dtype), out.value.shape))
    return out


def _call(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    name, dtype = ufunc.__name__, options.pop("dtype", None)
    if options or not (name in ELEMENTWISE or name in COMPOSITES):
        detail = f" with `{next(iter(options))}=`" if options else ""
        raise refuse(f"{title(ufunc)}{detail} is not supported on traced values; use {HOST_CALL}")
    inputs = [item if type(item) in (int, float) else lift(item) for item in inputs]
    keys = [promotion_key(item) for item in inputs]
    if name in _COMPARISONS and any(key is int for key in keys):
        # An int is compared exactly, even if the array's dtype cannot hold it.
        keys = [
            _holder(item, keys) if key is int else key
            for item, key in zip(inputs, keys, strict=True)
        ]
    try:
        signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
        *dtypes, _ = map(supported, ufunc.resolve_dtypes((*keys, None), **signature))  # type: ignore[arg-type]
    except TypeError as error:
        raise refuse(str(error)) from None
    operands = [Tracer(convert(item, each)) for item, each in zip(inputs, dtypes, strict=True)]
    if name in COMPOSITES:
        return COMPOSITES[name](*operands)
    if name in _COMPARISONS and dtypes[0] != dtypes[1]:
        return _compare_mixed(name, operands)
    if (
        dtypes[0].kind != "f"
        and name in _KEEP_WHOLE_NUMBERS
        and dtypes[0].kind not in ELEMENTWISE[name].kinds
    ):
        name = "clone"
    return pointwise(_ON_BOOLS.get(name, name) if dtypes[0] == BOOL else name, *operands)


def _holder(item: Any, keys: Sequence[Any]) -> Any:
    others = [key for key in keys if isinstance(key, np.dtype)]
    if not others or others[0].kind not in "iu":
        return int if others else np.dtype(np.int64)
    limits = np.iinfo(others[0])
    if isinstance(item, int) and limits.min <= item <= limits.max:
        return int
    return np.dtype(np.float64 if isinstance(item, int) and abs(item) >= 2**63 else np.int64)


def _compare_mixed(name: str, operands: Sequence[Tracer]) -> Any:
    """Compare int64 with uint64, which no dtype holds both of."""
    signed = 0 if operands[0].dtype.kind == "i" else 1
    if_negative = getattr(np, name)(*((-1, 0) if signed == 0 else (0, -1)))
    unsigned = pointwise(name, *(operand.astype(np.uint64) for operand in operands))
    return np.where(np.less(operands[signed], 0), if_negative, unsigned)


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Tracer:
    tracer = lift(x)
    if not copy and tracer.dtype == dtype and not tracer.weak:
        return tracer
    return Tracer(cast(tracer.value, supported(dtype)))


@implements(np.copy)
def copy(a: Any, order: str = "K", subok: bool = False) -> Tracer:
    return Tracer(emit("clone", [lift(a).value]))


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return HANDLERS[np.nonzero](condition)
    x, y = (item if type(item) in (int, float) else lift(item) for item in (x, y))
    dtype = promoted([x, y])
    return Tracer(
        emit("where", broadcast([convert(condition, BOOL), convert(x, dtype), convert(y, dtype)]))
    )


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = [each for each in (a_min, a_max, min, max) if each is not None]
    result = lift(a).astype(promoted([copy(a), *bounds]))
    for bound, limit in (
        (min if a_min is None else a_min, np.maximum),
        (max if a_max is None else a_max, np.minimum),
    ):
        if type(bound) is int and result.dtype.kind in "iu":
            bound = sorted((np.iinfo(result.dtype).min, bound, np.iinfo(result.dtype).max))[1]
        result = result if bound is None else limit(result, bound)
    return result


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    x, scale = lift(a), 10.0 ** abs(decimals)
    x = x.astype(np.float16) if x.dtype == BOOL else x
    if x.dtype.kind != "f" and decimals >= 0:
        return copy(x)
    return (
        np.rint(x * scale) / scale if decimals > 0 else (np.rint(x / scale) * scale).astype(x.dtype)
    )


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return copy(x)
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return where(x != x, nan, where(x == np.inf, high, where(x == -np.inf, low, x))).astype(x.dtype)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    a, b = lift(a) * 1.0, lift(b) * 1.0
    return ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)


@implements(np.result_type)
def result_type(*items: Any) -> DType:
    return promoted([np.zeros((), i) if isinstance(i, np.dtype | type | str) else i for i in items])
