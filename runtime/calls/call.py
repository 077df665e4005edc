"""One call of a module: the operation that runs its VM frames, from its inputs to its results."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...queues.fence import REACHED, Fence, Watch, check_timeout, fence_of, timed_out
from ...queues.loops.deadlines import Deadline
from ...queues.loops.wakers import Waker
from ...queues.memory.budget import uncharge
from ...queues.memory.storage import Storage
from ...queues.observers import Shapes
from ...queues.operation import RUNNING, WAITING, Site
from ...queues.pending import Pending
from ...queues.timeline.base import Point
from ...queues.timeline.callbacks import LOCK, Callback, Notice, deliver
from ...queues.timeline.semaphore import Milestone, Semaphore
from ..vm.translate import Frames
from .compiled import Entry
from .instance import Instance
from .issuer import TURN, Issuer, Stopped
from .signature import Outputs

ISSUE_AHEAD = 256
"""With fewer submissions pending, a call issues its work before its `wait=` is reached. With more,
it waits whole, which takes a fraction of the memory."""


def input_shapes(entry: Entry, inputs: Sequence[Any]) -> Shapes:
    arrays = (item.array if type(item) is Storage else item for item in inputs)
    shapes = (getattr(array, "shape", "pending") for array in arrays)
    return list(zip(entry.signature.input_names, shapes, strict=True))


class Call(Issuer):
    """It starts once its `Pending` inputs are ready and earlier calls on its state are over.

    While it is RUNNING, one thread owns its frames. It retires only after all of its parts have.
    """

    __slots__ = (
        "_entry",
        "function",
        "_outputs",
        "_inputs",
        "_sizes",
        "_frames",
        "_awaiting",
        "_alarm",
        "_deadline",
        "_turn",
        "_offered",
        "_ending",
    )

    kind = "module"

    def __init__(
        self, instance: Instance, entry: Entry, site: Site, waker: Waker | None, on_loop: bool
    ) -> None:
        """With `on_loop` a task awaits the call, and the VM resumes on that task's loop."""
        super().__init__(instance, site, waker, on_loop)
        self._entry: Any = entry
        self.function, self._outputs = entry.name, entry.signature.output_names
        if entry.has_host_calls:
            self._context = contextvars.copy_context()
        self._frames: Frames | None = None
        self._awaiting = REACHED
        self._alarm: Watch | None = None
        self._deadline: Deadline | None = None
        self._turn: tuple[Fence, Milestone] | None = None
        self._offered = self._ending = False

    def begin(
        self,
        inputs: Sequence[Any],
        snapshot: bool,
        wait: Fence,
        signal: Fence | None,
        timeout: float | None,
    ) -> None:
        """Check the inputs and submit, or raise and change nothing."""
        if timeout is not None:
            timeout = check_timeout(timeout)
        self._inputs, self._sizes, after = self._entry.signature.accept(inputs)
        if len(wait._points) > 1 or self.device._unsettled > ISSUE_AHEAD:
            after = Fence.join(after, wait)
        else:
            self.imported = wait
        if timeout == 0:
            after = Fence.join(after, wait, Semaphore(name="time to start").at(1))
        try:
            if snapshot:
                self._inputs = [self.snapshot(item) for item in self._inputs]
            self.submit(after, signal, also_waits=wait)
        except BaseException:
            if self.state is WAITING and self not in self.device._operations:
                self._free_all()
            raise
        if timeout == 0:
            self._expire(timeout)
        elif timeout is not None and not self.settled:
            self._deadline = Deadline(timeout, lambda: self._expire(timeout))
            if self.settled:
                self._deadline.clear()

    def _expire(self, timeout: float) -> None:
        self.cancel(timed_out(timeout, self.fence))

    def admit(self, wait: Fence) -> Fence:
        instance = self._instance
        instance.check_open()
        self.device._admit(self)
        instance.calls[self] = None
        if not self._entry.variables:
            return wait
        # These edges order calls and carry no failure: a turn ends however its call does.
        variables = [instance.variables[name] for name in self._entry.variables]
        # Variables that are used together share one turn, and a model's cache has dozens.
        turns = {id(variable.turn): variable.turn for variable in variables}
        earlier = self.join([*turns.values()])
        over = Milestone("the end of a call on the same state", (*earlier._points, (self, 1)))
        self._turn = earlier, over
        turn = fence_of((over, 1))
        for variable in variables:
            variable.turn = turn
        return wait if earlier is REACHED else Fence.join(wait, earlier)

    def start(self) -> None:
        inputs, self._inputs = self._inputs, []
        if Pending in map(type, inputs):
            inputs, self._sizes = self._entry.signature.resolve(inputs)
        storages = [item if type(item) is Storage else Storage.borrow(item) for item in inputs]
        self._frames = self._entry.routine(self, *storages, *self._sizes)
        del inputs, storages
        self._run()

    def _run(self) -> None:
        """Run the VM until it has to wait."""
        frames, error = self._frames, None
        assert frames is not None
        try:
            while self._error is None and error is None:
                try:
                    fence = frames.send(None)
                except StopIteration as stop:
                    self._collect(*stop.value)
                    break
                if fence is TURN:
                    self._resume(here=False)
                    return
                with LOCK:
                    error = fence._failure()
                    if error is not None or self._error is not None or fence.reached:
                        continue
                    self._awaiting, self._alarm = fence, Watch(fence, self._woken)
                    self.park()
                deliver((), self.device._rest)
                return
        except Stopped:
            pass
        except BaseException as raised:
            self.retire(raised)
            if not isinstance(raised, Exception):
                raise
            return
        if error is not None or not self._stores or not self._offer():
            self.retire(error)

    def _woken(self, error: BaseException | None) -> None:
        with LOCK:
            if not self.unpark():
                return
        if error is not None:
            self.retire(error)
        elif self._entry.has_control_flow:
            self._resume(here=True)
        else:
            self._run()  # Only its return is left, so there is nothing to gain on the loop.

    def _resume(self, here: bool) -> None:
        if self._on_loop and self._waker is not None and self._waker.post_portable(self._run):
            return
        if here:
            self._run()
        else:
            self.device._host_lanes.put(self._run, self.priority)

    def _collect(self, storages: Sequence[Storage], shapes: Sequence[tuple[int, ...]]) -> None:
        signature = self._entry.signature
        results = []
        for storage, shape, dtype in zip(storages, shapes, signature.output_dtypes):  # noqa: B905
            results.append(np.ndarray(shape, dtype, storage.array))
            uncharge(storage)
        for _, storage, _ in self._stores:
            uncharge(storage)
        if not self._undo_log:  # That is needed until the call can no longer be cancelled.
            self._free_all()
        self.result = signature.pack(results)

    def _offer(self) -> bool:
        """Leave it to the awaiting task to change the state, as it may be cancelled until then."""
        with LOCK:
            if not self._on_loop or self._waker is None or self._error is not None:
                return False
            if not self._waker.hold(self.accept):
                return False
            self._offered, listener, self._listener = True, self._listener, None
        if listener is not None:
            listener(None)
        return True

    def listen(self, listener: Callback) -> bool:
        """Have `listener` called when it is time to `accept`. Returns False if it is time now."""
        with LOCK:
            if self._offered or self._value or self._error is not None:
                return False
            self._listener = listener
            return True

    def accept(self) -> None:
        if self._offered:
            self.retire()

    def rescue(self) -> None:
        waker = self._waker
        if waker is not None and not waker.is_running():
            waker.run_portable()

    def _abandon(self, error: BaseException | None) -> None:
        with LOCK:
            owned = self.state is RUNNING and not self._offered
        if owned:
            self._cancel_parts()
        else:
            self.retire()

    def _settle(self, error: BaseException | None, notices: list[Notice]) -> None:
        if self._value or self._error is not None:
            return
        # Under the lock, so that a call either takes effect or is cancelled, never both.
        if error is None:
            for variable, storage, ready in self._stores:
                variable.commit(storage, ready)
        elif error is self.imported._failure():
            self._inherited = error
        super()._settle(error, notices)
        if self._deadline is not None:
            self._deadline.clear()

    def retire(self, error: BaseException | None = None) -> None:
        """The VM has ended, or will never go on."""
        with LOCK:
            if self._ending:
                return
            self._ending = True
            if self._offered and self._waker is not None:
                self._waker.let_go(self.accept)
        if self._alarm is not None:
            self._alarm.close()
        self._frames = self._alarm = None
        if error is not None or self._error is not None:
            self._cancel_parts(error)
        notices: list[Notice] = []
        with LOCK:
            busy = self._busy
            # A failure is told last if it can be, so that the caller sees the memory come back.
            if busy or error is None:
                self._settle(error, notices)
            resting = busy and self.state is RUNNING
            if busy:
                self._when_idle = self._retire_whole
            if resting:
                self.park()
        if not busy:
            self._retire_whole(error)
        deliver(notices, self.device._rest if resting else None)

    def retire_after_fork(self) -> None:
        self._ending, self._busy, self._when_idle = False, 0, None
        super().retire_after_fork()

    def _retire_whole(self, error: BaseException | None) -> None:
        if not self._value:
            self._roll_back()
        self._free_all()
        super().retire(error)

    def release(self) -> None:
        super().release()
        self._inputs, self._awaiting, self._entry = [], REACHED, None
        turn, self._turn = self._turn, None
        self._instance.forget(self)
        if turn is not None:
            turn[1].reach_after(turn[0])

    def outcome(self, keys: Sequence[int | str] = ()) -> Any:
        if keys and self._value and len(self._outputs) == 1:
            # A lone output comes back bare, but a Pending still names it as one of several.
            Outputs([self.result], self._outputs)[keys[0]]
            keys = keys[1:]
        return super().outcome(keys)

    def input_shapes(self) -> Shapes:
        """Only until it starts."""
        return input_shapes(self._entry, self._inputs)

    def label(self) -> str:
        return f"call of {self.function!r}"

    def _needs(self, value: int) -> Sequence[Point] | None:
        parts = ((part, 1) for part in self._parts)
        return [*self.wait._points, *self._awaiting._points, *parts]
