"""What every traced value has: Python's operators, NumPy's hooks, and a type to pass for."""

import math
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from ...errors import CompileError
from ...support.parameter_files import name_of
from .builder import listener, no_contents, package_of, refuse
from .trees import leaves

HANDLERS: dict[object, Callable[..., Any]] = {}
"""What each NumPy function, and each hook of an array, does with traced values."""

HOST_CALL = (
    "`tl.host_call(fn, x, result=tl.Spec(shape, dtype))`, with None for a size that depends on "
    "the data"
)

BINARY_OPERATORS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "matmul": np.matmul,
}
_OTHER_OPERATORS: dict[str, Any] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}


def dispatch(key: object, *args: Any) -> Any:
    """Call a handler. The listener's hook has nothing to see there, and would slow it fivefold."""
    hook = sys.getprofile()
    if hook is None or getattr(hook, "__self__", hook) is not listener():
        return HANDLERS[key](*args)
    sys.setprofile(None)
    try:
        return HANDLERS[key](*args)
    except CompileError as error:
        for name in filter(None, map(name_of, leaves(args))):
            error.add_note(f"One operand is the parameter {name}.")
        raise
    finally:
        sys.setprofile(hook)


class Traced:
    __slots__ = ()
    __array_priority__ = 1000

    def examples(self) -> Sequence[Any]:
        """A value of each type that this may stand for, the likeliest first."""
        raise NotImplementedError

    def ask(self, question: Callable[[Any], Any]) -> Any:
        """The answer to a question about its type, as the function would get it untraced."""
        first, *others = map(question, self.examples())
        if any(other != first for other in others):
            raise refuse(
                "this value has no axes, and may be a scalar or an array, so a test of its type "
                "could go either way. Test `np.ndim(x) == 0`, or make it an array with "
                "`tl.asarray`; for an argument, give an example such as `np.float32(0)` in place "
                "of its Spec"
            )
        return first

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance`, `match`, `np.isscalar` and `singledispatch` all fall back on this."""
        asker = sys._getframe(1)
        while asker.f_back and asker.f_globals.get("__name__") == "abc":
            asker = asker.f_back
        package = package_of(asker.f_globals.get("__name__"))
        if package == "timelane" or (watcher := listener()) is None:
            return type(self)
        if asker.f_code.co_name == "isscalar":
            self.ask(np.isscalar)
        elif package == "functools" or watcher.is_users(asker):
            self.ask(type)
        return type(self.examples()[0])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return dispatch(np.ufunc, ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch("function", function, args, kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise no_contents(
            "a traced value has no contents yet, so NumPy cannot turn it into an array. To index "
            "or update a plain array with it, write `tl.asarray(array)[index]`; to build an array "
            "from traced values, use `tl.asarray` or `np.stack`; for an array that outlives the "
            "call use `tl.State`; for a product of sizes use `math.prod`; to run other code on "
            "it, use " + HOST_CALL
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

    __index__ = __round__ = __trunc__ = _no_number

    # A line that logs `"%.3f" % loss` or `"%d" % rows` can stay too. It shows nan or -1.
    def __float__(self) -> float:
        return math.nan if _is_for_text(sys._getframe(1)) else self._no_number()

    def __int__(self) -> int:
        return -1 if _is_for_text(sys._getframe(1)) else self._no_number()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise refuse(
            f"a traced value has no contents yet, so it cannot be pickled; use {HOST_CALL}"
        )

    def __repr__(self) -> str:
        if (watcher := listener()) is not None:
            watcher.note_text(sys._getframe(1))
        return self.describe()

    def __format__(self, specification: str) -> str:
        """So that a line which logs `f"{loss:.3f}"` can stay."""
        if (watcher := listener()) is not None:
            watcher.note_text(sys._getframe(1))
        return self.describe()

    def describe(self) -> str:
        raise NotImplementedError

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        return dispatch("operator", ufunc, operands)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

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
    __rfloordiv__: Callable[..., Any]
    __mod__: Callable[..., Any]
    __rmod__: Callable[..., Any]


class Compound(Traced):
    """A traced array that is made of several tensors."""


def _is_for_text(asker: FrameType) -> bool:
    watcher = listener()
    if watcher is None or not watcher.is_formatting(asker):
        return False
    watcher.note_text(asker)
    return True


def _install_operators() -> None:
    def method(ufunc: np.ufunc, swap: bool = False) -> Callable[..., Any]:
        return lambda self, *other: self._operate(
            ufunc, *((*other, self) if swap else (self, *other))
        )

    for name, ufunc in (BINARY_OPERATORS | _OTHER_OPERATORS).items():
        setattr(Traced, f"__{name}__", method(ufunc))
    for name, ufunc in BINARY_OPERATORS.items():
        setattr(Traced, f"__r{name}__", method(ufunc, swap=True))


_install_operators()
