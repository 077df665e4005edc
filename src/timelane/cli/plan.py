"""What one call of a scheduled function does, step by step, for given sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..kernels.cpu.passes.titles import title_of
from ..scheduler.ir import dims
from ..scheduler.ir.commands import place_of, steps_of
from ..scheduler.ir.dims import Dim, Symbol
from ..scheduler.ir.program import (
    CONTROL,
    Block,
    Function,
    Op,
    Program,
    Value,
    bind_shapes,
    storage_of,
    types_of,
)
from .display import show_type

ASSUMED_SIZE = 1
"""Stands in for a size that depends on the data."""
MAX_STEPS = 10_000
"""Calls within calls can make a small program take any number of steps."""

_HEADINGS = {"if": ("if", "else"), "while": ("while loop",), "for": ("loop",)}


@dataclass
class Temporary:
    """A tensor in a slab, which lives from one wave to another, both included."""

    type: str
    offset: int
    nbytes: int
    first: int
    last: int
    read: bool = False


@dataclass
class Region:
    """One submission. Each wave lists the title and the source location of its dispatches."""

    depth: int
    name: str
    waves: list[list[tuple[str, str]]]
    headings: list[str]
    """For each wave, the branches and loops that it is in."""
    slab_bytes: int = 0
    temporaries: list[Temporary] = field(default_factory=list)


@dataclass
class HostStep:
    depth: int
    text: str


def _waves_of(block: Block, *path: str) -> Iterator[tuple[tuple[str, ...], list[Op]]]:
    """Each wave as it is written, with the headings of the branches and loops around it."""
    for step in steps_of(block):
        if isinstance(step, list):
            yield path, step
        else:
            for heading, region in zip(_HEADINGS[step.name], step.regions, strict=True):
                yield from _waves_of(region, *path, heading)


class Plan:
    def __init__(self, program: Program, function: str, sizes: Mapping[str, int]) -> None:
        self.steps: list[Region | HostStep] = []
        self.assumed = False
        """Whether some size had to be `ASSUMED_SIZE`."""
        self._program = program
        self._slabs: set[Value] = set()
        self._block(program.functions[function].body, {Symbol(n): s for n, s in sizes.items()}, 0)

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]

    def _number(self, dim: Dim, sizes: dict[Symbol, int]) -> int:
        unknown = dict.fromkeys(dims.symbols(dim) - sizes.keys(), ASSUMED_SIZE)
        self.assumed |= bool(unknown)
        return max(dims.evaluate(dim, sizes | unknown if unknown else sizes), 0)

    def _block(self, block: Block, sizes: dict[Symbol, int], depth: int) -> None:
        for op in block.ops:
            if len(self.steps) >= MAX_STEPS:
                return
            if op.name == "define":
                sizes[op.binds[0]] = self._number(op.attrs["value"], sizes)
            elif op.name == "queue.alloca":
                pairs = zip(op.results, op.attrs["pooled"], strict=False)
                self._slabs.update(value for value, pooled in pairs if pooled)
            elif op.name == "queue.execute":
                self.steps.append(self._region(op, sizes, depth))
            elif op.name == "queue.host_call":
                self.steps.append(HostStep(depth, f"host call {op.attrs['fn'].__name__}"))
            elif op.name == "fence.await":
                self.steps.append(HostStep(depth, "the host waits"))
            elif op.name == "call":
                callee = self._program.functions[op.attrs["callee"]]
                given = bind_shapes(types_of(callee.body.arguments), types_of(op.operands))
                inner = {name: self._number(size, sizes) for name, size in given.items()}
                self.steps.append(HostStep(depth, f"call {callee.name}"))
                self._block(callee.body, inner, depth + 1)
            elif op.name in CONTROL:
                if op.name == "for":
                    sizes[op.binds[0]] = 0
                for heading, region in zip(_HEADINGS[op.name], op.regions, strict=True):
                    self.steps.append(HostStep(depth, heading))
                    self._block(region, sizes, depth + 1)

    def _region(self, execute: Op, outer: dict[Symbol, int], depth: int) -> Region:
        commands = self._program.functions[execute.attrs["commands"]]
        pairs = zip(commands.attrs["sizes"], execute.attrs["sizes"], strict=True)
        sizes = {min(name.symbols): self._number(size, outer) for name, size in pairs}
        headed = list(_waves_of(commands.body))
        waves = [wave for _, wave in headed]
        names = [[(title_of(op, self._program), op.location) for op in wave] for wave in waves]
        region = Region(depth, commands.name, names, [", ".join(path) for path, _ in headed])
        for binding, operand in zip(commands.body.arguments, execute.operands, strict=False):
            if storage_of(operand) in self._slabs:
                self._lay_out(region, binding, waves, sizes)
        return region

    def _lay_out(
        self, region: Region, slab: Value, waves: list[list[Op]], sizes: dict[Symbol, int]
    ) -> None:
        """Scheduled code has only places. Writing over what has been read starts a new tensor."""
        latest: dict[tuple[int, int], Temporary] = {}
        for number, wave in enumerate(waves):
            for operand, reads in (use for dispatch in wave for use in self._uses(dispatch)):
                base, offset = place_of(operand)
                if base is not slab:
                    continue
                start = region.slab_bytes + self._number(offset, sizes)
                place = start, self._number(operand.tensor.nbytes, sizes)
                tensor = latest.get(place)
                if tensor is None or (tensor.read and not reads and tensor.last < number):
                    shape = (self._number(size, sizes) for size in operand.shape)
                    type = show_type(operand.dtype, shape)
                    tensor = latest[place] = Temporary(type, *place, number, number)
                    region.temporaries.append(tensor)
                tensor.last, tensor.read = number, tensor.read or reads
        region.slab_bytes += self._number(slab.tensor.nbytes, sizes)

    def _uses(self, dispatch: Op) -> Iterator[tuple[Value, bool]]:
        """The operands in the order of use, each with whether it is read then."""
        executable: Function = self._program.functions[dispatch.attrs["entry"]]
        stages = [op for op in executable.body.ops if op.name == "dispatch"]
        outside = dict(zip(executable.body.arguments, dispatch.operands, strict=True))
        for stage in stages:
            yield from ((outside[v], reads) for v, reads in self._uses(stage) if v in outside)
        if not stages:
            reading = (access != "write" for access in executable.attrs["access"])
            yield from zip(dispatch.operands, reading, strict=True)
