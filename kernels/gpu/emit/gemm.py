"""The tiled GEMM, which is under every matmul and dense convolution.

A workgroup makes a tile of 64 x 64 sums, of which each thread has 4 x 4. For each step of 16 along
k, its threads put a piece of both operands in shared memory, as vectors of four. Against a weight,
a tile takes its rows from any launches. An element's products are added in the order of k, so it
has the same bits in any tile.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv, minimum
from ....scheduler.ir.encodings import widened
from ....scheduler.ir.program import Array, Block, Op
from ..launch_table import Header, Row
from ..wgsl.elements import Elements
from ..wgsl.numbers import type_of
from ..wgsl.shader import Nesting, Shader
from .kernel import Kernel, is_at_most
from .products import PRODUCTS, Place

TILE, STEP, SIDE = 64, 16, 16
"""The rows and columns of a tile, its step along k, and the threads along each of its sides."""
MAX_PLAIN_DEPTH, MIN_RUN_STEPS, MAX_RUNS = 4096, 16, 1024

# Scales a row's piece, which four threads hold, to below 2^10. So 16 products fit in float16.
_SCALE_ROWS = """\
let sizes = bitcast<vec4<u32>>(abs(left));
peaks[lane] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
workgroupBarrier();
let peak = max(max(peaks[lane], peaks[lane ^ 1]), max(peaks[lane ^ 2], peaks[lane ^ 3]));
let power = max(exponent_f32(bitcast<f32>(peak)) - 9, -126);
if lane % 4 == 0 { scales[lane / 4] = with_exponent_f32(1.0, power); }
left *= with_exponent_f32(1.0, -power);"""


def halved(weight: Array) -> Array:
    """The bytes of a matrix in float16, with each column scaled to below 1, and then the scales."""
    matrix = widened(weight)
    peaks = np.abs(matrix).max(0, initial=0, where=np.isfinite(matrix))
    scales = np.ldexp(np.float32(1), np.frexp(peaks)[1].clip(-126, 127))
    halves = np.pad((matrix / scales).astype(np.float16).reshape(-1), (0, matrix.size % 2))
    return np.concatenate([halves.view(np.uint8), scales.view(np.uint8)])


class Gemm(Kernel):
    threads = SIDE * SIDE

    def __init__(self, body: Block, op: Op, may_halve: bool) -> None:
        super().__init__(body)
        self._op, self._product = op, PRODUCTS[op.name](op)
        product, weight = self._product, op.operands[1]
        self._rows, self._matrices = dims.product(product.row_shape), dims.product(product.batch)
        self._across = ceildiv(product.columns, TILE)
        self.work += 2 * op.result.tensor.size * product.depth
        if op.attrs.get("packed"):
            self.shared_rows, self.phases = TILE, [self._rows]
            self.column_tiles = dims.evaluate(self._matrices * self._across, {})
            load = weight.made_by("load")
            is_whole = load is not None and load.operands[0].type == weight.type
            is_float = op.name != "block_matmul" and op.result.dtype == np.float32
            if may_halve and is_float and load is not None and is_whole and _is_alone(body, load):
                self.half_weight = load.operands[0]
        else:
            self.phases = [ceildiv(self._rows, TILE) * self._matrices * self._across]

    def write(self, elements: Elements, workgroup: Dim) -> None:
        shader, product, kind = elements.shader, self._product, type_of(self._op.result.dtype)
        tiles = 2**31 // TILE if self.shared_rows else ceildiv(self._rows, TILE)
        down, matrix, across = shader.split(workgroup, (tiles, self._matrices, self._across))
        rows = (
            shader.let(f"word({Header.ITEMS})") if self.shared_rows else shader.number(self._rows)
        )
        y, x = shader.split(elements.thread, (SIDE, SIDE))
        first_row, first_column = down * TILE + y * 4, across * TILE + x * 4
        sums = shader.var(f"array<vec4<{kind}>, 4>()")
        has_rows = shader.let(f"{shader.number(first_row)} < {rows}")

        # Past an edge, a thread loads the last row or column again.
        loaded, quad = shader.split(elements.thread, (TILE, STEP // 4))
        own_row = shader.let(f"min({shader.number(down * TILE + loaded)}, {rows} - 1)")
        with shader.block("", Nesting.LAUNCH):
            row = Place(matrix, self._enter_row(elements, own_row))
            columns = [
                Place(matrix, self._clamped(elements, first_column + n, product.columns))
                for n in range(4)
            ]
            with self._steps(shader, sums) as (step, totals):
                k = step * STEP + y
                lefts = [self._left(elements, row, step * STEP + quad * 4 + n) for n in range(4)]
                rights = [self._right(elements, k, column) for column in columns]
                left, right = (f"vec4({', '.join(each)})" for each in (lefts, rights))
                self._multiply(shader, left, right, totals, has_rows)

        with shader.loop(4) as down_one:
            number = shader.number(first_row + down_one)
            with shader.when(f"{number} < {rows}"), shader.block("", Nesting.LAUNCH):
                row = Place(matrix, self._enter_row(elements, number))
                stop = minimum(first_column + 4, product.columns)
                with shader.loop(stop, first_column, limit=product.columns) as column:
                    value = f"{sums}[{shader.number(down_one)}][{shader.number(column)} & 3]"
                    self._finish(elements, row, column, value)

    @contextlib.contextmanager
    def _steps(self, shader: Shader, sums: str) -> Iterator[tuple[Dim, str]]:
        """The loop along k, and what it is to add to. A long sum is added up in runs."""
        count = ceildiv(self._product.depth, STEP)
        if is_at_most(self._product.depth, MAX_PLAIN_DEPTH):
            with shader.loop(count) as step:
                yield step, sums
            return
        run = dims.maximum(ceildiv(count, MAX_RUNS), MIN_RUN_STEPS)
        with shader.loop(ceildiv(count, run)) as number:
            partial = shader.var(f"array<vec4<{type_of(self._op.result.dtype)}>, 4>()")
            with shader.loop(minimum(number * run + run, count), number * run, limit=count) as step:
                yield step, partial
            shader.add(*(f"{sums}[{row}] += {partial}[{row}];" for row in range(4)))

    def _enter_row(self, elements: Elements, number: str) -> Dim:
        """Work for the launch that has this row, and give the row's number within that."""
        if self.shared_rows:
            elements.shader.add(f"let launch = launch_of({number});")
            number = f"{number} - word(launch + {Row.FIRST_ITEM})"
        return elements.shader.bind(number, self._rows)

    def _clamped(self, elements: Elements, position: Dim, size: Dim) -> Dim:
        is_exact = dims.divide_exactly(size, TILE) is not None
        shader = elements.shader
        return shader.bind(
            shader.number(position if is_exact else minimum(position, size - 1)), size
        )

    def _before_end(self, elements: Elements, k: Dim) -> list[str]:
        depth, number = self._product.depth, elements.shader.number
        is_exact = dims.divide_exactly(depth, STEP) is not None
        return [] if is_exact else [f"{number(k)} < {number(depth)}"]

    def _left(self, elements: Elements, row: Place, k: Dim) -> str:
        return elements.guarded(
            self._before_end(elements, k),
            self._op.result.dtype,
            lambda: self._product.left(elements, row, k),
        )

    def _right(self, elements: Elements, k: Dim, column: Place) -> str:
        product = self._product

        def value() -> str:
            if self.half_weight is None:
                return product.right(elements, k, column)
            offset = (k * self._matrices + column.matrix) * product.columns + column.number
            return elements.memory.load(self.half_weight, offset, np.dtype(np.float16))

        return elements.guarded(self._before_end(elements, k), self._op.result.dtype, value)

    def _multiply(self, shader: Shader, left: str, right: str, sums: str, has_rows: str) -> None:
        """One step along k. Each thread brings four elements of a row, and of a k."""
        is_half = self.half_weight is not None
        kind = "f16" if is_half else type_of(self._op.result.dtype)
        for name in ("lefts", "rights"):
            shader.shared(name, f"vec4<{kind}>", self.threads)
        shader.add(f"var left = {left};")
        if is_half:
            shader.shared("peaks", "u32", self.threads)
            shader.shared("scales", "f32", TILE)
        # Either waits until the last step has read its pieces.
        shader.add(*_SCALE_ROWS.splitlines() if is_half else ["workgroupBarrier();"])
        shader.add(
            f"lefts[lane] = vec4<{kind}>(left);",
            f"rights[lane] = vec4<{kind}>({right});",
            "workgroupBarrier();",
        )
        with shader.when(has_rows):
            totals = shader.var("array<vec4<f16>, 4>()") if is_half else sums
            _add_products(shader, kind, totals)
            for row in range(4 if is_half else 0):
                scale = f"scales[lane / {SIDE} * 4 + {row}]"
                shader.add(f"{sums}[{row}] += vec4<f32>({totals}[{row}]) * {scale};")

    def _finish(self, elements: Elements, row: Place, column: Dim, value: str) -> None:
        if self.half_weight is not None:
            first = ceildiv(self.half_weight.tensor.size, 2) + row.matrix * self._product.columns
            scale = elements.memory.load(self.half_weight, first + column, self._op.result.dtype)
            value = f"{value} * {scale}"
        self.write_epilogue(elements, self._op, self._product.result_index(row, column), value)


def _add_products(shader: Shader, kind: str, totals: str) -> None:
    """Those of a thread's four rows and four columns, from the pieces in shared memory."""
    with shader.block(f"for (var quad = 0u; quad < {STEP // 4}; quad++)", Nesting.LOOP):
        rights = [
            shader.let(f"rights[(quad * 4 + {k}) * {SIDE} + lane % {SIDE}]") for k in range(4)
        ]
        for row in range(4):
            lefts = shader.let(f"lefts[(lane / {SIDE} * 4 + {row}) * {STEP // 4} + quad]")
            for k, right in enumerate(rights):
                total, left = f"{totals}[{row}]", f"vec4({lefts}[{k}])"
                if kind.startswith("f"):
                    shader.add(f"{total} = fma({left}, {right}, {total});")
                else:
                    shader.add(f"{total} += {left} * {right};")


def _is_alone(body: Block, load: Op) -> bool:
    """Whether its binding is read for one operand and nothing else."""
    used = [operand for op in body.ops for operand in op.operands]
    return used.count(load.result) == used.count(load.operands[0]) == 1
