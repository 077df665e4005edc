"""The objects that stand in for arrays and for their sizes while a function is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Expr
from ...scheduler.ir.program import DType, Value
from .builder import Scope, current, emit, location, no_contents, refuse
from .knowledge import sizes_in
from .shaping import constant
from .spec import Symbolic

HANDLERS: dict[object, Callable[..., Any]] = {}
"""What each NumPy function, and each hook of an array, does with traced values."""


HOST_CALL = (
    "`tl.host_call(fn, x, result=tl.Spec(shape, dtype))`, with None for a size that depends on "
    "the data"
)


class Memory:
    """What an array shares with its views: a count of writes, so that views know when to reread."""

    __slots__ = ("scope", "version", "doubtful", "spoilt", "spoiler", "subscript")

    def __init__(self) -> None:
        self.scope = current().scope
        self.version = 0
        self.doubtful: list[Memory] = []
        """Memory that NumPy may or may not share with this, depending on layout."""
        self.spoilt: str | None = None
        """Where one of those was written, which leaves the contents of this unknown."""
        self.spoiler: Memory | None = None
        self.subscript: tuple[Tracer, Tracer, Any] | None = None
        """`(x[key], x, key)`, if that is what this was made for."""


Read = Callable[[Value], Value]
Write = Callable[[Value, Value], Value]


@dataclass(eq=False, slots=True)
class _Cell:
    """An array's value as it was last read, and for a view, how to read it from its base again."""

    value: Value
    scope: Scope
    version: int = 0
    view: tuple[Tracer, _Cell, Read, Write | None] | None = None


