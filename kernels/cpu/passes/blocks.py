"""Joins a depthwise convolution with the products before and after it, as in an inverted residual.

The tensors between them are a mobile network's largest. A workgroup takes a band of lines through
all three steps, so they stay in cache. Lines that two bands read are made twice.

Elementwise code, such as a squeeze-excite scale or a batch norm, joins the product after it too.
"""

from functools import partial

from ....scheduler.ir import dims
from ....scheduler.ir.commands import work_of
from ....scheduler.ir.dims import Dim, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.program import Block, Function, Op, Program, Value
from ....scheduler.ir.windows import Window, windows_of
from .joining import Follower, join_dispatches
from .plan import KernelKind, KernelPlan, main_op
from .products import QUANTIZED_BYTES, RESIDENT_BYTES, quantized_row_bytes

BAND_BYTES = 256 << 10
"""The lines of a band take about this much memory between two steps."""
LARGE_BYTES = 512 << 10
"""A smaller tensor stays in cache anyway."""
MAX_SHARED_LINES = 3
MAX_BAND = 14


def form_blocks(program: Program) -> None:
    join_dispatches(program, partial(_stages, program), partial(_plan, program))


def _stages(program: Program, first: Op, follower: Follower) -> list[Op]:
    def kernel(op: Op) -> Function:
        return program.functions[op.attrs["entry"]]

    def following(op: Op) -> Op | None:
        """The next stage, if that reads the result of `op` once, as it is."""
        user, batch_of_one = follower(op), op.result.shape[1:]
        size = dims.product(batch_of_one) * op.result.dtype.itemsize
        if user is None or dims.nonnegative(LARGE_BYTES - size):
            return None
        return user if _takes_whole(kernel(user), user.operands.index(op.result)) else None

    if _works_by_pixels(kernel(first)):
        user = following(first)
        joins = user is not None and _is_light_matmul(kernel(user), BAND_BYTES)
        return [first, user] if user is not None and joins else []
    stages = [first]
    if _is_light_product(kernel(first)):
        second = following(first)
        lines = None if second is None else _lines(kernel(second))
        if second is None or lines is None or _shared_lines(lines) > MAX_SHARED_LINES:
            return []
        stages.append(second)
    elif _lines(kernel(first)) is None:
        return []
    last = following(stages[-1])
    if last is not None and _is_light_matmul(kernel(last)):
        # One that widens again is better as the start of the next block.
        after = following(last)
        widens = dims.nonnegative(last.result.shape[-1] - stages[-1].result.shape[-1])
        if not (widens and after is not None and _lines(kernel(after)) is not None):
            stages.append(last)
    return stages if len(stages) > 1 else []


def _main(executable: Function) -> Op:
    op = main_op(executable.body)
    assert op is not None
    return op


def _makes_an_image(executable: Function) -> bool:
    """Whether it stores its main operation's elements where they are in that one's result."""
    stored, shape = executable.body.ops[-1].operands[1], _main(executable).result.shape
    plain = stored.shape == shape and stored.made_by("transpose") is None
    return plain and len(shape) == 4


def _works_by_pixels(executable: Function) -> bool:
    plan, stored = KernelPlan.of(executable), executable.body.ops[-1].operands[1]
    return plan.kind is KernelKind.LOOPS and (plan.split, len(stored.shape)) == (3, 4)


def _is_light_matmul(executable: Function, most: int = RESIDENT_BYTES) -> bool:
    return _is_light_product(executable, most) and _main(executable).name == "matmul"


def _is_light_product(executable: Function, most: int = RESIDENT_BYTES) -> bool:
    """Each band reads the whole weight, which must therefore stay in cache."""
    if KernelPlan.of(executable).kind is not KernelKind.PACKED or not _makes_an_image(executable):
        return False
    op, height = _main(executable), KernelPlan.of(executable).height
    if "quantized" in op.attrs and height * quantized_row_bytes(op) > QUANTIZED_BYTES:
        return False
    weight = op.operands[1]
    return weight.dtype.kind == "f" and dims.nonnegative(most - weight.tensor.nbytes)


def _lines(executable: Function) -> Window | None:
    """How the windows slide down an image, if this is a depthwise convolution or a pool of one."""
    if KernelPlan.of(executable).kind is not KernelKind.WINDOW or not _makes_an_image(executable):
        return None
    return windows_of(_main(executable))[0]


def _shared_lines(lines: Window) -> int:
    return max((lines.length - 1) * lines.dilation + 1 - lines.step, 0)


def _takes_whole(executable: Function, slot: int) -> bool:
    body, op = executable.body, main_op(executable.body)
    binding, load = body.arguments[slot], None if op is None else op.operands[0].made_by("load")
    if load is None or load.operands != [binding] or load.result.type != binding.type:
        return False

    def uses(value: Value) -> int:
        return sum(each.operands.count(value) for each in body.ops)

    return set(load.attrs["steps"]) == {1} and uses(binding) == uses(load.result) == 1


def _line_bytes(image: Value) -> Dim:
    return maximum(dims.product(image.shape[2:]) * image.dtype.itemsize, 1)


def _plan(program: Program, body: Block) -> KernelPlan:
    found = [_lines(program.functions[stage.attrs["entry"]]) for stage in body.ops]
    passing, (batch, height, _, _) = body.ops[0].operands[-1], body.ops[-1].operands[-1].shape
    fitting, least = floordiv(BAND_BYTES, _line_bytes(passing)), 1
    if found[0] is None and (lines := found[1]) is not None:
        fitting = floordiv(fitting - _shared_lines(lines), lines.step)
        least = max(3 * _shared_lines(lines), 1)
    most = minimum(maximum(fitting, least), MAX_BAND)
    # Bands of one height, and an even number of them.
    band = ceildiv(height, maximum(ceildiv(height, 2 * most), 1) * 2)
    work = dims.total(work_of(stage, program) for stage in body.ops)
    return KernelPlan.over(KernelKind.BLOCK, (batch, height), (1, band), work)
