"""What a traced function needs where NumPy gives a tracer no hook. All of it also runs untraced."""

import inspect
import time
from collections.abc import Callable, Coroutine, Sequence
from random import SystemRandom
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import InputError
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.elementwise import ELEMENTWISE
from ...scheduler.ir.program import Array, DType, TensorType, Value
from ...support.parameter_files import is_parameter
from ..capture.builder import active_capture, add_op, current, listener, refuse
from ..capture.spec import Spec
from ..capture.tracer import Tracer, as_dim, as_size, is_traced, lift
from ..capture.trees import leaves, map_tree, matching_leaves, outline, rebuild
from . import arranging
from .ufuncs import as_array, pointwise

ABANDONED_SECONDS = 600
"""Results that wait this long to be fetched belong to a call that was cancelled."""


def asarray(array: Any, dtype: DTypeLike | None = None) -> Any:
    """`array`, in a form that traced values can index or be written into."""
    if active_capture() is None:
        return np.asarray(array, dtype)
    if is_traced(array):
        return as_array(array, dtype)
    if is_parameter(array) and dtype is not None:
        return as_array(asarray(array), dtype)
    plain = np.asanyarray(array, dtype)
    tracer = lift(plain)
    if isinstance(array, np.ndarray) and np.may_share_memory(plain, array):
        tracer.stand_for(plain)
    return tracer


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Any:
    """`np.arange`, whose ends may be sizes that vary."""
    if stop is None:
        start, stop = 0, start
    if not is_traced([start, stop, step]):
        return asarray(np.arange(start, stop, step, dtype=dtype))
    if not isinstance(step, int | np.integer) or not step:
        raise refuse("with ends that vary, the step of tl.arange must be a fixed, non-zero integer")
    if isinstance(start, int) and abs(start) >= 2**62:
        raise refuse("with an end that varies, tl.arange must start within 2**62 of zero")
    return asarray(arranging.arange(start, stop, int(step)), dtype)


def full(shape: Any, value: Any, dtype: DTypeLike | None = None) -> Any:
    """`np.full`, whose shape and value may vary."""
    if active_capture() is None:
        return np.full(shape, value, dtype)
    return arranging.full(shape, value, dtype)


def erf(x: Any) -> Any:
    """The error function, which NumPy lacks. An integer gives a float64."""
    x = asarray(x)
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    return pointwise("erf", x) if is_traced(x) else ELEMENTWISE["erf"].reference(x)


def _copied(argument: Any) -> Any:
    """With copies of its arrays. One that holds none is passed on as it is."""
    if not any(isinstance(leaf, np.ndarray) for leaf in leaves(argument)):
        return argument
    return map_tree(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, argument)


