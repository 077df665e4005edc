"""The forms that a module's program goes through on its way to a device."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ...kernels.backend import Builder
from ...progress import report
from ...scheduler.ir.program import Array, Block, Function, Op, Program, Value, walk
from ...scheduler.options import Lowering, Options
from ..vm.machine import Translation


class Build(NamedTuple):
    """All that calls need. It is a small part of the program, and can be pickled."""

    heads: list[Function]
    """The public functions of the source, with only their arguments, results and attributes."""
    initial: dict[str, Array]
    host: Program
    """The scheduled functions that the VM runs."""
    translations: Mapping[str, Translation]
    commands: Any
    """What the backend has made of the command buffers."""
    fallbacks: list[str]
    """The ONNX operators that run in Python."""


class Forms:
    """Each is made when it is first needed. The scheduler is imported no sooner."""

    def __init__(self, source: Program | None, options: Options, lowering: Lowering) -> None:
        """There is no `source` if a subclass knows where to get it."""
        self._source, self.options, self.lowering = source, options, lowering

    @property
    def source(self) -> Program:
        assert self._source is not None
        return self._source

    @cached_property
    def scheduled(self) -> Program:
        report("scheduling")
        return self.scheduled_to("hal")

    def scheduled_to(self, level: str) -> Program:
        from ...scheduler.compile import schedule

        return schedule(self.source, self.options, self.lowering, level)

    def build(self, builder: Builder) -> Build:
        from ...frontends.onnx_import.fallback import fallback_operators
        from ...scheduler.vm_code import lower_to_vm
        from ..vm.translate import translate

        source, scheduled = self.source, self.scheduled
        routines = {each.name: each for each in scheduled.routines()}
        return Build(
            heads=list(map(_head_of, source.of_kind("public"))),
            initial={name: array for name, array in source.globals.items() if array is not None},
            host=Program(routines, level=scheduled.level),
            translations=translate(lower_to_vm(scheduled)),
            commands=builder.build(scheduled),
            fallbacks=fallback_operators(source),
        )

    def weights(self) -> Iterable[object]:
        functions = (*self.source.functions.values(), *self.scheduled.functions.values())
        return (op.attrs.get("value") for each in functions for op in walk(each.body))


def _head_of(function: Function) -> Function:
    ending = Op("return", map(Value, function.result_types))
    body = Block(function.body.arguments, [ending])
    return Function(function.name, function.kind, body, function.attrs)
