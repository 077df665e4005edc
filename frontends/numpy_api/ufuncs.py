"""Ufuncs, with NumPy's own rules for promotion."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...scheduler.ir.elementwise import ELEMENTWISE
from ...scheduler.ir.program import BOOL, DType, Value
from ..capture.builder import emit, listener, no_contents, refuse, require, supported
from ..capture.shaping import broadcast, cast, splat, stretch
from ..capture.traced import HANDLERS, HOST_CALL, Compound
from ..capture.tracer import Size, Tracer, is_traced, lift
from .checks import narrowed, with_checked_exponent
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
    ("logical_and", "accumulate"): np.logical_and.accumulate,
    ("logical_or", "accumulate"): np.logical_or.accumulate,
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
    "logaddexp2": lambda x, y: _log_add_exp(x * math.log(2), y * math.log(2)) / math.log(2),
    "logit": lambda x: np.where(abs(x - 0.5) < 0.2, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x))),
    "log_expit": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
    "xlogy": lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log(y)),
    "entr": lambda x: np.where(x < 0, -np.inf, np.where(x == 0, 0, -x * np.log(x))),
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
    if not tracer.weak or tracer.dtype == BOOL:
        return tracer.dtype
    return float if tracer.dtype.kind == "f" else int


def promoted(items: Sequence[Any]) -> DType:
    keys = [promotion_key(item) for item in items]
    return np.result_type(
        *(key() if key in (int, float) and isinstance(key, type) else key for key in keys)
    )


def convert(item: Any, dtype: DType) -> Value:
    """`item` as `dtype`. An array wraps round where it does not fit, but a Python int may not."""
    if isinstance(item, list | tuple) and is_traced(item):
        return lift([Tracer(convert(each, dtype)) for each in item]).value
    if type(item) not in (bool, int, float, list, tuple):
        tracer = lift(item)
        if tracer.weak and tracer.dtype.kind == "i" and dtype.kind in "iu":
            tracer = narrowed(tracer, dtype, "this Python integer")
        return cast(tracer.value, dtype)
    try:
        with np.errstate(over="ignore"):
            array = np.array(item, dtype)
    except (OverflowError, ValueError) as error:
        raise refuse(str(error)) from None
    return lift(array).value if array.ndim else splat((), array, dtype)


def as_array(item: Any, dtype: Any = None) -> Tracer:
    """`np.asarray`, of something traced."""
    if isinstance(item, Tracer) and item.is_array and (dtype is None or dtype == item.dtype):
        return item
    array = Tracer(lift(item).value if dtype is None else convert(item, supported(dtype)))
    array.is_scalar = False
    return array


def pointwise(name: str, *operands: Any) -> Tracer:
    """The primitive operation `name`, on operands of one dtype."""
    return Tracer(emit(name, broadcast([lift(operand).value for operand in operands])))


def is_complex(item: Any) -> bool:
    typed = isinstance(item, np.ndarray | np.generic) and item.dtype.kind == "c"
    return typed or isinstance(item, Compound | complex)


@implements(np.ufunc)
def apply(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if any(map(is_complex, inputs)) and method == "__call__" and not options:
        return HANDLERS[complex](ufunc, inputs)
    options = dict(options)
    (out,) = options.pop("out", (None,))[:1]
    if out is not None and not isinstance(out, Tracer):
        raise no_contents(
            "a plain array cannot take traced values in place. Write `a = a + x` for `a += x`, or "
            "make it with `tl.full`; keep one that outlives the call in a `tl.State`"
        )
    # Without `out=`, NumPy leaves the other elements undefined, so they may be the result's too.
    mask = options.pop("where", True) if method == "__call__" else True
    if (ufunc.__name__, method) in _METHODS:
        if method == "accumulate" and options.get("axis", 0) is None:
            require(lift(inputs[0]).ndim - 1, "==", "accumulate needs one axis to go along")
            del options["axis"]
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
        result.is_scalar = True
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise refuse(f"cannot write the {result.dtype} result of {title(ufunc)} into {out.dtype}")
    result = result.astype(out.dtype)
    result = result if mask is True else where(mask, result, out)
    out.assign(stretch(result.value, out.value.shape))
    return out


def _call(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    name, dtype = ufunc.__name__, options.pop("dtype", None)
    if options or not (name in ELEMENTWISE or name in COMPOSITES):
        detail = f" with `{next(iter(options))}=`" if options else ""
        raise refuse(f"{title(ufunc)}{detail} is not supported on traced values; use {HOST_CALL}")
    if (watcher := listener()) is not None and watcher.raises_float_errors():
        raise refuse(
            "a module does not raise for an overflow or a division by zero, as `np.errstate` asks "
            "here. Test the result with `np.isfinite`, and use `np.where` or `tl.cond`"
        )
    inputs = [item if type(item) in (int, float) else lift(item) for item in inputs]
    keys = [promotion_key(item) for item in inputs]
    if name in _COMPARISONS and any(key is int for key in keys):
        if (decided := _compare_out_of_range(ufunc, inputs)) is not None:
            return decided
        if all(key is not float and np.dtype(key).kind != "f" for key in keys):
            keys = [each.dtype if isinstance(each, Tracer) else int for each in inputs]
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
    result = pointwise(_ON_BOOLS.get(name, name) if dtypes[0] == BOOL else name, *operands)
    return with_checked_exponent(result, operands[1]) if name == "power" else result


def _compare_out_of_range(ufunc: np.ufunc, inputs: Sequence[Any]) -> Tracer | None:
    """An int that the other side's dtype cannot hold compares with all its elements as with 0."""
    for number, x in (inputs, inputs[::-1]):
        if type(number) is int and isinstance(x, Tracer) and x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype)
            if not limits.min <= number <= limits.max:
                sign = 1 if number > 0 else -1
                answer = ufunc(*(0 if each is x else sign for each in inputs))
                return Tracer(splat(x.value.shape, answer, BOOL))
    return None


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
    converted = Tracer(cast(tracer.value, supported(dtype)))
    converted.is_scalar = tracer.is_scalar
    return converted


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
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    for bound, limit, end in ((low, np.maximum, "min"), (high, np.minimum, "max")):
        if bound is not None and result.dtype.kind in "iu" and promotion_key(bound) is int:
            bound = _within(bound, getattr(np.iinfo(result.dtype), end))
        result = result if bound is None else limit(result, bound)
    return result


def _within(bound: Any, end: int) -> Any:
    """A Python int beyond the `end` of a dtype's range clips nothing, so it may be that end."""
    if type(bound) is int:
        return min(bound, end) if end > 0 else max(bound, end)
    if abs(end) >= 2**63 - 1:
        return bound
    return Tracer((np.minimum if end > 0 else np.maximum)(bound, end).value, weak=True)


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    x = lift(a)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= sys.float_info.max_10_exp else math.inf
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


implements(np.can_cast)(lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting))
