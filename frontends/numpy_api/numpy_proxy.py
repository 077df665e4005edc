"""Makes `np.zeros` and its like give traced arrays, for a function that cannot do without that.

NumPy has no hook for these, and is never patched. Instead the user's own name for NumPy is bound,
while the function is captured, to an object that is NumPy to every other thread and task. So are
the names for SciPy's special functions. The array API's namespace has the same stand-ins.
"""

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ...scheduler.ir.program import DTYPE_NAMES, Program
from ..capture.builder import NoContents, active_capture, refuse
from ..capture.closure_scan import Reach, names_in
from ..capture.functions import capture
from ..capture.rebinding import rebound
from ..capture.tracer import is_traced
from . import helpers
from .arranging import full
from .registry import implements, without_device
from .special import SPECIAL
from .ufuncs import promoted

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


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _array(a, dtype, copy=copy)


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
    "asarray": _asarray,
    "asanyarray": _asarray,
    "ascontiguousarray": _contiguous,
    "asfortranarray": _contiguous,
    "arange": helpers.arange,
    "linspace": _linspace,
}
_LIKE = ("zeros_like", "ones_like", "empty_like", "full_like")
_MAKERS = frozenset((*_ALWAYS, *_IF_TRACED, *_LIKE))
_CASTS = frozenset(dtype.name for dtype in DTYPE_NAMES) | {"bool_"}
_JOINERS = ("r_", "c_")
_NAMES = frozenset((*_MAKERS, *_CASTS, *_JOINERS, *SPECIAL))


def _is_wanted() -> bool:
    return _wanted.get() and active_capture() is not None


@functools.cache
def _maker(name: str) -> Callable[..., Any]:
    real = getattr(np, name)

    def make(*args: Any, **kwargs: Any) -> Any:
        kwargs = without_device(kwargs)
        if is_traced([*args, *kwargs.values()]):
            return (_ALWAYS | _IF_TRACED).get(name, real)(*args, **kwargs)
        array = real(*args, **kwargs)
        if name in _IF_TRACED or array.dtype not in DTYPE_NAMES:
            return array
        return _ALWAYS[name](*args, **kwargs) if name in _ALWAYS else helpers.asarray(array)

    return make


@functools.cache
def _stand_in(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: (_maker(name) if _is_wanted() else getattr(np, name))(
        *args, **kwargs
    )


@functools.cache
def _if_traced(real: Any, traced: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """With no `traced`, `real` is a scalar type, and casts."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not is_traced([*args, *kwargs.values()]):
            return real(*args, **kwargs)
        return traced(*args, **kwargs) if traced else helpers.asarray(args[0], real).copy()[()]

    return stand_in


class _Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        ends = [[item.start, item.stop] for item in items if isinstance(item, slice)]
        if not is_traced([*items, *ends]):
            return getattr(np, self._name)[key]
        if any(isinstance(item, str) for item in items):
            raise refuse(f"np.{self._name} takes no directive here; use `np.concatenate`")
        parts = [self._range(item) if isinstance(item, slice) else item for item in items]
        dtype = promoted(parts)
        arrays = [np.atleast_1d(helpers.asarray(part, dtype)) for part in parts]
        if self._name == "r_":
            return np.concatenate(arrays)
        return np.concatenate([x if x.ndim > 1 else x[:, None] for x in arrays], -1)

    def _range(self, item: slice) -> Any:
        if not is_traced([item.start, item.stop]):
            return np.r_[item]
        return helpers.arange(0 if item.start is None else item.start, item.stop, item.step or 1)


def _is_called(frame: types.FrameType) -> bool:
    """Whether the attribute that `frame` is reading is called where it stands.

    Anywhere else a scalar type must be itself, since code compares it by identity.
    """
    instructions = list(dis.get_instructions(frame.f_code))
    reading = [each for each in instructions if each.offset <= frame.f_lasti][-1]
    calls = (each.positions for each in instructions if each.opname == "CALL")
    start = reading.positions[::2] if reading.positions else (None, None)
    return None not in start and any(each and each[::2] == start for each in calls)


class _NumPy(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES or not _is_wanted():
            return getattr(np, name)
        if name in _CASTS and _is_called(sys._getframe(1)):
            return _if_traced(getattr(np, name))
        if name in _JOINERS:
            return _Joiner(name)
        return _stand_in(name) if name in _MAKERS else getattr(np, name)


class _SciPy(types.ModuleType):
    """`scipy` or `scipy.special`, by its name."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(sys.modules[self.__name__], name)
        if not _is_wanted():
            return found
        if name == "special":
            return _module_proxy(_SciPy, found.__name__)
        return _if_traced(found, SPECIAL[name]) if name in SPECIAL else found


class _Namespace(types.ModuleType):
    """The array API's. NumPy follows that standard, so only the makers of arrays differ."""

    def __getattr__(self, name: str) -> Any:
        if name not in _MAKERS or active_capture() is None:
            return getattr(np, name)
        return lambda *args, **kwargs: _lifted(_maker(name)(*args, **kwargs))


def _lifted(array: Any) -> Any:
    """So that an array which the namespace makes can be indexed and written like any other."""
    return array if is_traced(array) else helpers.asarray(array)


@functools.cache
def _module_proxy(kind: type[types.ModuleType], name: str) -> types.ModuleType:
    return kind(name)


implements("namespace")(lambda: _module_proxy(_Namespace, "timelane.array_api"))


def _replacements() -> list[tuple[Any, Any]]:
    pairs: list[tuple[Any, Any]] = [(getattr(np, name), _stand_in(name)) for name in _MAKERS]
    pairs.append((np, _module_proxy(_NumPy, "numpy")))
    if (special := sys.modules.get("scipy.special")) is not None:
        modules = sys.modules["scipy"], special
        pairs += [(each, _module_proxy(_SciPy, each.__name__)) for each in modules]
        for name, traced in SPECIAL.items():
            pairs.append((getattr(special, name), _if_traced(getattr(special, name), traced)))
    return pairs


def _bindings(reach: Reach) -> list[tuple[dict[str, Any], str, Any, Any]]:
    """The globals by which the user's code gets at those functions, and what to put there."""
    replacements = _replacements()
    return [
        (function.__globals__, name, real, other)
        for function in reach.functions
        for name in set(names_in(function.__code__))
        for real, other in replacements
        if any(function.__globals__.get(name) is each for each in (real, other))
        and (callable(real) or not _NAMES.isdisjoint(names_in(function.__code__)))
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
