"""Kernels that take one block of rows through several executables while it is in cache."""

from collections.abc import Callable, Mapping

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import delinearize, find
from ....scheduler.ir.program import Function, Op, Value
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.launch_args import PASSING_BYTES, SCRATCH_BYTES
from .loops import block_range, workgroup_ids, write_rows
from .matmul import Matmul


def write_chain(
    outer: Elements,
    chain: Function,
    unit: Register,
    functions: Mapping[str, Function],
    matmul_of: Callable[[Function], Matmul],
) -> None:
    """What passes from stage to stage is kept in the lane's scratch memory, if the block fits."""
    *batch, height = chain.attrs["rows"]
    passing = [stage.operands[-1] for stage in chain.body.ops[:-1]]
    matrix_group, row_group = workgroup_ids(outer, chain, unit)
    top, bottom = block_range(outer, chain, 1, row_group, height)
    count = dims.product(batch)
    with outer.loop(*block_range(outer, chain, 0, matrix_group, count), count) as matrix:
        start = outer.number(matrix * height)
        bases = dict(outer.bases)
        for number, value in enumerate(passing):
            row_bytes = outer.number(value.shape[-1] * value.dtype.itemsize)
            # A stage reads only what the one before it wrote, so two places take turns.
            place = outer.scratch + (SCRATCH_BYTES - (1 + number % 2) * PASSING_BYTES)
            fits = (bottom - top) * row_bytes <= PASSING_BYTES
            bases[value] = fits.select(place - (start + top) * row_bytes, bases[value])
        for stage in chain.body.ops:
            executable = functions[stage.attrs["entry"]]
            elements = _stage_elements(outer, stage, executable, bases)
            if (product := find(executable.body, "matmul")) is None:
                write_rows(elements, executable, start + top, start + bottom)
                continue
            own = product.result.shape[:-2]
            at = delinearize(elements.bind(outer.number(matrix), dims.product(own)), own)
            columns, pitch = elements.number(product.result.shape[-1]), executable.attrs["block"][2]
            with outer.code.loop(0, columns, pitch) as left, elements.nested():
                right = (left + pitch).min(columns)
                matmul_of(executable).write_block(elements, at, top, bottom, left, right)


def _stage_elements(
    outer: Elements, stage: Op, executable: Function, bases: Mapping[Value, Register]
) -> Elements:
    addresses = [bases[operand] for operand in stage.operands]
    sizes = [outer.number(size) for size in stage.attrs["sizes"]]
    return Elements(outer.code, executable, outer.vector_width, outer.context, addresses, sizes)
