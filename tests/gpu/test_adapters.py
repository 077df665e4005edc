"""Choosing an adapter, keeping within its limits, and losing it."""

import functools
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import timelane as tl
from helpers.kinds import ADAPTER
from helpers.oracle import agree, floats
from helpers.waiting import at_rest, closed_fence, outcome, script
from helpers.workloads import together
from timelane.queues.timeline.critical_section import run_locked

wgpu = pytest.importorskip("wgpu")

from timelane.kernels.gpu import adapters  # noqa: E402
from timelane.support.internals import wgpu_native  # noqa: E402

VECTOR = tl.Spec("n")
LEAST = {"max-storage-buffers-per-shader-stage": 8, "max-storage-buffer-binding-size": 1 << 20}


def offer(monkeypatch, *described):
    found = [
        SimpleNamespace(
            summary=f"{name} via {api}",
            info={"adapter_type": kind, "backend_type": api},
            features={"shader-int64"} if api == "Vulkan" else set(),
        )
        for name, kind, api in described
    ]
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: found)


def test_wgpu_is_as_we_take_it_to_be():
    assert wgpu_native.holds()


def test_the_best_adapter_is_chosen_and_software_only_by_name(monkeypatch):
    software = "llvmpipe", "CPU", "Vulkan"
    cards = [("Card", "DiscreteGPU", api) for api in ("OpenGL", "D3D12", "Vulkan")]
    offer(monkeypatch, software, ("Chip", "IntegratedGPU", "Vulkan"), *cards)
    assert adapters.choose_adapter(None).summary == "Card via Vulkan"
    assert adapters.choose_adapter("LLVM").summary == "llvmpipe via Vulkan"
    with pytest.raises(tl.InputError, match=r"no adapter has 'Other'.*Chip via Vulkan"):
        adapters.choose_adapter("Other")
    offer(monkeypatch, software)
    with pytest.raises(tl.InputError, match=r"no GPU was found.*--adapter names one: llvmpipe"):
        adapters.choose_adapter(None)
    offer(monkeypatch)
    with pytest.raises(tl.InputError, match="mesa-vulkan-drivers"):
        adapters.choose_adapter("llvmpipe")


@pytest.mark.parametrize(("kind", "adapter"), [("cpu", "llvmpipe"), ("gpu", ""), ("gpu", 0)])
def test_only_a_gpu_takes_an_adapter_and_only_by_name(kind, adapter):
    with pytest.raises(tl.InputError, match="adapter="):
        tl.Device(kind, adapter=adapter)


def test_an_error_lists_every_operation_that_has_no_kernel(own_gpu):
    device = own_gpu(without=["shader-f64"])
    with pytest.raises(tl.CompileError) as raised:
        tl.compile(lambda x: np.cumsum(np.tanh(x)), tl.Spec("n", "float64"), device=device)
    assert "tanh of float64" in str(raised.value) and "accumulate of float64" in str(raised.value)
    assert __file__ in str(raised.value)


def test_without_float16_medium_precision_is_float32(own_gpu):
    weight, device = floats(40, 50), own_gpu(without=["shader-f16"])
    module = tl.compile(lambda x: x @ weight, weight.T, device=device, precision="medium")
    np.testing.assert_allclose(module(weight.T), weight.T @ weight, atol=1e-4)


def test_a_kernel_may_have_more_operands_than_the_adapter_has_bindings(own_gpu):
    inputs = [floats(50_000, seed=seed) for seed in range(20)]
    agree(lambda *xs: functools.reduce(np.subtract, xs), inputs, [inputs], own_gpu(limits=LEAST))


@pytest.mark.anyio
async def test_calls_whose_tensors_lie_in_different_buffers_still_run_together(own_gpu):
    def fn(x):
        parts = [np.cumsum(x * factor, 1) for factor in (1, 2, 3)]
        return sum(part[::-1] for part in parts).sum(1)

    # The slab of the larger calls is more than one binding can hold.
    module = tl.compile(fn, tl.Spec(("n", 16)), device=own_gpu(limits=LEAST))
    inputs = [floats(size, 16, seed=size) for size in (3, 9000, 5000, 12000, 1, 700)]
    results = await together(*(functools.partial(module.invoke, x) for x in inputs))
    for result, x in zip(results, inputs, strict=True):
        np.testing.assert_allclose(result, fn(x), atol=1e-3)


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_a_tensor_of_a_fixed_size_may_be_larger_than_a_binding(own_gpu, precision):
    table = floats(20_011, 41)

    def fn(ids):
        logits = tl.asarray(table)[ids] @ table.T
        return logits, logits > 0

    ids, device = np.arange(0, 20_011, 1000), own_gpu(limits=LEAST)
    logits, signs = tl.compile(fn, ids, device=device, precision=precision)(ids)
    np.testing.assert_allclose(logits, table[ids] @ table.T, atol=1e-4)
    np.testing.assert_array_equal(signs, logits > 0)


