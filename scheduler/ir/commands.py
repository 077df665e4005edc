"""Reading the command buffers of a scheduled program."""

import functools
from collections.abc import Mapping, Sequence

from ...errors import InputError
from . import dims
from .dims import Dim, Shape, Symbol
from .offloaded import possible_regions
from .program import CONTROL, Block, Function, Op, Program, Value


def steps_of(block: Block) -> list[list[Op] | Op]:
    """What runs one after another: waves, each a list of dispatches, and branches and loops."""
    steps: list[list[Op] | Op] = []
    wave: list[Op] = []
    for op in block.ops:
        if op.name == "dispatch":
            if not wave:
                steps.append(wave)
            wave.append(op)
        elif op.name == "barrier":
            wave = []
        elif op.name in CONTROL:
            steps.append(op)
            wave = []
    return steps


def miss_of(require: Op) -> Dim:
    """By how much the sizes fail a check: 0 if it holds."""
    value = require.attrs["value"]
    return dims.maximum(-value, value if require.attrs["relation"] == "==" else 0)


def violation(require: Op, sizes: Mapping[Symbol, int]) -> InputError:
    parts = require.attrs["message"]
    return InputError(
        "".join(
            part if isinstance(part, str) else str(dims.evaluate(part, sizes)) for part in parts
        )
    )


def bind_sizes(formal: Sequence[Dim], actual: Sequence[int]) -> dict[Symbol, int]:
    pairs = zip(formal, actual, strict=True)
    return {name: size for dim, size in pairs for name in dims.symbols(dim)}


def place_of(operand: Value) -> tuple[Value, Dim]:
    """The binding, constant or loop variable that an operand lies in, and its offset in bytes."""
    view = operand.made_by("view")
    return (operand, 0) if view is None else (view.operands[0], view.attrs["offset"])


def work_of(dispatch: Op, program: Program) -> Dim:
    """The backend's estimate of the time that `dispatch` takes."""
    return _work(program.functions[dispatch.attrs["entry"]], dispatch.attrs["sizes"])


@functools.lru_cache(64)
def _work(executable: Function, sizes: Shape) -> Dim:
    """Each layer of a network asks again."""
    actual = zip(executable.attrs["sizes"], sizes, strict=True)
    values = {name: size for dim, size in actual for name in dims.symbols(dim)}
    return dims.substitute(executable.attrs["work"], values)


def work_of_one_pass(block: Block, program: Program) -> Dim:
    """The work of `block` with one step of each loop, and the dearer arm of each branch."""
    parts = [work_of(op, program) for op in block.ops if op.name == "dispatch"]
    for op in block.ops:
        if op.name in CONTROL:
            works = [may * work_of_one_pass(each, program) for each, may in possible_regions(op)]
            parts.append(dims.maximum(works[0], works[-1]))
    return dims.total(parts)
