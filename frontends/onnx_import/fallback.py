"""Host calls that run ONNX nodes on the onnx package's reference evaluator.

This file does not import onnx, so that loading a saved module does not.
"""

import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np

from ...errors import Cancelled, Error, InputError
from ...scheduler.ir.program import Array, DType, Program, walk
from ..numpy_api.helpers import HostFunction
from .workers import NoInterpreter, Worker, Workers, shared_workers


class Fallback(HostFunction):
    """`model` is a serialised ONNX model that holds a node of the operator `operator`.

    Its inputs and outputs are the host call's, in order. The two fields are all there is to save.
    """

    def __init__(self, operator: str, model: bytes) -> None:
        self.operator = self.__qualname__ = self.__name__ = operator
        self.model = model
        self.fn = self.__call__

    def __reduce__(self) -> tuple[type["Fallback"], tuple[str, bytes]]:
        return Fallback, self.as_data()

    def as_data(self) -> tuple[str, bytes]:
        return self.operator, self.model

    def __call__(self, *arrays: Array) -> Any:
        return self.timelane_interruptible()(*arrays)

    def timelane_interruptible(self) -> "_Evaluation":
        """What a host call runs in its place."""
        self._workers = shared_workers()  # They last for as long as this does.
        return _Evaluation(self, self._workers)

    def unpack(self, returned: Any, types: list[tuple[tuple[Any, ...], DType]]) -> list[Array]:
        try:
            pairs = zip(returned, types, strict=True)
            arrays = [np.array(item, dtype, order="C") for item, (_, dtype) in pairs]
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{self.operator} gave results of another kind: {error}") from None
        for array, (shape, _) in zip(arrays, types, strict=True):
            if array.shape != tuple(shape):
                raise InputError(
                    f"{self.operator} should give shape {shape}, but gave {array.shape}"
                )
        return arrays


class _Evaluation:
    """One run of a fallback, which another thread can end."""

    def __init__(self, fallback: Fallback, workers: Workers) -> None:
        self._node, self._workers = (fallback.operator, fallback.model), workers
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._worker: Worker | None = None
        """The one to kill. It is set and cleared under the lock, as others may use it next."""

    def __call__(self, *arrays: Array) -> Any:
        try:
            worker = self._workers.take(self._stopped)
        except NoInterpreter:
            return self._run_here(arrays)
        is_usable = True
        try:
            with self._lock:
                self._check()
                self._worker, is_usable = worker, False
            reply = worker.ask(*self._node, arrays)
            with self._lock:
                self._worker, is_usable = None, not self._stopped.is_set()
        finally:
            self._workers.give_back(worker, is_usable)
        if isinstance(reply, Error):
            raise reply
        return reply

    def _run_here(self, arrays: Sequence[Array]) -> Any:
        """This can be stopped only between the lines of the evaluator's Python."""
        from .evaluator import evaluate, evaluator_of

        def watch(frame: FrameType, event: str, argument: object) -> Any:
            if not str(frame.f_globals.get("__name__")).startswith("onnx.reference"):
                return None
            self._check()
            return watch

        evaluator_of(*self._node)  # Its imports must not be left half done.
        before = sys.gettrace()
        sys.settrace(watch)
        try:
            return evaluate(*self._node, arrays)
        finally:
            sys.settrace(before)

    def _check(self) -> None:
        if self._stopped.is_set():
            raise Cancelled("the call has ended")

    def interrupt(self) -> None:
        """Returns at once. Safe from any thread, and to repeat."""
        with self._lock:
            self._stopped.set()
            if self._worker is not None:
                self._worker.kill()


def host_function_from(data: Any) -> HostFunction:
    """The inverse of `as_data`."""
    if isinstance(data, tuple):
        return Fallback(*data)
    function = HostFunction(data["fn"], (), None)
    vars(function).update(data)
    return function


def fallback_operators(program: Program) -> list[str]:
    """The operators that `program` leaves to the reference evaluator."""
    calls = (op.attrs.get("fn") for each in program.routines() for op in walk(each.body))
    return sorted({call.operator for call in calls if isinstance(call, Fallback)})
