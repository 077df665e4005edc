"""Each technique on a traced function: what the real pipeline makes of it, and that it runs."""

from itertools import pairwise

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree, assert_close, floats
from helpers.schedules import bytes_written, ops_named, scheduled
from timelane.scheduler.ir import dims
from timelane.scheduler.ir.program import walk

MATRIX = tl.Spec((6, 40))


@pytest.fixture
def run(cpu):
    def check(fn, until="hal", spec=MATRIX):
        agree(fn, [spec], [(floats(*spec.shape),)], cpu)
        return scheduled(fn, spec, until=until)

    return check


def test_updates_and_reshapes_work_in_place_unless_the_old_value_is_needed(run):
    def overwrite(x, keep=False):
        sums = np.cumsum(x, 1)
        changed = sums.copy() if keep else sums
        changed.reshape(6, 4, 10)[0, 0] = 1
        return changed, *[sums] * keep

    assert bytes_written(run(overwrite, "flow")) == [960, 40]
    assert bytes_written(run(lambda x: overwrite(x, True), "flow")) == [960, 960, 40]


def test_a_kernel_binds_each_operand_once_and_no_scalar(run):
    (kernel,) = run(lambda x: x * x + x * 2 + np.ones_like(x)).of_kind("executable")
    assert kernel.attrs["access"] == ("read", "write")


def test_identical_kernels_are_one_executable(run):
    program = run(lambda x: np.cumsum(np.cumsum(np.cumsum(x, 1), 1), 1), "flow")
    assert (len(ops_named(program, "dispatch")), len(program.of_kind("executable"))) == (3, 1)


def test_slices_fold_into_loads_and_stores(run):
    def fn(x):
        y = x + 2
        y[1::2][2, 4:][::-9] = x[::-1][1, 3::2][5:13:2] + 1
        return y

    ops = [op for kernel in run(fn).of_kind("executable") for op in kernel.body.ops]
    windows = [(op.name, *op.attrs.values()) for op in ops if "dropped" in op.attrs]
    assert windows == [("load", (4, 13), (-1, 4), (0,)), ("store", (5, 39), (2, -9), (0,))]


def test_a_large_loop_is_cut_into_blocks(run):
    (kernel,) = run(np.tanh, spec=tl.Spec((300, 1001))).of_kind("executable")
    assert dims.product(kernel.attrs["workgroups"]) > 8


def test_there_is_a_new_submission_only_where_the_host_must_act(run):
    def fn(x):
        seen = tl.host_call(np.negative, np.cumsum(x, 0), result=MATRIX)
        return np.cumsum(x, 1) + np.sort(seen)

    program = run(fn)
    names = [
        op.name for op in ops_named(program, "queue.execute", "queue.host_call", "fence.await")
    ]
    assert names == ["queue.execute", "queue.host_call", "queue.execute", "fence.await"]


def test_independent_dispatches_have_no_barrier_between_them(run):
    (commands,) = run(lambda x: np.cumsum(x, 0) + np.cumsum(x, 1)).of_kind("commands")
    names = [op.name for op in commands.body.ops if op.name != "view"]
    assert names == ["dispatch", "dispatch", "barrier", "dispatch"]
    assert commands.attrs["category"] == "dispatch"


def test_temporaries_take_turns_in_one_slab(run):
    def fn(x):
        for _ in range(8):
            x = np.cumsum(x, 0) / 4
        return x

    program = run(fn)
    (alloca,), (dealloca,) = (
        ops_named(program, "queue.alloca"),
        ops_named(program, "queue.dealloca"),
    )
    assert dealloca.operands[0] in alloca.results
    assert dealloca.operands[0].tensor.nbytes == 2 * 960


def branch_then_loop(x):
    y = tl.cond(x.sum() > 0, lambda: x + 1, lambda: x - 1)
    return tl.scan(lambda total, row: (total + row, None), y[0], y)[0]


def test_the_host_waits_only_for_a_condition_and_for_the_result():
    program = scheduled(branch_then_loop, MATRIX, disabled=frozenset(["offload"]))
    names = [op.name for op in ops_named(program, "fence.await", "item", "if", "for")]
    assert names == ["fence.await", "item", "if", "for", "fence.await"]


def test_branches_and_loops_are_part_of_one_submission(run):
    program = run(branch_then_loop)
    names = [op.name for op in ops_named(program, "queue.execute", "fence.await", "if", "for")]
    assert names == ["queue.execute", "fence.await"]


@pytest.mark.anyio
async def test_a_call_imports_a_semaphore_value_and_exports_to_a_fence(cpu):
    module, x = tl.compile(branch_then_loop, MATRIX, device=cpu), floats(6, 40)
    frames, done = tl.Semaphore(), tl.Semaphore().at(1)
    pending = module.submit(x, wait=frames.at(2), signal=done)
    frames.signal(1)
    assert not done.reached
    frames.signal(2)
    await done
    assert_close(await pending, branch_then_loop(x))


def test_only_a_blocking_device_waits_on_the_host_around_every_operation(make_device):
    blocking = make_device("sync")
    assert agree(branch_then_loop, [MATRIX], [(floats(6, 40),)], blocking).ir("hal").count(
        "fence.await"
    ) > len(ops_named(scheduled(branch_then_loop, MATRIX), "fence.await"))
    ops = walk(scheduled(branch_then_loop, MATRIX, blocking=True).functions["main"].body)
    queued = [(op, following) for op, following in pairwise(ops) if op.name.startswith("queue.")]
    assert queued
    for op, following in queued:
        assert all(operand.is_tensor for operand in op.operands)
        assert (following.name, following.operands) == ("fence.await", op.results[-1:])
