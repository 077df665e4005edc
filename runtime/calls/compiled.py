"""A program made ready to run on one device."""

from collections.abc import Mapping
from dataclasses import replace

from ...errors import InputError
from ...queues.timeline.steps import step
from ...scheduler.ir.program import Program
from ...scheduler.options import LEVELS, Options
from ..devices import Device
from ..tlm.backing import release_pages
from ..vm.machine import link
from .entry import Entry, variables_of
from .forms import Forms
from .planner import planner


def options_for(device: Device, options: Options) -> Options:
    return replace(options, blocking=device.backend.is_blocking)


class Compiled:
    """The code and weights that all instances of a module share."""

    def __init__(self, forms: Forms, device: Device) -> None:
        self.forms, self.device, backend = forms, device, device.backend
        build = forms.build(backend.builder())
        (heads, self.initial, self.fallbacks), host = build.interface, build.host
        recordings = backend.record(build.commands, lambda: forms.scheduled)
        step(self._announce)
        release_pages(forms.weights())
        routines = link(build.translations, recordings, backend.allocator)
        self.metadata = dict(heads[0].attrs.get("metadata", ()))
        groups = _groups({each.name: variables_of(host.functions[each.name]) for each in heads})
        self.groups = sorted({group for each in groups.values() for group in each})
        planners = {
            each.name: planner(host, each, routines[each.name], backend)
            for each in host.of_kind("public")
        }
        self.entries = {
            each.name: Entry(each, host, planners, backend.allocator, groups[each.name])
            for each in heads
        }

    @classmethod
    def of(cls, source: Program, device: Device, options: Options) -> "Compiled":
        forms = Forms(lambda: source, options_for(device, options), device.backend.lowering)
        return cls(forms, device)

    def _announce(self) -> None:
        for observer in self.device.ledger.observers:
            observer.compiled(self.device.backend.dispatch_names())

    def text(self, level: str) -> str:
        from ...scheduler.ir.printer import to_text
        from ...scheduler.vm_code import disassemble, lower_to_vm

        if level == "vm":
            return disassemble(lower_to_vm(self.forms.scheduled).values())
        if level == "input":
            return to_text(self.forms.source)
        if level not in LEVELS:
            names = ", ".join(map(repr, ("input", *LEVELS, "vm")))
            raise InputError(f"a stage is one of {names}, but got {level!r}")
        return to_text(self.forms.scheduled_to(level))


def _groups(used: Mapping[str, tuple[str, ...]]) -> dict[str, list[int]]:
    """For each function, the groups of its variables. The same functions use all of one group."""
    users: dict[str, list[str]] = {}
    for function, names in used.items():
        for name in names:
            users.setdefault(name, []).append(function)
    groups = list({tuple(functions): None for functions in users.values()})
    return {f: [number for number, group in enumerate(groups) if f in group] for f in used}
