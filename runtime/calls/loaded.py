"""What is inside a module: code that it shares, and an instance of its own."""

from collections.abc import Callable, Mapping

from ...errors import DeviceClosed, InputError
from ...queues.timeline.base import Milestone
from ...queues.timeline.steps import step
from ...scheduler.ir.program import Array
from .compiled import Compiled
from .entry import Entry
from .instance import Instance
from .state_reading import read_state

stand_ins: list[Callable[["Loaded"], "Loaded"]] = []
"""Empty until `explore` is used. Then it holds what gives a module's inside during a test."""


class Loaded:
    def __init__(self, compiled: Compiled, state: Mapping[str, Array]) -> None:
        """`state` takes the place of the initial values."""
        self.device = device = compiled.device
        self.instance = Instance(device.ledger, device.backend, {**compiled.initial, **state})
        self._compiled: Compiled | None = compiled
        self._entries: dict[str | None, Entry] = {}
        """By name, and the default function under None too."""
        self._entries.update(compiled.entries.items())
        if "main" in compiled.entries or len(compiled.entries) == 1:
            self._entries[None] = compiled.entries.get("main") or next(iter(self._entries.values()))

    @property
    def is_closed(self) -> bool:
        return self._compiled is None

    @property
    def compiled(self) -> Compiled:
        compiled = self._compiled
        if compiled is None:
            raise DeviceClosed("the module is closed")
        return compiled

    def entry(self, function: str | None) -> Entry:
        try:
            return self._entries[function]
        except (KeyError, TypeError):
            names = list(self.compiled.entries)
            raise InputError(f"function= must be one of {names}, but got {function!r}") from None

    def read_state(self) -> dict[str, Array]:
        """What the calls so far leave. Blocks until they are over."""
        groups = self.compiled.groups
        return read_state(self.instance, groups) if groups else {}

    def close(self) -> Milestone:
        self._compiled, self._entries = None, {}
        return step(self.instance.close)