class _Numeric:
    """Python's operators, and NumPy's hooks."""

    __slots__ = ()
    __array_priority__ = 1000

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return HANDLERS[np.ufunc](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return HANDLERS["function"](function, args, kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise no_contents(
            "a traced value has no contents yet, so NumPy cannot turn it into an array. To index "
            "or update a plain array with it, write `tl.asarray(array)[index]`; to build an array "
            "from traced values, use `tl.asarray` or `np.stack`; for a product of sizes use "
            "`math.prod`; to run other code on it, use " + HOST_CALL
        )

    def __bool__(self) -> bool:
        raise refuse(
            "Python's `if`, `while`, `and`, `or` and `not` cannot test a traced value, which is "
            "known only when the module runs. Use `tl.cond`, `tl.while_loop` or `np.where`"
        )

    def _no_number(self, *args: Any) -> NoReturn:
        raise no_contents(
            "this number is known only when the module runs, so Python cannot use it here. For "
            "`np.arange`, `np.zeros` and `np.full` use `tl.arange` and `tl.full`; to index or "
            "write a plain array use `tl.asarray(array)[index]`; for `range(n)` use `tl.scan` "
            "over `tl.arange(n)`; for `int`, `float` and `math` use `.astype` and NumPy"
        )

    __index__ = __int__ = __float__ = __round__ = _no_number

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        return HANDLERS["operator"](ufunc, operands)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise refuse(f"`.{name}` is not supported on a traced value; use {HOST_CALL}")

    __add__: Callable[..., Any]
    __radd__: Callable[..., Any]
    __sub__: Callable[..., Any]
    __rsub__: Callable[..., Any]
    __mul__: Callable[..., Any]
    __rmul__: Callable[..., Any]
    __truediv__: Callable[..., Any]
    __floordiv__: Callable[..., Any]
    __mod__: Callable[..., Any]


class Compound(_Numeric):
    """A traced array that is made of several tensors."""


class Size(_Numeric, Symbolic):
    """A size that differs from call to call. It acts as a Python int."""

    __slots__ = ("dim",)

    def __init__(self, dim: Expr) -> None:
        self.dim = dim

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        if ufunc in _ON_SIZES and all(type(operand) in (int, Size) for operand in operands):
            result = _ON_SIZES[ufunc](*map(as_dim, operands))
            if result is not None:
                return result if isinstance(result, bool) else as_size(result)
        return super()._operate(ufunc, *operands)

    def __hash__(self) -> int:
        return hash(self.dim)

    def __repr__(self) -> str:
        return str(self.dim)


def _proof(holds: Dim, fails: Dim) -> bool | None:
    return True if dims.nonnegative(holds) else False if dims.nonnegative(fails) else None


def _same(left: Dim, right: Dim) -> bool | None:
    apart = dims.nonnegative(left - right - 1) or dims.nonnegative(right - left - 1)
    return True if left == right else False if apart else None


_ON_SIZES: dict[np.ufunc, Callable[..., Dim | None]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.floor_divide: lambda a, b: dims.floordiv(a, b) if dims.nonnegative(b) and b else None,
    np.remainder: lambda a, b: dims.mod(a, b) if dims.nonnegative(b) and b else None,
    np.power: lambda a, b: dims.product([a] * b) if b in range(9) else None,
    np.less: lambda a, b: _proof(b - a - 1, a - b),
    np.less_equal: lambda a, b: _proof(b - a, a - b - 1),
    np.greater: lambda a, b: _proof(a - b - 1, b - a),
    np.greater_equal: lambda a, b: _proof(a - b, b - a - 1),
    np.equal: _same,
    np.not_equal: lambda a, b: None if (same := _same(a, b)) is None else not same,
}


class Tracer(_Numeric):
    """An array whose contents are known only when the module runs."""

    __slots__ = ("weak", "_memory", "_cell")

    def __init__(self, value: Value, weak: bool = False) -> None:
        """A `weak` one stands for a Python number, and takes the dtype of what it meets."""
        self.weak = weak
        self._memory = Memory()
        self._cell = _Cell(value, self._memory.scope)

    def view_by(self, read: Read, write: Write | None) -> Tracer:
        """A view. `write` gives this array's new value from its old one and the view's new one."""
        view = Tracer(read(self.value))
        view._memory = self._memory
        view._cell.version, view._cell.view = self._memory.version, (self, self._cell, read, write)
        return view

    def view_or_copy(self, value: Value, key: Any = None) -> Tracer:
        other = Tracer(value)
        other._memory.subscript = (other, self, key)
        other._memory.doubtful.append(self._memory)
        self._memory.doubtful.append(other._memory)
        return other

    def take_back(self, key: Any, item: Any) -> None:
        """The last step of `self[key] += ...`, which ends alike for a view and for a copy."""
        spoiler = self._memory.spoiler
        origin = None if spoiler is None or key is None else spoiler.subscript
        if origin is not None and all(map(operator.is_, origin, (item, self, key))):
            self._memory.spoilt = self._memory.spoiler = None

    @property
    def value(self) -> Value:
        memory = self._memory
        if not self._cell.scope.open:
            raise refuse(
                "a traced value was used outside the function, branch or loop body that made it; "
                "return it from there instead"
            )
        if memory.spoilt is not None:
            raise refuse(
                f"this array may or may not share memory with one that was written at "
                f"{memory.spoilt}: a reshape, or indexing by a traced number, gives a view or a "
                "copy depending on things that are not known yet; call `.copy()` on its result"
            )
        stale, cell = [], self._cell
        while cell.view is not None and cell.version != memory.version:
            stale.append((cell, cell.view[2]))
            cell = cell.view[1]
        value = cell.value
        for cell, read in reversed(stale):
            value = read(value)
            if cell.scope is current().scope:
                cell.value, cell.version = value, memory.version
        return value

    @property
    def last_value(self) -> Value:
        """What was last stored here, even if a write elsewhere may have changed it since."""
        return self._cell.value

    def assign(self, value: Value) -> None:
        """Write the whole array in place."""
        memory, cell = self._memory, self._cell
        if memory.scope is not current().scope:
            raise refuse(
                "a branch or loop body cannot write an array from outside it; "
                "pass the array in and return it"
            )
        while cell.view is not None:
            base, cell, _, write = cell.view
            if write is None:
                raise refuse("this view is read-only; write to a `.copy()` of it")
            value = write(base.value, value)
        cell.value = value
        memory.version += 1
        others, memory.doubtful = memory.doubtful, []
        while others:
            if (other := others.pop()) is not memory and other.spoilt is None:
                other.spoilt, other.spoiler = location(), memory
                others += other.doubtful

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(as_size, self._cell.value.shape))

    @property
    def dtype(self) -> DType:
        return self._cell.value.dtype

    @property
    def ndim(self) -> int:
        return len(self._cell.value.shape)

    @property
    def size(self) -> Any:
        return as_size(self._cell.value.tensor.size)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return as_size(self._cell.value.tensor.nbytes)

    def item(self) -> Any:
        """The one element, which like a Python number takes the dtype of what it meets."""
        value = self.reshape(()).astype({"b": bool, "f": np.float64}.get(self.dtype.kind, np.int64))
        return Tracer(value.value, weak=self.dtype.kind != "b")

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    def __len__(self) -> int:
        if not self.ndim or isinstance(self.shape[0], Size):
            raise refuse(
                "`len` and `for` need a first axis of fixed size; use `x.shape[0]` or `tl.scan`"
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return HANDLERS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        HANDLERS[operator.setitem](self, key, value)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return HANDLERS["function"](
            np.reshape, (self, shape[0] if len(shape) == 1 else shape), options
        )

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True
    ) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise refuse(f"cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
        return HANDLERS[np.astype](self, dtype, copy=copy)

    def __copy__(self) -> Any:
        return np.copy(self)

    def __deepcopy__(self, memo: object) -> Any:
        return np.copy(self)

    @property
    def real(self) -> Any:
        return self

    @property
    def imag(self) -> Any:
        return np.zeros_like(self)

    def flatten(self, order: Any = "C") -> Any:
        return np.copy(np.ravel(self, order))

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = np.sort(self, axis, **options)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<traced {self._cell.value.type}>"


def _install_methods() -> None:
    def operator_method(ufunc: np.ufunc, swap: bool = False) -> Callable[..., Any]:
        return lambda self, *other: self._operate(
            ufunc, *((*other, self) if swap else (self, *other))
        )

    def in_place(ufunc: np.ufunc) -> Callable[..., Any]:
        def method(self: Tracer, other: Any) -> Any:
            # A NumPy scalar cannot change, so for it `+=` makes a new one.
            return (
                ufunc(self, other, out=(self,)) if self.ndim else self._operate(ufunc, self, other)
            )

        return method

    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
    others: dict[str, Any] = {"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power}
    others |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    others |= {"lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul}
    for name, ufunc in (arithmetic | others).items():
        setattr(_Numeric, f"__{name}__", operator_method(ufunc))
        setattr(_Numeric, f"__r{name}__", operator_method(ufunc, swap=True))
        setattr(Tracer, f"__i{name}__", in_place(ufunc))
    plain: dict[str, Any] = {"lt": np.less, "le": np.less_equal, "gt": np.greater}
    plain |= {"ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal}
    plain |= {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
    for name, ufunc in plain.items():
        setattr(_Numeric, f"__{name}__", operator_method(ufunc))

    def method(function: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: HANDLERS["function"](function, args, kwargs)

    for name in (
        *("sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"),
        *("cumsum", "cumprod", "argsort", "clip", "round", "dot", "take", "repeat", "nonzero"),
        *("copy", "ravel", "squeeze", "swapaxes", "diagonal", "trace", "searchsorted"),
    ):
        setattr(Tracer, name, method(getattr(np, name)))


_install_methods()


def as_size(dim: Dim) -> Any:
    return Size(dim) if isinstance(dim, Expr) else dim


def as_dim(number: Any) -> Dim:
    """A size, from an int, a `Size`, or a traced integer, which the host then has to wait for."""
    if isinstance(number, Size):
        return number.dim
    if isinstance(number, Tracer):
        if number.size != 1:
            raise refuse(f"a size must be one integer, but got {number!r}")
        return sizes_in(number.value)[0]
    try:
        return operator.index(number)
    except TypeError:
        raise refuse(f"a size must be an integer, but got {number!r}") from None


def as_shape(shape: Any) -> tuple[Dim, ...]:
    if isinstance(shape, Tracer):
        return tuple(sizes_in(shape.value))
    many = isinstance(shape, Sequence) or (isinstance(shape, np.ndarray) and shape.ndim)
    return tuple(map(as_dim, shape)) if many else (as_dim(shape),)


def is_traced(item: Any) -> bool:
    return isinstance(item, _Numeric) or (
        isinstance(item, list | tuple) and any(map(is_traced, item))
    )


def lift(item: Any) -> Tracer:
    """Anything array-like, as a tracer."""
    if isinstance(item, Tracer):
        return item
    if isinstance(item, Size):
        return Tracer(emit("size", value=item.dim), weak=True)
    if is_traced(item):
        stacked: Tracer = HANDLERS[np.stack](item)
        return stacked
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise refuse(f"cannot make an array of this: {error}") from None
    return Tracer(constant(array), weak=type(item) in (int, float))
