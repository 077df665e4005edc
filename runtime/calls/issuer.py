"""What VM code does to a device: it issues queue operations on behalf of one call."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import DeviceClosed, Overloaded
from ...frontends.numpy_api.helpers import HostFunction
from ...queues.fence import REACHED, Fence, fence_of
from ...queues.loops.wakers import Waker
from ...queues.memory.budget import free, unuse, use
from ...queues.memory.storage import Storage
from ...queues.operation import RETIRED, Operation, Site
from ...queues.ops.allocation import Alloca, Dealloca
from ...queues.ops.execution import Execute
from ...queues.ops.host_call import HostCall
from ...queues.timeline.callbacks import LOCK, Callback, Notice, deliver
from ..devices import Device, Recorded
from .instance import Instance
from .undo_log import UndoLog
from .variables import Variable

MAX_AHEAD = 24
"""How many operations a loop may have in flight before it waits for the oldest."""
TURN_EVERY = 16
"""A loop whose work all runs inline lets others have a turn after this many iterations."""

TURN = Fence()
"""Yielded in place of a fence, to be resumed as soon as others have run."""

Types = Sequence[tuple[tuple[int, ...], str]]


class Stopped(Exception):
    """Unwinds the VM of a call that has been cancelled."""


class Issuer(Operation):
    """An operation that is made of others."""

    __slots__ = (
        "imported",
        "_instance",
        "_parts",
        "_busy",
        "_when_idle",
        "_taken",
        "_stores",
        "_undo_log",
        "_waker",
        "_context",
        "_on_loop",
        "_laps",
    )

    device: Device

    def __init__(self, instance: Instance, site: Site, waker: Waker | None, on_loop: bool) -> None:
        super().__init__(instance.device, site)
        self.imported = REACHED
        """The caller's `wait=`."""
        self._instance = instance
        self._waker = waker
        self._on_loop = on_loop
        self._context: contextvars.Context | None = None
        self._parts: list[Operation] = []
        self._busy = self._laps = 0
        self._when_idle: Callback | None = None
        self._taken: list[weakref.ref[Storage]] = []
        self._stores: tuple[tuple[Variable, Storage, Fence], ...] = ()
        self._undo_log: UndoLog | None = None

    def _issue(self, part: Operation, wait: Fence) -> Fence:
        with LOCK:
            if self._error is not None:
                raise Stopped
            self._parts.append(part)
            self._busy += 1
        try:
            part.submit(wait)
        except DeviceClosed:
            with LOCK:
                self._parts.remove(part)
                self._busy -= 1
            raise
        if self._error is not None:
            self._cancel_parts()
        return REACHED if part._value else fence_of((part, 1))

    def part_retired(self, notices: list[Notice]) -> None:
        self._busy -= 1
        if not self._busy and self._when_idle is not None:
            notices.append(((self._when_idle,), None))
            self._when_idle = None

    def _cancel_parts(self, error: BaseException | None = None) -> None:
        error = self._error or error
        assert error is not None
        notices: list[Notice] = []
        with LOCK:
            for part in self._parts:
                if part in self.device._operations:
                    part._fail(error, notices)
        deliver(notices)

    def snapshot(self, item: Any) -> Any:
        """A copy of an input that is an array, counted against the memory limit."""
        if type(item) is not np.ndarray:
            return item
        storage, budget = Storage(item.nbytes), self.device._budget
        with LOCK:
            if not budget.fits(item.nbytes):
                raise Overloaded(
                    f"a copy of an input needs {item.nbytes} bytes, but {budget.live} of the "
                    f"memory_limit of {budget.limit} bytes are in use"
                )
            budget.grant((storage,), self)
        self._taken.append(weakref.ref(storage))
        storage.array = np.ndarray(item.shape, item.dtype, storage.array)
        storage.array[...] = item
        return storage

    def join(self, fences: Sequence[Fence]) -> Fence:
        unmet = [fence for fence in fences if not fence.reached]
        if len(unmet) <= 1:
            return unmet[0] if unmet else REACHED
        points = (point for fence in unmet for point in fence._points)
        return fence_of(*{point: None for point in points if point[0]._value < point[1]})

    def alloca(self, nbytes: Sequence[int], pooled: Sequence[bool], wait: Fence) -> tuple[Any, ...]:
        storages = [Storage(size, 0 if reused else None) for size, reused in zip(nbytes, pooled)]  # noqa: B905
        self._taken += map(weakref.ref, storages)
        budget = self.device._budget
        with LOCK:
            if not budget.waiting and budget.fits(sum(nbytes)) and wait.reached:
                budget.grant(storages, self)
                return (*storages, REACHED)
        return (*storages, self._issue(Alloca(self.device, self.site, self, storages, self), wait))

    def dealloca(self, storage: Storage, wait: Fence) -> Fence:
        # Work that has begun keeps its storages by itself, until it ends.
        if all(t._value >= v or (type(t) is Execute and t.has_begun) for t, v in wait._points):
            free(storage)
            return REACHED
        return self._issue(Dealloca(self.device, self.site, self, storage), wait)

    def execute(
        self,
        commands: Recorded,
        sizes: Sequence[int],
        storages: Sequence[Storage],
        wait: Fence,
        undoable: Sequence[tuple[Any, ...]],
    ) -> Fence:
        executor = commands.executor(sizes, storages, wait.reached, self._on_loop)
        if undoable and self._undo_log is not None:
            self._undo_log.note(executor, storages, undoable)
        return self._issue(Execute(self.device, self.site, self, executor, storages), wait)

    def host_call(
        self, fn: HostFunction, storages: Sequence[Storage], wait: Fence, takes: Types, gives: Types
    ) -> tuple[Any, ...]:
        types = [(shape, np.dtype(dtype)) for shape, dtype in gives]
        results = [Storage(int(np.prod(shape)) * dtype.itemsize) for shape, dtype in types]
        assert self._context is not None
        part = _TensorCall(self, fn, storages, takes, results, types, self._context.copy())
        return (*results, self._issue(part, wait))

    def load(self, name: str) -> tuple[Storage, Fence]:
        variable = self._instance.variables[name]
        if self._undo_log is None:
            self._undo_log = UndoLog()
        self._undo_log.watch(variable.storage)
        return variable.storage, variable.ready

    def store(self, name: str, storage: Storage, ready: Fence) -> None:
        """Takes effect only if the whole call succeeds."""
        self._stores += ((self._instance.variables[name], storage, ready),)

    def pace(self) -> Fence | None:
        """Once an iteration: what to wait for, so as not to run far ahead or hog the thread."""
        with LOCK:
            parts = self._parts = [p for p in self._parts if p.state is not RETIRED or not p._value]
        if self._undo_log is not None and self._undo_log.is_full:
            return self.join([part.fence for part in parts])
        for part in parts:
            if part._error is not None or len(parts) > MAX_AHEAD:
                return part.fence
        self._laps += 1
        if self._laps % TURN_EVERY:
            return None
        if self._laps > len(self._taken) // 2:
            self._taken = [ref for ref in self._taken if ref() is not None]
            self._laps = 0
        return TURN

    def paced(self) -> None:
        """What `pace` gave has been reached."""
        if self._undo_log is not None and self._undo_log.is_full:
            self._undo_log.compact()

    def _roll_back(self) -> None:
        """Undo the call's writes to state. None of its kernels may be running."""
        if self._undo_log is not None:
            self._undo_log.roll_back()

    def _free_all(self) -> None:
        """Take back the call's memory now, though a traceback or a lane may still refer to it."""
        for ref in self._taken:
            if (storage := ref()) is not None and storage.budget is not None:
                free(storage)

    def release(self) -> None:
        self._parts, self._taken, self._undo_log, self._stores = [], [], None, ()
        self._waker = self._context = None


