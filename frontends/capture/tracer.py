"""The objects that stand in for arrays and for their sizes while a function is traced."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import CompileError
from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Expr
from ...scheduler.ir.program import Array, DType, Value
from .active import latest_capture
from .builder import Listener, Scope, current, emit, listener, location, refuse, require
from .const_eval import sizes_in
from .shaping import constant
from .spec import Symbolic
from .traced import BINARY_OPERATORS, Traced, dispatch


class Alias:
    """A plain array that `tl.asarray` was given. Untraced, the result is that very array."""

    def __init__(self, array: Array, watcher: Listener) -> None:
        self._array, self._watcher = array, watcher
        self._is_outside = watcher.is_outside(array)
        self._copy = None if self._is_outside else array.tobytes()

    def check_read(self) -> None:
        if self._copy is not None and self._copy != self._array.tobytes():
            raise refuse(
                "this comes from `tl.asarray` of a plain array that has been written since. Write "
                "to the array that `tl.asarray` returned"
            )

    def check_write(self) -> None:
        if self._is_outside:
            raise refuse(
                "a module never changes an array outside its function, so this write would be "
                "lost. Keep the array in a `tl.State`, or write to a `.copy()` of it"
            )
        self._watcher.note_write(self._array)


class Memory:
    """What an array shares with its views: a count of writes, so that views know when to reread."""

    __slots__ = (
        "scope",
        "version",
        "written",
        "plain",
        "doubtful",
        "spoilt",
        "spoiler",
        "subscript",
    )

    def __init__(self) -> None:
        self.scope = current().scope
        self.version = 0
        self.written: tuple[Value, str] | None = None
        """What the last write left, and where it was made."""
        self.plain: Alias | None = None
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


class Unsized(CompileError, TypeError):
    """NumPy too raises a TypeError for the length of a scalar, and code may count on that."""


class Size(Traced, Symbolic):
    """A size that differs from call to call. It acts as a Python int."""

    __slots__ = ("dim", "_capture")

    def __init__(self, dim: Expr) -> None:
        self.dim = dim
        self._capture = getattr(latest_capture.get(), "number", None)

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        if ufunc in _ON_SIZES and all(type(operand) in (int, Size) for operand in operands):
            sizes = [as_dim(operand) for operand in operands]
            result = _ON_SIZES[ufunc](*sizes)
            if result is not None:
                if ufunc in (np.floor_divide, np.remainder) and listener() is not None:
                    require(sizes[1] - 1, ">=", "integer division by a size of zero")
                return result if isinstance(result, bool) else as_size(result)
        return super()._operate(ufunc, *operands)

    def __hash__(self) -> int:
        if (watcher := listener()) is not None:
            watcher.note_hash(self.dim, sys._getframe(1))
        # What a cache holds from one capture is of no use to another.
        return hash((self.dim, self._capture))

    def __copy__(self) -> Size:
        return self

    def __deepcopy__(self, memo: object) -> Size:
        return self

    def examples(self) -> Sequence[Any]:
        return (0,)

    def describe(self) -> str:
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


class Tracer(Traced):
    """An array whose contents are known only when the module runs."""

    __slots__ = ("weak", "is_scalar", "_memory", "_cell")

    def __init__(self, value: Value, weak: bool = False) -> None:
        """A `weak` one stands for a Python number, and takes the dtype of what it meets."""
        self.weak = weak
        self.is_scalar: bool | None = None
        """With no axes: whether it stands for a NumPy scalar and not an array, if that is known."""
        self._memory = Memory()
        self._cell = _Cell(value, self._memory.scope)

    def stand_for(self, array: Array) -> None:
        """Say that untraced, this would be `array` itself and not a copy."""
        if (watcher := listener()) is not None:
            self._memory.plain = Alias(array, watcher)

    def view_by(self, read: Read, write: Write | None) -> Tracer:
        """A view. `write` gives this array's new value from its old one and the view's new one."""
        view = Tracer(read(self.value))
        view._memory, view.is_scalar = self._memory, False if self.is_array else None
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
        if memory.plain is not None:
            memory.plain.check_read()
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

    @property
    def last_write(self) -> tuple[Value, str] | None:
        """What the last write to its memory left, even by way of a doubtful view, and its place."""
        return (self._memory.spoiler or self._memory).written

    @property
    def is_array(self) -> bool:
        """Whether it is known to stand for an ndarray."""
        return self.ndim > 0 or self.is_scalar is False

    def examples(self) -> Sequence[Any]:
        array = np.zeros((1,) * self.ndim, self.dtype)
        if self.weak or self.is_array or self.is_scalar:
            return (array.item() if self.weak else array if self.is_array else array[()],)
        return array, array[()], array.item()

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
        for each in (memory, *memory.doubtful):
            if each.plain is not None:
                each.plain.check_write()
        cell.value, memory.written = value, (value, location())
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
        return dispatch("item", self)

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    device = "cpu"

    def to_device(self, device: str, /, *, stream: None = None) -> Any:
        return dispatch("function", np.astype, (self, self.dtype), {"device": device})

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        np.zeros(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return dispatch("namespace")

    def __len__(self) -> int:
        if not self.ndim:
            raise Unsized(f"{location()}: `len` and `for` need an axis, and this value has none")
        if isinstance(self.shape[0], Size):
            raise refuse(
                "this needs a first axis of fixed size; for `len(x)` use `x.shape[0]`, and for "
                "`for` use `tl.scan`"
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        def rows() -> Iterator[Any]:
            """Lazy, as `np.iterable` and its like only ask whether there is an iterator."""
            yield from map(self.__getitem__, range(len(self)))

        return rows() if self.ndim else iter(range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return dispatch(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch(operator.setitem, self, key, value)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return dispatch(
            "function", np.reshape, (self, shape[0] if len(shape) == 1 else shape), options
        )

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True
    ) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise refuse(f"cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
        return dispatch("function", np.astype, (self, dtype), {"copy": copy})

    def copy(self, order: str = "C") -> Tracer:
        """Unlike `np.copy`, this leaves a scalar a scalar."""
        other: Tracer = dispatch(np.copy, self)
        other.weak, other.is_scalar = self.weak, self.is_scalar
        return other

    def __copy__(self) -> Tracer:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tracer:
        return self.copy()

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
        asker = sys._getframe(1)
        if not self.is_array and (watcher := listener()) is not None:
            watcher.note_hash(None, asker)
        return id(self)

    def describe(self) -> str:
        return f"<traced {self._cell.value.type}>"


def _install_methods() -> None:
    def in_place(ufunc: np.ufunc) -> Callable[..., Any]:
        def method(self: Tracer, other: Any) -> Any:
            if self.ndim or (self.is_array and self._memory.scope is current().scope):
                return ufunc(self, other, out=(self,))
            # A NumPy scalar cannot change, so for it `+=` makes a new one.
            result = self._operate(ufunc, self, other)
            if self.is_scalar is None and isinstance(result, Tracer):
                self._memory.written = result.value, location()
            return result

        return method

    for name, ufunc in BINARY_OPERATORS.items():
        setattr(Tracer, f"__i{name}__", in_place(ufunc))

    def method(function: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: dispatch("function", function, args, kwargs)

    for name in (
        *("sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"),
        *("cumsum", "cumprod", "argsort", "clip", "round", "dot", "take", "repeat", "nonzero"),
        *("ravel", "squeeze", "swapaxes", "diagonal", "trace", "searchsorted"),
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
    return isinstance(item, Traced) or (
        isinstance(item, list | tuple) and any(map(is_traced, item))
    )


def lift(item: Any) -> Tracer:
    """Anything array-like, as a tracer."""
    if isinstance(item, Tracer):
        return item
    if isinstance(item, Size):
        return Tracer(emit("size", value=item.dim), weak=True)
    if isinstance(item, list | tuple) and is_traced(item):
        stacked: Tracer = dispatch(np.stack, item)
        return stacked
    if isinstance(item, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise refuse("a masked array would lose its mask; use `.filled(value)`, or `np.where`")
    if isinstance(item, np.matrix):
        raise refuse("an `np.matrix` has operators of its own; use `np.asarray` of it, and `@`")
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise refuse(f"cannot make an array of this: {error}") from None
    tracer = Tracer(constant(array), weak=type(item) in (int, float))
    tracer.is_scalar = not isinstance(item, np.ndarray)
    return tracer
