"""Modules: compiled functions that can be awaited."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..errors import Cancelled, DeviceClosed, InputError
from ..frontends.capture.builder import active_capture
from ..frontends.capture.spec import Spec
from ..frontends.numpy_api.inlining import call_program
from ..frontends.numpy_api.state import State
from ..queues.fence import REACHED, Fence, Waitable, as_fence, block_until_settled, check_timeout
from ..queues.loops.blocking import call_helpers
from ..queues.loops.wakers import Waker, current_waker, running_waker
from ..queues.memory.storage import Storage
from ..queues.observers import AUDIENCE, Shapes
from ..queues.operation import Site, caller_site
from ..queues.pending import Pending
from ..queues.queue import whole_number
from ..queues.timeline.callbacks import from_finalizer
from ..scheduler.compile import Options
from ..scheduler.ir.program import Array, Program
from .calls.call import Call, input_shapes
from .calls.compiled import Compiled, Entry
from .calls.inline import run_inline
from .calls.instance import Instance
from .devices import Device, default_device
from .tlm.contents import save as save_program

MAX_PRIORITY = 2**31
_PLAIN = (None, None, 0, None)


class Module:
    """Compiled functions with their weights and state, from `compile` or `load`.

    It is tied to no event loop, and is safe from any thread.
    """

    def __init__(self, compiled: Compiled) -> None:
        self._compiled: Compiled | None = compiled
        self._instance = Instance(compiled)
        self._signatures = {name: entry.signature for name, entry in compiled.entries.items()}
        names = list(self._signatures)
        self._default = "main" if "main" in names else names[0] if len(names) == 1 else None
        self._states: dict[str, State] = {}

    @property
    def inputs(self) -> Mapping[str, Spec]:
        """The inputs of the default function, or else of the first, in order."""
        return self._signatures[self._default or next(iter(self._signatures))].inputs

    @property
    def outputs(self) -> Mapping[str, Spec]:
        """The outputs of the same function as `inputs`."""
        return self._signatures[self._default or next(iter(self._signatures))].outputs

    async def invoke(
        self,
        *inputs: Any,
        function: str | None = None,
        wait: Waitable = None,
        signal: Fence | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Any:
        """Run a function on inputs given by position, or by name in one mapping.

        The inputs are borrowed until this returns or raises. Cancelling it cancels the work, and so
        does `timeout`, which counts time spent queueing. A higher `priority` goes first.
        """
        waker, entry = current_waker(), self._entry(function)
        if entry.may_inline and (wait, signal, priority, timeout) == _PLAIN:
            run = run_observed if AUDIENCE.observers else run_inline
            result = run(entry, self._instance.device, inputs)
            if result is not None:
                await waker.checkpoint()
                return result
        call = self._call(entry, caller_site(), waker, True, priority)
        call.begin(inputs, False, REACHED if wait is None else as_fence(wait), signal, timeout)
        try:
            if call.settled:
                await waker.checkpoint()
            else:
                sleeper = waker.sleeper()
                call_helpers(None)
                await (sleeper.sleep(None) if call.listen(sleeper.wake) else waker.checkpoint())
                call.accept()
        except BaseException:
            error = Cancelled(f"the task that awaited the {call.label()} was cancelled")
            from_finalizer(partial(call.cancel, error))  # The collector ends a dead loop's tasks.
            raise
        return call.outcome()

    def submit(
        self,
        *inputs: Any,
        function: str | None = None,
        wait: Waitable = None,
        signal: Fence | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Pending:
        """Like `invoke`, but copies the inputs and returns at once. It needs no event loop."""
        call = self._call(self._entry(function), caller_site(), running_waker(), False, priority)
        call.begin(inputs, True, as_fence(wait), signal, timeout)
        return Pending(call)

    def __call__(
        self,
        *inputs: Any,
        function: str | None = None,
        wait: Waitable = None,
        signal: Fence | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Any:
        """Like `invoke`, but blocks. Inside a traced function, the module becomes part of it."""
        entry = self._entry(function)
        if active_capture() is not None:
            return self._embed(entry, inputs)
        if entry.may_inline and (wait, signal, priority, timeout) == _PLAIN:
            run = run_observed if AUDIENCE.observers else run_inline
            result = run(entry, self._instance.device, inputs)
            if result is not None:
                return result
        call = self._call(entry, caller_site(), None, False, priority)
        call.begin(inputs, False, as_fence(wait), signal, timeout)
        try:
            if not call.settled:
                block_until_settled(
                    call.fence, None, "await module.invoke(...)", check_timeout(timeout)
                )
        except BaseException:
            call.cancel(Cancelled(f"the blocking {call.label()} was interrupted"))
            raise
        return call.outcome()

    def ir(self, stage: str = "flow") -> str:
        """The program as text: its "input", or after the stage "flow", "stream", "hal" or "vm"."""
        return self._code().text(stage)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the functions, weights and initial state to one .tlm file, atomically. Blocks."""
        save_program(self._code().source, path)

    def instance(self) -> Module:
        """A module with the same code and weights but fresh state. Its calls batch with these."""
        return Module(self._code())

    def close(self) -> Fence:
        """Refuse new calls. The fence is reached once the others are over and all is freed."""
        self._compiled, self._states = None, {}
        return self._instance.close()

    def __repr__(self) -> str:
        heads = (f"{name}({', '.join(s.input_names)})" for name, s in self._signatures.items())
        return f"<Module {', '.join(heads)}{', closed' * (self._compiled is None)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the state that the calls so far leave, and runs on the default device."""
        compiled, variables = self._code(), self._instance.variables
        state = {name: variable.copy_out() for name, variable in variables.items()}
        return _restore, (compiled.source, compiled.options, state)

    def _code(self) -> Compiled:
        compiled = self._compiled
        if compiled is None:
            raise DeviceClosed("the module is closed")
        return compiled

    def _entry(self, function: str | None) -> Entry:
        entries = self._code().entries
        try:
            return entries[self._default if function is None else function]  # type: ignore[index]
        except (KeyError, TypeError):
            raise InputError(
                f"function= must be one of {list(entries)}, but got {function!r}"
            ) from None

    def _call(
        self, entry: Entry, site: Site, waker: Waker | None, on_loop: bool, priority: int
    ) -> Call:
        call = Call(self._instance, entry, site, waker, on_loop)
        if priority != 0:
            call.priority = whole_number("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
        return call

    def _embed(self, entry: Entry, inputs: Sequence[Any]) -> Any:
        source = self._code().source
        for name, initial in source.globals.items():
            if name not in self._states:
                self._states[name] = State(initial)
        arranged = entry.signature.arrange(inputs)
        return entry.signature.pack(call_program(source, entry.name, arranged, self._states))


def run_observed(entry: Entry, device: Device, args: Sequence[Any]) -> Any:
    """`run_inline`, for when someone is watching."""

    def shapes() -> Shapes:
        return input_shapes(entry, entry.signature.arrange(args))

    start = time.monotonic_ns()
    result = run_inline(entry, device, args)
    if result is not None:
        end = time.monotonic_ns()
        for observer in AUDIENCE.observers:
            observer.ran_inline(device, entry.name, shapes, start, end)
    return result


def _restore(source: Program, options: Options, state: Mapping[str, Array]) -> Module:
    module = Module(Compiled(source, default_device(), options))
    for name, array in state.items():
        module._instance.variables[name].commit(Storage.borrow(array.copy()), REACHED)
    return module
