"""Complex arrays, as pairs of real ones. They exist only inside a traced function."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..capture.builder import refuse
from ..capture.traced import BINARY_OPERATORS, Compound
from ..capture.tracer import lift
from .arranging import full
from .registry import call, implements, title

_LINEAR = {
    *(np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims),
    *(np.flip, np.roll, np.take, np.copy, np.sum, np.mean, np.cumsum, np.diff, np.broadcast_to),
}
"""Functions of one array that treat its two parts alike."""
_ADVICE = "take `np.abs`, `np.angle`, `.real` or `.imag` of it first"


class Complex(Compound):
    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    def examples(self) -> Sequence[Any]:
        array = np.zeros((1,) * self.ndim, self.dtype)
        return (array,) if self.ndim else (array, array[()])

    def describe(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def map(self, change: Callable[[Any], Any]) -> "Complex":
        return Complex(change(self.real), change(self.imag))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _LINEAR:
            return self.map(lambda part: function(part, *args[1:], **kwargs))
        if function in (np.concatenate, np.stack):
            columns = zip(*((z.real, z.imag) for z in map(as_complex, args[0])), strict=True)
            return Complex(*(function(column, *args[1:], **kwargs) for column in columns))
        if function in (np.real, np.imag, np.angle) or function.__module__ == "numpy.fft":
            return call(function, args, kwargs)
        raise refuse(f"{title(function)} does not take a complex traced value; {_ADVICE}")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refuse(f"a complex value cannot leave a traced function, or be stored; {_ADVICE}")

    def __getattr__(self, name: str) -> Any:
        if getattr(np, name, None) in _LINEAR:
            return lambda *args, **kwargs: self.map(lambda x: getattr(x, name)(*args, **kwargs))
        if name in ("shape", "ndim", "size"):
            return getattr(self.real, name)
        if name in ("T", "mT"):
            return self.map(lambda part: getattr(part, name))
        return super().__getattr__(name)

    @property
    def dtype(self) -> Any:
        return np.result_type(self.real.dtype, np.complex64)

    def conj(self) -> "Complex":
        return Complex(self.real.copy(), -self.imag)

    conjugate = conj

    def __getitem__(self, key: Any) -> "Complex":
        return self.map(lambda part: part[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        value = as_complex(value)
        self.real[key], self.imag[key] = value.real, value.imag


def _in_place(ufunc: np.ufunc) -> Callable[[Complex, Any], Any]:
    """As for a real value, `+=` changes an array and replaces a scalar."""

    def method(self: Complex, other: Any) -> Any:
        if not self.ndim:
            return ufunc(self, other)
        self[...] = ufunc(self, other)
        return self

    return method


for _name, _ufunc in BINARY_OPERATORS.items():
    setattr(Complex, f"__i{_name}__", _in_place(_ufunc))


def as_complex(item: Any) -> Complex:
    if isinstance(item, Complex):
        return item
    if isinstance(item, complex | float | int | np.ndarray | np.generic):
        return Complex(item.real, item.imag)
    return Complex(lift(item), np.zeros_like(lift(item)))


def _bilinear(product: Any) -> Callable[[Complex, Complex], Complex]:
    return lambda a, b: Complex(
        product(a.real, b.real) - product(a.imag, b.imag),
        product(a.real, b.imag) + product(a.imag, b.real),
    )


def _divide(a: Complex, b: Complex) -> Complex:
    product = _bilinear(np.multiply)(a, Complex(b.real, -b.imag))
    return product.map(lambda part: part / (b.real * b.real + b.imag * b.imag))


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    "subtract": lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    "multiply": _bilinear(lambda x, y: x * y),
    "matmul": _bilinear(np.matmul),
    "divide": _divide,
    "negative": lambda a: a.map(np.negative),
    "conjugate": Complex.conj,
    "square": lambda a: a * a,
    "absolute": lambda a: _magnitude(a.real, a.imag),
    "exp": lambda a: Complex(np.cos(a.imag), np.sin(a.imag)).map(lambda x: x * np.exp(a.real)),
}


def _magnitude(real: Any, imag: Any) -> Any:
    """Squares of float32 cannot overflow float64, and are much cheaper than `hypot`."""
    if real.dtype == np.float64:
        return np.hypot(real, imag)
    x, y = real.astype(np.float64), imag.astype(np.float64)
    return np.sqrt(x * x + y * y).astype(real.dtype)


@implements(complex)
def apply(ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
    if ufunc.__name__ not in _UFUNCS:
        raise refuse(f"{title(ufunc)} does not take a complex traced value; {_ADVICE}")
    result = _UFUNCS[ufunc.__name__](*map(as_complex, operands))
    if not isinstance(result, Complex):
        return result
    dtype = np.result_type(result.real, result.imag)
    return result.map(lambda part: full(result.real.shape, part, dtype))


implements(np.real)(lambda val: as_complex(val).real)
implements(np.imag)(lambda val: as_complex(val).imag)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag, z.real) if isinstance(z, Complex) else np.arctan2(0, z)
    return np.degrees(radians) if deg else radians
