"""A program made ready to run on one device."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...errors import InputError
from ...queues.memory.allocator import Memory
from ...queues.timeline.critical_section import run_locked
from ...scheduler.ir.program import Array, Program
from ...scheduler.options import LEVELS, Options
from ...support.parameter_files import check_unchanged
from ..devices import Device
from ..format.backing import release_pages
from ..vm.machine import link
from .artifacts import Artifacts
from .entry import Entry, variable_count, variables_of


def options_for(device: Device, options: Options) -> Options:
    return replace(options, blocking=device.backend.is_blocking)


class Compiled:
    """The code and weights that all instances of a module share."""

    def __init__(self, artifacts: Artifacts, device: Device) -> None:
        self.artifacts, self.device, backend = artifacts, device, device.backend
        build = artifacts.build(backend.builder())
        (heads, self.initial, self.fallbacks, self.precision), host = build.interface, build.host
        check_unchanged(artifacts.weights())
        recordings = backend.record(build.commands, lambda: artifacts.scheduled)
        check_unchanged(artifacts.weights())  # Or what was packed may be a mix of two files.
        run_locked(self._announce)
        release_pages(artifacts.weights())
        routines = link(build.translations, recordings, backend.allocator)
        self.metadata = dict(heads[0].attrs.get("metadata", ()))
        groups = _groups({each.name: variables_of(host.functions[each.name]) for each in heads})
        self.groups = sorted({group for each in groups.values() for group in each})
        used = {name for each in host.of_kind("public") for name in variables_of(each)}
        self.state = {name: array for name, array in self.initial.items() if name in used}
        """The first value of each `tl.State` that a function uses."""
        self._variable_count = variable_count(host, self.state)
        self.first_memories = self.upload({})
        self.entries = {
            each.name: Entry(each, host, routines, backend, self.state, groups[each.name])
            for each in heads
        }
        self.entries_by_option: dict[str | None, Entry] = {**self.entries}  # type: ignore[dict-item]
        """With the default function under None."""
        if "main" in self.entries or len(self.entries) == 1:
            self.entries_by_option[None] = self.entries.get("main") or self.entries[heads[0].name]
        carriers = (each.carrier for each in self.entries.values())
        self.carrier = next((each for each in carriers if each is not None), None)

    def upload(self, values: Mapping[str, Array]) -> list[Memory]:
        """What a store starts with, if `values` take the place of the first ones."""
        arrays = (
            np.require(values.get(name, x), None, ["C", "A"]) for name, x in self.state.items()
        )
        memories = list(map(self.device.backend.allocator.upload, arrays))
        return memories + [None] * (self._variable_count - len(memories))

    @classmethod
    def of(cls, source: Program, device: Device, options: Options) -> "Compiled":
        artifacts = Artifacts(lambda: source, options_for(device, options), device.backend.lowering)
        return cls(artifacts, device)

    def _announce(self) -> None:
        for observer in self.device.device_state.observers:
            observer.compiled(self.device.backend.dispatch_names())

    def text(self, level: str) -> str:
        from ...scheduler.ir.printer import to_text
        from ...scheduler.vm_code import disassemble, lower_to_vm

        if level == "vm":
            return disassemble(lower_to_vm(self.artifacts.scheduled).values())
        if level == "input":
            return to_text(self.artifacts.source)
        if level not in LEVELS:
            names = ", ".join(map(repr, ("input", *LEVELS, "vm")))
            raise InputError(f"a stage is one of {names}, but got {level!r}")
        return to_text(self.artifacts.scheduled_to(level))


def _groups(used: Mapping[str, tuple[str, ...]]) -> dict[str, list[int]]:
    """For each function, the groups of its variables. The same functions use all of one group."""
    users: dict[str, list[str]] = {}
    for function, names in used.items():
        for name in names:
            users.setdefault(name, []).append(function)
    groups = list({tuple(functions): None for functions in users.values()})
    return {f: [number for number, group in enumerate(groups) if f in group] for f in used}