class _TensorCall(HostCall):
    """A host call whose arguments and results are tensors of a call."""

    __slots__ = ("_function", "_storages", "_takes", "_results", "_types")

    def __init__(
        self,
        owner: Issuer,
        function: HostFunction,
        storages: Sequence[Storage],
        takes: Types,
        results: Sequence[Storage],
        types: list[Any],
        context: contextvars.Context,
    ) -> None:
        super().__init__(owner.device, owner.site, owner, function.fn, (), context, owner._waker)
        self._fn = self._function = function
        self._storages, self._takes, self._results, self._types = storages, takes, results, types

    def start(self) -> None:
        # Copies, because the callable may keep its arguments, and the memory may be written later.
        use(self._storages)
        try:
            pairs = zip(self._storages, self._takes, strict=True)
            self._args = tuple(
                s.bytes().view(dtype).reshape(shape).copy() for s, (shape, dtype) in pairs
            )
        finally:
            unuse(self._storages)
        self._storages = ()
        super().start()

    def _finish(self, result: Any, error: BaseException | None) -> None:
        if error is None:
            try:
                arrays = self._function.unpack(result, self._types)
            except Exception as mismatch:
                error = mismatch
            else:
                for storage, array in zip(self._results, arrays, strict=False):
                    storage.adopt(array)
        super()._finish(None, error)

    def release(self) -> None:
        super().release()
        self._storages = self._results = ()
