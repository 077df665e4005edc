"""Modules: compiled functions that can be awaited."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..errors import Cancelled
from ..frontends.capture.builder import active_capture
from ..frontends.capture.spec import Spec
from ..frontends.numpy_api.inlining import call_program
from ..frontends.numpy_api.state import State
from ..queues.loops.current import awaiting_site, no_loop, running_waker
from ..queues.loops.fence import Fence, Waitable, fence_of
from ..queues.loops.waiting import block_until_settled, until_settled
from ..queues.pending import Pending
from ..queues.states import OFFERED
from ..queues.timeline.sites import caller_site
from ..queues.timeline.steps import from_finalizer, step
from ..scheduler.compile import Options
from ..scheduler.ir.program import Array, Program
from .calls.call import Call
from .calls.compiled import Compiled
from .calls.entry import Entry
from .calls.loaded import Loaded
from .devices import default_device
from .tlm.contents import save as save_program
from .tlm.pickles import from_pickle, to_pickle

READING_POLL = 0.0002
"""Seconds between looks at whether the kernels of a failed call have left its inputs."""


class Module:
    """Compiled functions with their weights and state, from `compile` or `load`.

    It is tied to no event loop, and is safe from any thread.
    """

    def __init__(self, compiled: Compiled, state: Mapping[str, Array] | None = None) -> None:
        self.loaded = Loaded(compiled, state or {})
        self._signatures = {name: entry.signature for name, entry in compiled.entries.items()}
        names = list(self._signatures)
        self._described = self._signatures["main" if "main" in names else names[0]]
        first = compiled.source.functions[names[0]]
        self._metadata = dict(first.attrs.get("metadata", ()))
        self._states: dict[str, State] = {}

    @property
    def inputs(self) -> Mapping[str, Spec]:
        """The inputs of the default function, or else of the first, in order."""
        return self._described.inputs

    @property
    def outputs(self) -> Mapping[str, Spec]:
        """The outputs of the same function as `inputs`."""
        return self._described.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """What the model's file says about it. A saved module keeps this."""
        return dict(self._metadata)

    async def invoke(
        self,
        *inputs: Any,
        function: str | None = None,
        wait: Waitable = None,
        signal: Fence | None = None,
        priority: int = 0,
        timeout: float | None = None,
        named: bool = False,
    ) -> Any:
        """Run a function on inputs given by position, or by name in one mapping.

        The inputs are borrowed until this returns or raises. Cancelling it cancels the work, and so
        does `timeout`, which counts time spent queueing. A higher `priority` goes first. With
        `named`, the result is a dict, however many outputs there are.
        """
        waker = running_waker() or no_loop()
        loaded = self.loaded
        call = Call(loaded.instance, loaded.entry(function), inputs, waker)
        call.task_loop = waker
        if wait is not None or priority != 0 or timeout is not None:
            call.set_options(wait, priority, timeout)
        is_small = call.plan is not None and call.plan.is_small
        if not is_small or call.ledger.observers:
            call.site = awaiting_site(waker)
        try:
            step(call.submit, signal)
            if not call.value and call.site is None:
                call.site = awaiting_site(waker)
            # Every call gives other tasks a turn. For a small one, that is usually all the wait.
            if is_small or call.state is OFFERED or call.is_settled:
                await waker.checkpoint()
            while not call.value and (choices := step(call.accept)):
                await until_settled(choices, None)
            if call.error is not None and step(call.is_reading):
                await waker.pause_until(lambda: not step(call.is_reading), READING_POLL)
        except GeneratorExit:  # The collector ends the tasks of a dead loop.
            from_finalizer(partial(call.fail, Cancelled("the task of the call was destroyed")))
            raise
        except BaseException:
            step(call.fail, Cancelled(f"the task that awaited the {call.label()} was cancelled"))
            if step(call.is_reading):
                await waker.pause_until(lambda: not step(call.is_reading), READING_POLL)
            raise
        return call.hand_over(named)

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
        call = Call(self.loaded.instance, self.loaded.entry(function), inputs, running_waker())
        call.site = caller_site()
        call.set_options(wait, priority, timeout)
        call.take_snapshot()
        try:
            step(call.submit, signal)
            return Pending(call)
        except BaseException:
            step(call.fail, Cancelled(f"the submission of the {call.label()} was interrupted"))
            raise

    def __call__(
        self,
        *inputs: Any,
        function: str | None = None,
        wait: Waitable = None,
        signal: Fence | None = None,
        priority: int = 0,
        timeout: float | None = None,
        named: bool = False,
    ) -> Any:
        """Like `invoke`, but blocks. Inside a traced function, the module becomes part of it."""
        entry = self.loaded.entry(function)
        if active_capture() is not None:
            return entry.signature.pack(self._inline(entry, inputs), named)
        call = Call(self.loaded.instance, entry, inputs, None)
        call.site = caller_site()
        if wait is not None or priority != 0 or timeout is not None:
            call.set_options(wait, priority, timeout)
        try:
            step(call.submit, signal)
            if not call.value:
                points, instead = call.fence.points, "await module.invoke(...)"
                block_until_settled(points, None, instead, expires=call.expires)
                _block_while_reading(call)
        except BaseException:
            step(call.fail, Cancelled(f"the blocking {call.label()} was interrupted"))
            _block_while_reading(call)
            raise
        return call.hand_over(named)

    def ir(self, stage: str = "flow") -> str:
        """The program as text: its "input", or after the stage "flow", "stream", "hal" or "vm"."""
        return self.loaded.compiled.text(stage)

    def save(self, path: str | os.PathLike[str], state: bool = False) -> None:
        """Write the functions, weights and initial state to one .tlm file, atomically. Blocks.

        With `state`, the state that the calls so far leave takes the place of the initial one.
        """
        source = self.loaded.compiled.source
        if state:
            source = source.copy()
            source.globals.update(self.loaded.read_state())
        save_program(source, path)

    def instance(self) -> Module:
        """A module with the same code and weights but fresh state. Its calls batch with these."""
        return Module(self.loaded.compiled)

    def close(self) -> Fence:
        """Refuse new calls. The fence is reached once the others are over and all is freed."""
        self._states = {}
        return fence_of((self.loaded.close(), 1))

    def __repr__(self) -> str:
        parts = [f"{name}({', '.join(s.input_names)})" for name, s in self._signatures.items()]
        if self.loaded.is_closed:
            parts.append("closed")
        return f"<Module {', '.join(parts)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the state that the calls so far leave, and runs on the default device."""
        compiled = self.loaded.compiled
        return _unpickle, (
            to_pickle(compiled.source),
            compiled.options.favour,
            self.loaded.read_state(),
        )

    def _inline(self, entry: Entry, inputs: Sequence[Any]) -> Sequence[Any]:
        source = self.loaded.compiled.source
        for name, initial in source.globals.items():
            if name not in self._states:
                self._states[name] = State(initial)
        return call_program(source, entry.name, entry.signature.arrange(inputs), self._states)


def _block_while_reading(call: Call) -> None:
    while call.error is not None and step(call.is_reading):
        time.sleep(READING_POLL)


# Pickles name these two, so they keep their names and their home.


def _unpickle(saved: Any, favour: str, state: Mapping[str, Array]) -> Module:
    return _restore(from_pickle(saved), Options(favour), state)


def _restore(source: Program, options: Options, state: Mapping[str, Array]) -> Module:
    """Release 0.1 pickled these arguments as they are."""
    return Module(Compiled(source, default_device(), Options(options.favour)), state)
