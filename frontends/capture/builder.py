"""The program that is being built while a function is captured or a model is imported."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import numpy as np

from ...errors import CompileError
from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.ops import TENSOR_OPS, Invalid
from ...scheduler.ir.program import (
    DTYPE_NAMES,
    MAX_RANK,
    Array,
    Block,
    DType,
    Namer,
    Op,
    Program,
    TensorType,
    Type,
    Value,
)
from .active import is_capturing, latest_capture

MAX_NESTING = 32
KEY = "#key"
"""The last input of a function that draws random numbers. The runtime supplies it."""
LIBRARIES = ("timelane", "numpy", "scipy", "contextlib", "functools")


@dataclass(eq=False)
class Scope:
    """A block that is being filled."""

    block: Block
    loops: bool = False
    states: dict[Any, Value] = field(default_factory=dict)
    """The current value of each state variable that was used here."""
    first_states: dict[Any, Value] = field(default_factory=dict)
    asked: dict[Value, Array] = field(default_factory=dict)
    """The symbols that stand for the elements of tensors which the host has read."""
    names: dict[Dim, Dim] = field(default_factory=dict)
    """The symbols that were defined here to stand for long sizes."""
    open: bool = True


class Listener(Protocol):
    """Follows the user's Python while it is traced. The import of a model has none."""

    def is_users(self, frame: FrameType) -> bool: ...

    def is_outside(self, array: Array) -> bool:
        """Whether `array` outlives a call of the function."""

    def is_formatting(self, frame: FrameType) -> bool:
        """Whether `frame` is filling in a string with `%`."""

    def raises_float_errors(self) -> bool:
        """Whether the function has asked for that, with `np.errstate`."""

    def note_op(self, op: Op) -> None: ...

    def note_refusal(self, error: CompileError) -> None: ...

    def note_text(self, asker: FrameType) -> None:
        """A traced value was made into a string."""

    def note_hash(self, size: Dim | None, asker: FrameType) -> None:
        """A size was hashed, or with None a traced scalar."""

    def note_write(self, plain: Array) -> None:
        """The traced form of `plain` was written, which leaves `plain` out of date."""

    def note_host_call(self, fn: Callable[..., Any]) -> None:
        """`fn` is called here when untraced, but in a module only after the trace has ended."""

    def watching_body(self, body: Callable[..., Any]) -> AbstractContextManager[None]:
        """The block traces a loop body, or one arm of a branch."""


_numbers = itertools.count()


class Capture:
    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener
        self.number = next(_numbers)
        self.program = Program()
        self.namer = Namer(self.program)
        self.scopes: list[Scope] = []
        self.location: str | None = None
        """Where operations come from, if not from the line of Python that is running."""
        self.copies_arrays = True
        self.sizes: dict[str, Dim] = {}
        """The named sizes of the function that is being built."""
        self.known: dict[Value, Array | None] = {}
        """What can be said of the contents of small tensors without running anything."""
        self.state_names: dict[Any, str] = {}
        self.seed: int | None = None
        self.callees: dict[object, str] = {}
        self._snapshots: dict[object, Array] = {}

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @contextmanager
    def active(self) -> Iterator[Capture]:
        token = latest_capture.set(self)
        try:
            yield self
        finally:
            latest_capture.reset(token)

    @contextmanager
    def nested(self, loops: bool = False) -> Iterator[Scope]:
        if len(self.scopes) > MAX_NESTING:
            raise refuse(f"branches and loops are nested more than {MAX_NESTING} deep")
        scope = Scope(Block(), loops)
        self.scopes.append(scope)
        try:
            yield scope
        finally:
            self.scopes.pop().open = False

    def snapshot(self, array: Array) -> Array:
        """`array` as it is now, so that later changes to it do not change the module."""
        dtype = supported(array.dtype)
        if not self.copies_arrays and dtype == array.dtype:
            return array
        key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        bits = f"u{dtype.itemsize}"
        known = self._snapshots.get(key)
        if known is None or not np.array_equal(known.view(bits), array.view(bits)):
            known = self._snapshots[key] = np.array(array, dtype)
        return known


