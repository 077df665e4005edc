"""Variables that outlive a call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import InputError
from ...scheduler.ir.program import DTYPE_NAMES, Array, Op, TensorType, Value, unique_name
from ..capture.builder import Capture, active_capture, refuse
from ..capture.shaping import stretch
from ..capture.tracer import Tracer
from .ufuncs import as_array, convert, promoted


class State:
    """An array of fixed shape and dtype that a module keeps from call to call.

    Each module, and each `module.instance()`, starts with its own copy of `initial`. Outside a
    traced function it keeps a value too, so that the same function runs as plain NumPy.
    """

    def __init__(self, initial: Any) -> None:
        array = np.asarray(initial)
        if array.dtype.newbyteorder("=") not in DTYPE_NAMES:
            raise InputError(f"state holds bools, integers or floats, but got {array.dtype}")
        self._initial = np.array(array, np.dtype(array.dtype.newbyteorder("=").str), order="C")
        self._untraced = self._initial

    @property
    def initial(self) -> Array:
        """What each module starts with. It is read-only."""
        view = self._initial.view()
        view.flags.writeable = False
        return view

    def get(self) -> Any:
        """A copy of the current value. Changing a slice of it and `set` costs only that slice."""
        capture = active_capture()
        if capture is None:
            return self._untraced.copy()
        return as_array(Tracer(current_value(capture, self)))

    def set(self, value: Any) -> None:
        """Replace the value. `value` is broadcast, and converted if that keeps its kind."""
        capture, initial = active_capture(), self._initial
        if capture is None:
            fresh = np.empty_like(initial)
            try:
                np.copyto(fresh, value, "same_kind")
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(
                    f"cannot set state of {initial.dtype}{initial.shape}: {error}"
                ) from None
            self._untraced = fresh
            return
        if not np.can_cast(promoted([value, initial.dtype.type()]), initial.dtype, "same_kind"):
            raise refuse(f"cannot set state of {initial.dtype} to {value!r}; use `.astype`")
        current_value(capture, self)
        capture.scope.states[self] = stretch(convert(value, initial.dtype), initial.shape)


def current_value(capture: Capture, state: State) -> Value:
    """A function loads each state variable once."""

    def load() -> Value:
        if state not in capture.state_names:
            name = capture.state_names[state] = unique_name("state", capture.program.globals)
            capture.program.globals[name] = state.initial
        type = TensorType(state.initial.shape, state.initial.dtype)
        op = Op("global.load", (), [type], {"name": capture.state_names[state]})
        capture.scopes[0].block.ops.insert(0, op)
        return op.result

    return threaded(capture, state, load)


def threaded(capture: Capture, variable: object, first: Callable[[], Value]) -> Value:
    """The value here of a variable that is passed through all branches and loops.

    `first` gives its value at the top of the function, if nothing has used it before.
    """
    value = None
    for scope in capture.scopes:
        if variable not in scope.states:
            value = first() if value is None else Value(value.type) if scope.loops else value
            scope.states[variable] = scope.first_states[variable] = value
        value = scope.states[variable]
    assert value is not None
    return value