def test_what_is_too_large_for_the_adapter_is_refused_by_its_limit(own_gpu):
    device = own_gpu(limits=LEAST | {"max-buffer-size": 4 << 20})
    module = tl.compile(lambda x: x + 1, VECTOR, device=device)
    with pytest.raises(tl.OutOfMemory, match=r"2000000 bytes, but the largest .* can bind"):
        module(np.zeros(500_000, np.float32))
    with pytest.raises(tl.InputError, match="count only to"):
        tl.compile(lambda x: np.arange(2**31 + x.shape[0]).max(), VECTOR, device=own_gpu())([1.0])
    assert module([1.0]) == 2


@pytest.mark.anyio
async def test_a_full_gpu_fails_only_the_work_that_needed_more(own_gpu, monkeypatch):
    device = own_gpu(limits=LEAST)
    module, gpu = tl.compile(lambda x: x + 1, VECTOR, device=device), device.backend.queue.gpu
    create, large = gpu.device.create_buffer, np.zeros(200_000, np.float32)
    assert await module.invoke([1.0]) == 2

    def refuse(size, usage):
        if size >= large.nbytes:
            raise wgpu.GPUValidationError("In wgpuDeviceCreateBuffer\n    Not enough memory left.")
        return create(size=size, usage=usage)

    with monkeypatch.context() as patch:
        patch.setattr(gpu.device, "create_buffer", refuse)
        calls = (functools.partial(module.invoke, x) for x in ([1.0], large, [2.0]))
        first, refused, last = await together(*calls)
    assert (first, type(refused), last) == (2, tl.OutOfMemory, 3)
    assert (await module.invoke(large) == 1).all()
    await at_rest(device)
    assert device.stats().live_bytes == 0


def test_trimming_gives_the_driver_its_memory_back(own_gpu):
    device = own_gpu(limits=LEAST)
    tl.compile(lambda x: np.sort(x * 2), VECTOR, device=device)(floats(100_000))
    device.close()
    for thread in run_locked(device.backend.queue.close):
        thread.join()
    assert device.backend.queue.gpu.heap.chunks
    device.trim()
    assert not device.backend.queue.gpu.heap.chunks


@pytest.mark.anyio
async def test_a_lost_gpu_fails_all_that_waits_for_it(own_gpu):
    device, start = own_gpu(), closed_fence()
    module = tl.compile(lambda x: x + 1, VECTOR, device=device)
    await (unread := module.submit([1.0])).fence
    waiting = module.submit([1.0], wait=start)
    chained = module.submit(waiting)
    device.backend.queue.gpu.device.destroy()
    start.signal()
    assert isinstance((await outcome(chained)).__cause__, tl.DeviceClosed)
    for lost in (waiting, unread, module.invoke([1.0])):
        assert "the GPU was lost" in str(await outcome(lost))
    await at_rest(device)
    assert tl.compile(lambda x: x + 1, VECTOR, device=own_gpu())([1.0]) == 2


def run_on_gpu(source):
    prelude = f"""
        import os, numpy as np, timelane as tl
        device = tl.Device("gpu", adapter={ADAPTER!r})
        module = tl.compile(lambda x: x @ x, tl.Spec(("n", "n")), device=device)
    """
    done = subprocess.run(script(prelude + source), capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.splitlines()


@pytest.mark.posix
def test_a_forked_child_is_told_that_it_has_no_gpu(gpu):
    *refusals, last = run_on_gpu("""
        pending = module.submit([[2.0]])
        pending.fence.wait_blocking()
        if (child := os.fork()) == 0:
            for use in lambda: module([[1.0]]), pending.result, lambda: tl.Device("gpu"):
                try:
                    use()
                except tl.DeviceClosed as error:
                    print(error)
            raise SystemExit(int(tl.compile(np.negative, tl.Spec(()))(1.0) != -1))
        print(os.waitpid(child, 0)[1], pending.result(), module([[3.0]]))
    """)
    assert refusals == [adapters.FORKED] * 3 and last == "0 [[4.]] [[9.]]"


def test_a_process_can_end_while_the_gpu_is_busy(gpu):
    assert run_on_gpu("""
        module([[1.0]])
        for _ in range(3):
            module.submit(np.ones((400, 400), "float32"))
        while device.backend.queue.buffers.counts["submissions"] < 2:
            os.sched_yield()
        print("leaving")
    """) == ["leaving"]
