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
from ..queues.pending import Pending
from ..queues.timeline.sites import caller_site
from ..queues.timeline.steps import step
from ..scheduler.ir.program import Array, Program
from ..scheduler.options import Options
from .calls.awaiting import block_to_end, must_return, run_to_end
from .calls.beginning import begin
from .calls.call import Call
from .calls.compiled import Compiled
from .calls.entry import Entry
from .calls.loaded import Loaded, stand_ins
from .devices import Device, default_device

if TYPE_CHECKING:
    from ..frontends.numpy_api.state import State


class Module:
    """Compiled functions with their weights and state, from `compile` or `load`.

    It is tied to no event loop, and is safe from any thread.
    """

    def __init__(self, compiled: Compiled, state: Mapping[str, Array] | None = None) -> None:
        self._loaded = Loaded(compiled, state or {})
        self._signatures = {name: entry.signature for name, entry in compiled.entries.items()}
        names = list(self._signatures)
        self._described = self._signatures["main" if "main" in names else names[0]]
        self._metadata = compiled.metadata
        self._states: dict[str, State] = {}

    @property
    def loaded(self) -> Loaded:
        return stand_ins[0](self._loaded) if stand_ins else self._loaded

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
        waker, loaded = running_waker() or no_loop(), self.loaded if stand_ins else self._loaded
        entry = loaded.entry(function)
        if entry.groups and waker.is_cancellation_due():
            await waker.checkpoint()
        call = begin(loaded.instance, entry, inputs, waker, wait, signal, priority, timeout)
        if isinstance(call, Call):
            call.site, call.task_loop = awaiting_site(waker), waker
            outputs = await run_to_end(call, signal, waker)
        else:
            outputs, transaction = call
            try:
                await waker.checkpoint()  # Every call gives other tasks a turn.
            except BaseException as error:
                if transaction is None or not must_return(transaction, waker, error):
                    raise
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
        instance, entry, waker = self.loaded.instance, self.loaded.entry(function), running_waker()
        call = begin(
            instance, entry, inputs, waker, wait, signal, priority, timeout, needs_handle=True
        )
        assert isinstance(call, Call)
        call.site = caller_site()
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
        if is_capturing():
            return entry.signature.pack(self._inline(entry, inputs), named)
        call = begin(self.loaded.instance, entry, inputs, None, wait, signal, priority, timeout)
        if not isinstance(call, Call):
            return entry.signature.pack(call[0], named)
        call.site = caller_site()
        return entry.signature.pack(block_to_end(call, signal), named)

    def ir(self, stage: str = "flow") -> str:
        """The program as text: its "input", or after the stage "flow", "stream", "hal" or "vm"."""
        return self.loaded.compiled.text(stage)

    def save(self, path: str | os.PathLike[str], state: bool = False) -> None:
        """Write the functions, weights and initial state to one .tlm file, atomically. Blocks.

        With `state`, the state that the calls so far leave takes the place of the initial one.
        """
        from .tlm.contents import save as save_program

        source = self.loaded.compiled.forms.source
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
        from .tlm.pickles import to_pickle

        forms = self.loaded.compiled.forms
        return _unpickle, (to_pickle(forms.source), forms.options.favour, self.loaded.read_state())

    def _inline(self, entry: Entry, inputs: Sequence[Any]) -> Sequence[Any]:
        from ..frontends.capture.builder import refuse
        from ..frontends.numpy_api.inlining import call_program
        from ..frontends.numpy_api.state import State

        source = self.loaded.compiled.forms.source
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
    from .tlm.pickles import from_pickle

    return _restore(from_pickle(saved), Options(favour), state)


def _restore(source: Program, options: Options, state: Mapping[str, Array]) -> Module:
    """Release 0.1 pickled these arguments as they are."""
    return Module(Compiled.of(source, default_device(), Options(options.favour)), state)