class HostFunction:
    """A user's callable, and how the arrays of a host call are nested for it."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        self.fn = fn
        self.__qualname__ = self.__name__ = getattr(fn, "__name__", type(fn).__name__)
        self._args = [None if is_traced(leaves(arg)) else (_copied(arg),) for arg in args]
        self._nests = [rebuild(arg, [0] * len(leaves(arg))) for arg in args]
        self._result = rebuild(result, [0] * len(leaves(result)))

    def __call__(self, *arrays: Array) -> Any:
        given = iter(arrays)
        pairs = zip(self._args, self._nests, strict=True)
        return self.fn(
            *(rebuild(nest, given) if fixed is None else _copied(fixed[0]) for fixed, nest in pairs)
        )

    def as_data(self) -> Any:
        """What a pickled module keeps of it."""
        return vars(self)

    def unpack(self, returned: Any, types: list[tuple[tuple[Any, ...], DType]]) -> list[Array]:
        """Fresh arrays of the promised types. A size that is not an int matches any."""
        if self._result is None:
            return []
        found = [returned] if self._result == 0 else matching_leaves(self._result, returned)
        if found is None:
            raise InputError(
                f"the host call {self.__name__} must return {outline(self._result)}, "
                f"but returned {outline(returned)}"
            )
        arrays = []
        for item, (shape, dtype) in zip(found, types, strict=True):
            array = np.asarray(item)
            fits = array.ndim == len(shape) and all(
                have == want or not isinstance(want, int)
                for have, want in zip(array.shape, shape, strict=True)
            )
            if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
                raise InputError(
                    f"the host call {self.__name__} must return {dtype} of shape {shape}, "
                    f"but returned {array.dtype} of shape {array.shape}"
                )
            arrays.append(np.array(array, dtype, order="C"))
            if dtype.kind in "iu" and array.dtype != dtype and (arrays[-1] != array).any():
                raise InputError(
                    f"the host call {self.__name__} must return {dtype}, but returned "
                    f"{array[arrays[-1] != array].flat[0]}, which does not fit"
                )
        return arrays


def host_call(fn: Callable[..., Any], *args: Any, result: Any = None) -> Any:
    """Call any Python function, plain or async, as one operation. It gets copies of arrays.

    `result` is the `Spec` of what it returns, a nest of them, or None. A size of None may depend
    on the data. Host calls are ordered only by the data that flows between them.
    """
    specs = leaves(result)
    if not callable(fn) or not all(isinstance(spec, Spec) for spec in specs):
        raise InputError("host_call takes a callable, and `result=` a Spec, a nest of them or None")
    function = HostFunction(fn, args, result)
    if active_capture() is None:
        returned = fn(*map(_copied, args))
        if inspect.iscoroutine(returned):
            returned = _run_alone(returned)
        return rebuild(result, function.unpack(returned, [(s.shape, s.dtype) for s in specs]))
    if (watcher := listener()) is not None:
        watcher.note_host_call(fn)
    operands = [lift(leaf).value for arg in args if is_traced(leaves(arg)) for leaf in leaves(arg)]
    if any(size is None for spec in specs for size in spec.shape):
        return rebuild(result, _with_open_sizes(function, operands, specs))
    types = [TensorType(tuple(map(_named_size, spec.shape)), spec.dtype) for spec in specs]
    return rebuild(result, map(Tracer, add_op("host_call", operands, types, fn=function).results))


class _Parked:
    """Keeps the results of a host call from when their sizes are told until they have room."""

    def __init__(self, function: HostFunction, specs: Sequence[Spec]) -> None:
        self._function = function
        self._types = [((None,) * len(spec.shape), spec.dtype) for spec in specs]
        self._results: dict[int, tuple[float, list[Array]]] = {}

    def run(self, *arrays: Array) -> tuple[int, list[np.uint64]]:
        return self._park(self._function(*arrays))

    async def run_async(self, *arrays: Array) -> tuple[int, list[np.uint64]]:
        return self._park(await self._function(*arrays))

    def _park(self, returned: Any) -> tuple[int, list[np.uint64]]:
        arrays = self._function.unpack(returned, list(self._types))
        ticket, now = SystemRandom().getrandbits(63), time.monotonic()
        for old, (since, _) in self._results.copy().items():
            if now - since > ABANDONED_SECONDS:
                self._results.pop(old, None)
        self._results[ticket] = now, arrays
        return ticket, [np.uint64(size) for array in arrays for size in array.shape]

    def fetch(self, ticket: Array) -> list[Array]:
        return self._results.pop(int(ticket))[1]


def _with_open_sizes(
    function: HostFunction, operands: Sequence[Value], specs: Sequence[Spec]
) -> list[Any]:
    """A host call's results get their memory before it runs, so this takes two of them."""
    parked, fn = _Parked(function, specs), function.fn
    is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
    run, count = parked.run_async if is_async else parked.run, sum(len(s.shape) for s in specs)
    told = Spec((), "int64"), [Spec((), "uint64")] * count
    ticket, sizes = host_call(run, *map(Tracer, operands), result=told)
    measured, closed = iter(sizes), []
    for spec in specs:
        pairs = zip(spec.shape, measured, strict=False)
        shape = [as_size(as_dim(found)) if size is None else size for size, found in pairs]
        closed.append(Spec(shape, spec.dtype))
    return list(host_call(parked.fetch, ticket, result=closed))


def _run_alone(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio  # Here, so that the process which imports a model does without it.

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        coroutine.close()
        raise InputError(
            "untraced, an async host call needs an event loop of its own, but this thread is "
            "running one; use `await asyncio.to_thread(function, ...)`"
        )
    return asyncio.run(coroutine)


def _named_size(size: Any) -> Dim:
    if not isinstance(size, str):
        return as_dim(size)
    sizes = current().sizes
    if size not in sizes:
        raise refuse(
            f"the size {size!r} of a host call's result is not that of any input; use a number, "
            f"`x.shape[i]`, one of {list(sizes)}, or None if it depends on the data"
        )
    return sizes[size]
