"""A program made ready to run on one device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import InputError
from ...kernels.cpu.passes import CPU_LOWERING
from ...progress import report
from ...scheduler.compile import LEVELS, Options, schedule
from ...scheduler.ir.printer import to_text
from ...scheduler.ir.program import CONTROL, Function, Program, walk
from ...scheduler.vm_code import disassemble, lower_to_vm
from ..devices import Device, Recorded
from ..saving.schedules import read_and_schedule
from ..tlm.backing import release_pages
from ..tlm.container import Contents
from ..vm.translate import Frames, translate
from .signature import Signature

_EFFECTLESS = frozenset(
    (
        *("queue.alloca", "queue.execute", "queue.dealloca", "require", "define", "reshape"),
        *("fence.none", "fence.import", "fence.join", "fence.await", "return"),
    )
)


@dataclass(frozen=True)
class Entry:
    """A public function."""

    name: str
    signature: Signature
    routine: Callable[..., Frames]
    variables: tuple[str, ...]
    has_host_calls: bool
    has_control_flow: bool
    may_inline: bool
    plans: dict[object, Any] = field(default_factory=dict, compare=False)
    """What the inline path has worked out for the shapes that it has seen."""


class Compiled:
    """The code and weights that all instances of a module share."""

    def __init__(self, source: Program | Contents, device: Device, options: Options) -> None:
        self.device = device
        self.options = replace(options, blocking=device._blocking)
        self.lowering = CPU_LOWERING
        if isinstance(source, Contents):
            source, program = read_and_schedule(source, self.options, self.lowering)
        else:
            report("scheduling")
            program = schedule(source, self.options, self.lowering)
        self.source = source
        commands = device._record(program)
        release_pages(source, program)
        routines = translate(lower_to_vm(program), commands)
        self.entries = {
            each.name: _entry(each, program, routines[each.name], commands)
            for each in source.of_kind("public")
        }

    def text(self, stage: str) -> str:
        if stage == "vm":
            return disassemble(
                lower_to_vm(schedule(self.source, self.options, self.lowering)).values()
            )
        if stage == "input":
            return to_text(self.source)
        if stage not in LEVELS:
            names = ", ".join(map(repr, ("input", *LEVELS, "vm")))
            raise InputError(f"a stage is one of {names}, but got {stage!r}")
        return to_text(schedule(self.source, self.options, self.lowering, stage))


def _entry(
    source: Function,
    program: Program,
    routine: Callable[..., Frames],
    commands: Mapping[str, Recorded],
) -> Entry:
    own = list(walk(program.functions[source.name].body))
    called = [op for each in program.of_kind("private") for op in walk(each.body)]
    names = [op.name for op in own]
    light = all(commands[op.attrs["commands"]].is_light for op in own if "commands" in op.attrs)
    return Entry(
        source.name,
        Signature(source),
        routine,
        variables=tuple({op.attrs["name"]: None for op in own if op.name.startswith("global.")}),
        has_host_calls=any(op.name == "queue.host_call" for op in (*own, *called)),
        has_control_flow=names.count("fence.await") > 1 or bool({"call", *CONTROL} & set(names)),
        may_inline=light and bool(source.result_types) and _EFFECTLESS.issuperset(names),
    )
