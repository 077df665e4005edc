"""Modules: compiled functions that can be awaited."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import Cancelled
from ..frontends.capture.active import is_capturing
from ..frontends.capture.spec import Spec
from ..queues.loops.current import awaiting_site, no_loop, running_waker
from ..queues.loops.fence import Fence, Waitable, fence_of
from ..queues.loops.waiting import until_ended
from ..queues.pending import Pending
from ..queues.timeline.critical_section import run_locked
from ..queues.timeline.sites import caller_site
from ..scheduler.ir.program import Array, Precision, Program
from ..scheduler.options import Options
from ..support.checks import whole_number
from .calls.awaiting import abandon, block_to_end, must_return, until_unread
from .calls.compiled import Compiled
from .calls.entry import Entry
from .calls.instance import Instance, redirects
from .calls.remote import CALL_TYPES
from .devices import Device, default_device

if TYPE_CHECKING:
    from ..frontends.numpy_api.state import State


class Module:
    """Compiled functions with their weights and state, from `compile` or `load`.

    It is tied to no event loop, and is safe from any thread.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance, compiled = instance, instance.compiled
        self._signatures = {name: entry.signature for name, entry in compiled.entries.items()}
        names = list(self._signatures)
        self._described = self._signatures["main" if "main" in names else names[0]]
        self._metadata, self._precision = compiled.metadata, compiled.precision
        self._states: dict[str, State] = {}

    @property
    def loaded(self) -> Instance:
        redirect = redirects[0] if redirects else self._instance.redirect
        return self._instance if redirect is None else redirect(self._instance)

    @property
    def inputs(self) -> Mapping[str, Spec]:
        """The inputs of the default function, or else of the first, in order."""
        return self._described.inputs

    @property
    def outputs(self) -> Mapping[str, Spec]:
        """The outputs of the same function as `inputs`."""
        return self._described.outputs

    @property
    def device(self) -> Device:
        """The one that it runs on."""
        return self.loaded.device

    @property
    def precision(self) -> Precision:
        """The level that it was compiled for. A saved or pickled module keeps this."""
        return self._precision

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
        waker, instance = running_waker() or no_loop(), self._instance
        if redirects or instance.redirect:
            instance = self.loaded
        entry = instance.entry(function)
        if entry.groups and waker.is_cancellation_due():
            await waker.checkpoint()
        call = CALL_TYPES[entry.is_remote](
            instance, entry, inputs, waker, waker, wait, priority, timeout
        )
        # Finding the caller's line is slow, and only observers and waits ever show it.
        if instance.device_state.observers or timeout == 0:
            call.site = awaiting_site(waker)
        try:
            run_locked(call.submit, signal)
            if call.value or call.error is not None:
                await waker.checkpoint()  # Every call gives other tasks a turn.
            else:
                call.site = awaiting_site(waker)
                await until_ended(call, waker)
            if call.error is not None:
                await until_unread(call, waker)
        except GeneratorExit:
            abandon(call)
            raise
        except BaseException as error:
            if not await must_return(call, waker, error, signal is not None):
                raise
        outputs = call.hand_over()
        if len(outputs) == 1 and not named and not entry.signature.has_labels:
            return outputs[0]
        return entry.signature.pack(outputs, named)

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
        instance = self.loaded
        entry = instance.entry(function)
        call = CALL_TYPES[entry.is_remote](
            instance, entry, inputs, running_waker(), None, wait, priority, timeout
        )
        call.site = caller_site()
        call.take_snapshot()
        try:
            run_locked(call.submit, signal)
            return Pending(call)
        except BaseException:
            run_locked(
                call.fail, Cancelled(f"the submission of the {call.label()} was interrupted")
            )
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
        instance = self.loaded
        entry = instance.entry(function)
        if is_capturing():
            return entry.signature.pack(self._inline(entry, inputs), named)
        call = CALL_TYPES[entry.is_remote](
            instance, entry, inputs, None, None, wait, priority, timeout
        )
        call.site = caller_site()
        return entry.signature.pack(block_to_end(call, signal), named)

    def ir(self, stage: str = "flow") -> str:
        """The program as text: its "input", or after the stage "flow", "stream", "hal" or "vm"."""
        return self.loaded.compiled.text(stage)

    def save(self, path: str | os.PathLike[str], state: bool = False) -> None:
        """Write the functions, weights and initial state to one .tlm file, atomically. Blocks.

        With `state`, the state that the calls so far leave takes the place of the initial one.
        """
        from .format.contents import save as save_program

        source = self.loaded.compiled.artifacts.source
        if state:
            source = source.copy()
            source.globals.update(self.loaded.read_state())
        save_program(source, path)

    def instance(self) -> Module:
        """A module with the same code and weights but fresh state. Its calls batch with these."""
        return Module(Instance(self.loaded.compiled))

    def fork(self, length: int | None = None) -> Module:
        """An instance with the state that the calls made so far will leave. It returns at once.

        The two share memory until one changes it. `length` cuts the fork's caches back to that many
        positions; if they turn out to be shorter, its calls raise `InputError`.
        """
        return Module(
            self.loaded.fork(length if length is None else whole_number("length", length))
        )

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
        from .format.pickles import to_pickle

        artifacts = self.loaded.compiled.artifacts
        return _unpickle, (
            to_pickle(artifacts.source),
            artifacts.options.favour,
            self.loaded.read_state(),
        )

    def _inline(self, entry: Entry, inputs: Sequence[Any]) -> Sequence[Any]:
        from ..frontends.capture.builder import refuse
        from ..frontends.numpy_api.inlining import call_program
        from ..frontends.numpy_api.state import State

        source = self.loaded.compiled.artifacts.source
        if entry.carrier is not None:
            raise refuse(
                "a module with `carry=` cannot be part of a traced function: load it without, "
                "call it there, and give `carry=` when you compile that function"
            )
        for name, initial in source.globals.items():
            if name not in self._states:
                self._states[name] = State(initial)
        return call_program(source, entry.name, entry.signature.arrange(inputs), self._states)


# Pickles name these two, so they keep their names and their home.


def _unpickle(saved: Any, favour: str, state: Mapping[str, Array]) -> Module:
    from ..frontends.onnx_import.fallback import host_function_from
    from .format.pickles import from_pickle

    return _restore(from_pickle(saved, host_function_from), Options(favour), state)


def _restore(source: Program, options: Options, state: Mapping[str, Array]) -> Module:
    """Release 0.1 pickled these arguments as they are."""
    return Module(Instance(Compiled.of(source, default_device(), Options(options.favour)), state))