def active_capture() -> Capture | None:
    return latest_capture.get() if is_capturing() else None


def listener() -> Listener | None:
    capture = active_capture()
    return None if capture is None else capture.listener


def current() -> Capture:
    capture = active_capture()
    if capture is None:
        raise refuse("a traced value was used after its function was compiled; return it instead")
    return capture


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def location() -> str:
    capture: Capture | None = latest_capture.get()
    if capture is not None and capture.location is not None:
        return capture.location
    frame: Any = inspect.currentframe()
    while frame.f_back and package_of(module := frame.f_globals.get("__name__")) in LIBRARIES:
        if str(module).startswith("timelane.models."):  # It is traced as a user's code is.
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refuse(message: str, kind: type[CompileError] = CompileError) -> CompileError:
    error = kind(f"{location()}: {message}")
    if (watcher := listener()) is not None:
        watcher.note_refusal(error)
    return error


class NoContents(CompileError):
    """NumPy or Python needed the contents of a traced value."""


def no_contents(message: str) -> CompileError:
    return refuse(message, NoContents)


def supported(dtype: Any) -> DType:
    native: DType = np.dtype(dtype).newbyteorder("=")
    if native not in DTYPE_NAMES:
        raise refuse(f"dtype {native} is not supported: use bool, an integer, or float16, 32 or 64")
    return np.dtype(native.str)


def add_op(
    name: str,
    operands: Iterable[Value] = (),
    types: Iterable[Type] = (),
    regions: Iterable[Block] = (),
    /,
    **attrs: Any,
) -> Op:
    op = Op(name, operands, types, attrs, regions, location())
    capture = current()
    capture.scope.block.ops.append(op)
    if capture.listener is not None:
        capture.listener.note_op(op)
    return op


def emit(
    name: str,
    operands: Sequence[Value] = (),
    shape: Sequence[Dim] = (),
    dtype: DType | None = None,
    /,
    **attrs: Any,
) -> Value:
    """Add a tensor operation. `shape` and `dtype` matter only where its rule leaves them open."""
    fallback = operands[0].dtype if operands else np.dtype(bool)
    declared = TensorType(tuple(shape), fallback if dtype is None else dtype)
    types = [operand.tensor for operand in operands]
    try:
        type = TENSOR_OPS[name].rule(types, attrs, declared)
    except Invalid as error:
        raise refuse(f"{name} of ({', '.join(map(str, types))}) {error}") from None
    if len(type.shape) > MAX_RANK:
        raise refuse(f"a tensor has at most {MAX_RANK} axes")
    return add_op(name, operands, [type], **attrs).result


def require(value: Dim, relation: str, *message: str | Dim) -> None:
    """Insist that `value` is "==" or ">=" 0: now if that can be decided, or else in every call."""
    if value == 0 or (relation == ">=" and dims.nonnegative(value)):
        return
    if isinstance(value, int):
        raise refuse("".join(map(str, message)))
    add_op("require", value=value, relation=relation, message=(f"{location()}: ", *message))


def name_size(size: Dim) -> Dim:
    """A symbol for `size`, which is not negative. One size always gets the same symbol."""
    capture = current()
    for scope in capture.scopes:
        if size in scope.names:
            return scope.names[size]
    # What is the same throughout a call is named outside all loops, where they can see that.
    top = capture.scopes[0]
    inputs = (dim for argument in top.block.arguments for dim in argument.shape)
    lasting = {*inputs, *top.names.values()}
    scope = top if all(name.dim in lasting for name in dims.symbols(size)) else capture.scope
    name = scope.names[size] = capture.namer.fresh("size")
    attrs = {"value": dims.maximum(size, 0), "binds": (name,)}
    scope.block.ops.append(Op("define", attrs=attrs, location=location()))
    return name


def show(shape: Sequence[Dim]) -> list[str | Dim]:
    """`shape` as parts of a message."""
    parts: list[str | Dim] = [part for size in shape for part in (", ", size)][1:]
    return ["(", *parts, ",)" if len(shape) == 1 else ")"]
