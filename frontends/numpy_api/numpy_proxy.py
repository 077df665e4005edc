"""Makes `np.zeros` and its like give traced arrays, for a function that cannot do without that.

NumPy has no hook for these, and is never patched. Instead the user's own name for NumPy is bound,
while the function is captured, to an object that is NumPy to every other thread and task.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ...scheduler.ir.program import DTYPE_NAMES, Program
from ..capture.builder import NoContents, active_capture
from ..capture.closure_scan import Reach, names_in
from ..capture.functions import capture
from ..capture.rebinding import rebound
from ..capture.tracer import is_traced
from . import helpers
from .arranging import full

_wanted: ContextVar[bool] = ContextVar("timelane_stand_ins", default=False)


def _filled(value: int) -> Callable[..., Any]:
    return lambda shape, dtype=None, order="C": full(shape, value, dtype or np.float64)


def _array(object: Any, dtype: Any = None, *, copy: Any = True, ndmin: int = 0) -> Any:
    x = helpers.asarray(object, dtype)
    x = np.copy(x) if copy else x
    return np.expand_dims(x, range(ndmin - x.ndim)) if ndmin > x.ndim else x


def _contiguous(a: Any, dtype: Any = None) -> Any:
    x: Any = np.atleast_1d(helpers.asarray(a, dtype))
    return x.view_or_copy(x.value)


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (helpers.arange(N)[:, None] + k == helpers.arange(N if M is None else M)).astype(dtype)


def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None
) -> Any:
    steps = helpers.arange(num)
    points = steps * ((stop - start) / np.maximum(num - endpoint, 1)) + start
    points = np.where((steps == num - 1) & (steps > 0) & endpoint, stop, points)
    whole = dtype is not None and np.dtype(dtype).kind in "iu"
    return (np.floor(points) if whole else points).astype(dtype or np.result_type(start, stop, 1.0))


_ALWAYS: dict[str, Callable[..., Any]] = {
    "zeros": _filled(0),
    "empty": _filled(0),
    "ones": _filled(1),
    "full": lambda shape, fill_value, dtype=None, order="C": full(shape, fill_value, dtype),
    "eye": _eye,
    "identity": lambda n, dtype=float: _eye(n, dtype=dtype),
}
_IF_TRACED: dict[str, Callable[..., Any]] = {
    "array": _array,
    "asarray": lambda a, dtype=None, order=None: helpers.asarray(a, dtype),
    "asanyarray": lambda a, dtype=None, order=None: helpers.asarray(a, dtype),
    "ascontiguousarray": _contiguous,
    "asfortranarray": _contiguous,
    "arange": helpers.arange,
    "linspace": _linspace,
}
_LIKE = ("zeros_like", "ones_like", "empty_like", "full_like")
_NAMES = frozenset((*_ALWAYS, *_IF_TRACED, *_LIKE))


def _is_wanted() -> bool:
    return _wanted.get() and active_capture() is not None


@functools.cache
def _stand_in(name: str) -> Callable[..., Any]:
    real = getattr(np, name)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if _is_wanted() and is_traced([*args, *kwargs.values()]):
            return (_ALWAYS | _IF_TRACED).get(name, real)(*args, **kwargs)
        array = real(*args, **kwargs)
        fillable = _is_wanted() and name not in _IF_TRACED and array.dtype in DTYPE_NAMES
        if not fillable:
            return array
        return _ALWAYS[name](*args, **kwargs) if name in _ALWAYS else helpers.asarray(array)

    return stand_in


class _NumPy(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _stand_in(name) if name in _NAMES and _is_wanted() else getattr(np, name)


@functools.cache
def _replacements() -> list[tuple[Any, Any]]:
    return [(np, _NumPy("numpy")), *((getattr(np, name), _stand_in(name)) for name in _NAMES)]


def _bindings(reach: Reach) -> list[tuple[dict[str, Any], str, Any, Any]]:
    """The globals by which the user's code gets at those functions, and what to put there."""
    return [
        (function.__globals__, name, real, other)
        for function in reach.functions
        for name in set(names_in(function.__code__))
        for real, other in _replacements()
        if any(function.__globals__.get(name) is each for each in (real, other))
        and (real is not np or not _NAMES.isdisjoint(names_in(function.__code__)))
    ]


@contextlib.contextmanager
def _standing_in(bindings: Sequence[tuple[dict[str, Any], str, Any, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for space, name, real, other in bindings:
            undo.enter_context(rebound(space, name, other, real))
        undo.callback(_wanted.reset, _wanted.set(True))
        yield


def capture_numpy(functions: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]) -> Program:
    """`capture`, and once more with the stand-ins if plain NumPy was handed a traced value."""
    try:
        return capture(functions)
    except NoContents:
        if not (bindings := _bindings(Reach([function for function, _ in functions.values()]))):
            raise
    with _standing_in(bindings):
        return capture(functions)
