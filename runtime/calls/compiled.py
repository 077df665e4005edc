"""A program made ready to run on one device."""

from collections.abc import Mapping
from dataclasses import replace

from ...errors import InputError
from ...progress import report
from ...queues.timeline.steps import step
from ...scheduler.compile import LEVELS, Options, schedule
from ...scheduler.ir.printer import to_text
from ...scheduler.ir.program import Array, Program
from ...scheduler.vm_code import disassemble, lower_to_vm
from ..devices import Device
from ..tlm.backing import release_pages
from ..vm.translate import translate
from .entry import Entry, variables_of
from .planner import planner


def options_for(device: Device, options: Options) -> Options:
    return replace(options, blocking=device.backend.is_blocking)


class Compiled:
    """The code and weights that all instances of a module share."""

    def __init__(
        self, source: Program, device: Device, options: Options, scheduled: Program | None = None
    ) -> None:
        """`scheduled` is `source` at the level "hal", if that is at hand."""
        backend = device.backend
        self.source, self.device = source, device
        self.options, self.lowering = options_for(device, options), backend.lowering
        if scheduled is None:
            report("scheduling")
            scheduled = schedule(source, self.options, self.lowering)
        self.scheduled = scheduled
        self.initial: dict[str, Array] = {n: a for n, a in source.globals.items() if a is not None}
        recordings = backend.record(scheduled)
        step(self._announce)
        release_pages(source, scheduled)
        routines = translate(lower_to_vm(scheduled), recordings, backend.allocator)
        public = source.of_kind("public")
        groups = _groups({f.name: variables_of(scheduled.functions[f.name]) for f in public})
        self.groups = sorted({group for each in groups.values() for group in each})
        planners = {
            each.name: planner(scheduled, each, routines[each.name], backend)
            for each in scheduled.of_kind("public")
        }
        self.entries = {
            each.name: Entry(each, scheduled, planners, backend.allocator, groups[each.name])
            for each in public
        }

    def _announce(self) -> None:
        for observer in self.device.ledger.observers:
            observer.compiled(self.device.backend.dispatch_names())

    def text(self, level: str) -> str:
        if level == "vm":
            return disassemble(lower_to_vm(self.scheduled).values())
        if level == "input":
            return to_text(self.source)
        if level not in LEVELS:
            names = ", ".join(map(repr, ("input", *LEVELS, "vm")))
            raise InputError(f"a stage is one of {names}, but got {level!r}")
        return to_text(schedule(self.source, self.options, self.lowering, level))


def _groups(used: Mapping[str, tuple[str, ...]]) -> dict[str, list[int]]:
    """For each function, the groups of its variables. The same functions use all of one group."""
    users: dict[str, list[str]] = {}
    for function, names in used.items():
        for name in names:
            users.setdefault(name, []).append(function)
    groups = list({tuple(functions): None for functions in users.values()})
    return {f: [number for number, group in enumerate(groups) if f in group] for f in used}
