"""A module's compiled artifacts: its source program, its schedule and its build."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...kernels.backend import Builder
from ...scheduler.ir.program import Array, Block, Function, Op, Precision, Program, Value, walk
from ...scheduler.options import Lowering, Options
from ...support.internals import cached_property
from ...support.parameter_files import check_unchanged
from ...support.progress import SCHEDULING, report
from ..vm.machine import Translation


class Interface(NamedTuple):
    """What calls need of the source."""

    heads: list[Function]
    """The public functions, with only their arguments, results and attributes."""
    initial: dict[str, Array]
    fallbacks: list[str]
    """The ONNX operators that run in Python."""
    precision: Precision

    @classmethod
    def of(cls, source: Program) -> "Interface":
        from ...frontends.onnx_import.fallback import fallback_operators

        initial = {name: array for name, array in source.globals.items() if array is not None}
        heads = [*map(_head_of, source.of_kind("public"))]
        return cls(heads, initial, fallback_operators(source), source.precision)


class Build(NamedTuple):
    """All that calls need. It is a small part of the program, and can be pickled."""

    interface: Interface
    host: Program
    """The scheduled functions that the VM runs."""
    translations: Mapping[str, Translation]
    commands: Any
    """What the backend has made of the command buffers."""


class Artifacts:
    """Each is made when it is first needed. The scheduler is imported no sooner."""

    def __init__(self, read: Callable[[], Program], options: Options, lowering: Lowering) -> None:
        """`read` gives the source."""
        self._read, self.options, self.lowering = read, options, lowering
        self._interface: Interface | None = None

    def read(self) -> Program:
        source = self._read()
        if self.options.precision is not None:
            source.precision = self.options.precision
        return source

    @property
    def source(self) -> Program:
        """With the weights that it was compiled with."""
        check_unchanged(_constants(self._source))
        return self._source

    @cached_property
    def _source(self) -> Program:
        return self.read()

    @cached_property
    def scheduled(self) -> Program:
        return self._schedule()

    def _schedule(self) -> Program:
        report(SCHEDULING)
        return self.scheduled_to("hal")

    def scheduled_to(self, level: str) -> Program:
        from ...scheduler.compile import schedule

        return schedule(self.source, self.options, self.lowering, level)

    def build(self, builder: Builder) -> Build:
        from ...scheduler.vm_code import lower_to_vm
        from ..vm.translate import translate

        scheduled = self.scheduled
        host = Program({each.name: each for each in scheduled.routines()}, level=scheduled.level)
        translations = translate(lower_to_vm(scheduled))
        interface = self._interface or Interface.of(self.source)
        return Build(interface, host, translations, builder.build(scheduled))

    def weights(self) -> Iterable[object]:
        return *_constants(self._source), *_constants(self.scheduled)


def _constants(program: Program) -> Iterable[object]:
    return (op.attrs.get("value") for each in program.functions.values() for op in walk(each.body))


def _head_of(function: Function) -> Function:
    ending = Op("return", map(Value, function.result_types))
    body = Block([Value(each.type) for each in function.body.arguments], [ending])
    return Function(function.name, function.kind, body, dict(function.attrs))
