"""`tl.load`, the process that imports ONNX files, and the cache of what it makes."""

import contextvars
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import numpy as np
import onnx
import pytest

import timelane as tl
from helpers.onnx_models import normal, parse
from helpers.systems import WINDOWS
from helpers.waiting import Gate, outcome, run_script, until
from timelane.runtime import sources
from timelane.runtime.caches import onnx_imports
from timelane.support.progress import watcher

X = normal(3, 8)


def linear(weight):
    return parse("g (float[n, 8] x) => (float[n, 200] y) { y = MatMul(x, w) }", w=weight)


@pytest.fixture
def model(tmp_path):
    onnx.save(linear(normal(8, 200)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def steps_of(path, device, weight):
    """The steps of compiling `path`, which must turn out to multiply by `weight`."""
    steps, context = set(), contextvars.copy_context()
    context.run(watcher.set, steps.add)
    module = context.run(tl.compile, path, device=device)
    np.testing.assert_allclose(module(X), X @ weight, atol=1e-5)
    return steps & {"importing the model", "scheduling"}


COLD = {"importing the model", "scheduling"}


@pytest.fixture
def worker(monkeypatch):
    """`worker(source)` runs `source` before the import. It gives the list of processes started."""
    started, popen, real = [], subprocess.Popen, onnx_imports._WORKER

    def spy(*args, **options):
        started.append(popen(*args, **options))
        return started[-1]

    def prepare(source):
        monkeypatch.setattr(subprocess, "Popen", spy)
        monkeypatch.setattr(onnx_imports, "_WORKER", f"{source}\n{real}")
        return started

    return prepare


def test_neither_a_cold_nor_a_warm_load_imports_onnx(cache, model):
    source = f"""
        import sys
        import timelane as tl
        from timelane.support.progress import watcher

        watcher.set((steps := set()).add)
        module = tl.compile({str(model)!r})
        slow = {{step.split()[0] for step in steps}} & {{"importing", "scheduling", "compiling"}}
        print(len(slow), "onnx" in sys.modules, module([[1.0] * 8]).sum())
    """
    cold, warm = run_script(source).split(), run_script(source).split()
    assert (cold[:2], warm[:2]) == (["3", "False"], ["0", "False"])
    assert float(cold[2]) == float(warm[2]) == pytest.approx(normal(8, 200).sum(), abs=1e-3)


def test_a_warm_load_imports_no_compiler_and_can_still_do_everything(cache, model, tmp_path):
    source = f"""
        import pickle, sys
        import timelane as tl

        module = tl.compile({str(model)!r})
        x, parts = [[1.0] * 8], ("numpy_api", "passes.flow", "emit", "parser", "perfetto")
        answer = module(x)
        print(sum(f".{{part}}" in name for name in list(sys.modules) for part in parts) > 0)
        with tl.trace(None) as trace:
            module(x)
        module.save(saved := {str(tmp_path / "saved.tlm")!r})
        inlined = tl.compile(lambda x: module(x), tl.Spec((1, 8)))
        for other in (tl.compile(saved), pickle.loads(pickle.dumps(module)), inlined):
            assert (other(x) == answer).all()
        assert "by [8, 200]" in trace.dispatches[0][0] and "matmul" in module.ir("hal")
    """
    assert [run_script(source).strip() for _ in ("cold", "warm")] == ["True", "False"]


def test_asyncio_is_not_imported_but_may_be_later(cache, model):
    source = f"""
        import sys
        import timelane.onnxruntime as ort

        module = ort.InferenceSession({str(model)!r}).module
        answer = module(x := [[1.0] * 8])
        print("asyncio" in sys.modules)
        import asyncio
        print((asyncio.run(module.invoke(x)) == answer).all())
    """
    assert run_script(source).split() == ["False", "True"]


def test_a_damaged_build_or_a_lost_schedule_is_made_again(cache, model, cpu):
    assert steps_of(model, cpu, normal(8, 200)) == COLD
    (build,) = (cache / "builds").iterdir()
    build.write_bytes(damaged := build.read_bytes()[:-9] + b"something")
    assert not steps_of(model, cpu, normal(8, 200))
    assert build.read_bytes() != damaged
    shutil.rmtree(cache / "schedules")
    assert steps_of(model, cpu, normal(8, 200)) == {"scheduling"}


def test_the_cache_follows_contents_and_is_rebuilt_when_damaged(cache, model, reference):
    assert steps_of(model, reference, normal(8, 200)) == COLD
    before = model.stat()
    onnx.save(linear(other := normal(8, 200, seed=1)), model)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert steps_of(model, reference, other) == COLD
    assert not steps_of(model, reference, other)
    for entry in filter(Path.is_file, cache.rglob("*")):
        entry.write_bytes(entry.read_bytes()[:-9] + b"something")
    assert steps_of(model, reference, other) == COLD
    assert not steps_of(model, reference, other)


def test_bytes_are_cached_as_their_file_is(cache, model, reference, monkeypatch):
    monkeypatch.setattr(sources, "MIN_CACHED_BYTES", 0)
    assert steps_of(model.read_bytes(), reference, normal(8, 200)) == COLD
    for source in (model.read_bytes(), model):
        assert not steps_of(source, reference, normal(8, 200))
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    assert steps_of(model, reference, normal(8, 200)) == COLD
    monkeypatch.chdir(model.parent)
    with pytest.raises(tl.CompileError, match="the model in bytes keeps 'w' in an external file"):
        tl.compile(model.read_bytes(), device=reference)


def test_external_weights_count_as_contents(cache, tmp_path, reference, monkeypatch):
    weight, folder = normal(8, 200), tmp_path / "model"
    folder.mkdir()
    onnx.save(linear(weight), folder / "a.onnx", save_as_external_data=True, location="weights")
    monkeypatch.chdir(tmp_path)
    assert steps_of("model/a.onnx", reference, weight) == COLD
    monkeypatch.chdir(folder)
    assert not steps_of("a.onnx", reference, weight)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert not steps_of(copy / "a.onnx", reference, weight)
    (folder / "weights").write_bytes((2 * weight).tobytes())
    assert steps_of("a.onnx", reference, 2 * weight) == COLD
    assert not steps_of(copy / "a.onnx", reference, weight)
    (folder / "weights").unlink()
    if not WINDOWS:
        (folder / "weights").symlink_to(copy / "weights")
        with pytest.raises(tl.CompileError, match="outside the model's folder"):
            tl.compile("a.onnx", device=reference)
        (folder / "weights").unlink()
    with pytest.raises(tl.CompileError, match=r"model.weights"):
        tl.compile("a.onnx", device=reference)


def test_a_file_that_changes_during_its_import_is_not_cached(cache, model, reference, worker):
    onnx.save(linear(other := normal(8, 200, seed=1)), newer := model.with_name("newer.onnx"))
    worker(f"import shutil; shutil.copy({str(newer)!r}, {str(model)!r})")
    assert steps_of(model, reference, other) == COLD
    assert not list((cache / "models").iterdir())


def test_the_schedule_depends_on_the_options_and_the_device(cache, tmp_path, make_device):
    def chained(x):
        return tl.cond(x.sum() > 0, np.sort, np.cumsum, x)

    reference = make_device("reference")
    tl.compile(chained, tl.Spec(4), device=reference).save(tmp_path / "a.tlm")
    for device, favour in ((reference, "concurrency"), (reference, "memory"), ("sync", "memory")):
        device = make_device(device) if device == "sync" else device
        module = tl.compile(tmp_path / "a.tlm", device=device, favour=favour)
        assert module([4, 3, 2, 1]).tolist() == [1, 2, 3, 4]
    assert len(list((cache / "schedules").iterdir())) == 3


def test_loading_needs_no_cache(model, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("TIMELANE_CACHE", str(model / "below a file"))
    assert steps_of(model, reference, normal(8, 200)) == COLD


@pytest.mark.parametrize("lack", ["an interpreter", "a folder"])
def test_loading_needs_no_second_process(lack, model, reference, monkeypatch):
    monkeypatch.setenv("TIMELANE_CACHE", os.devnull)
    if lack == "a folder":
        monkeypatch.setattr("tempfile.tempdir", os.devnull)
    else:
        monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert steps_of(model, reference, normal(8, 200)) == {"scheduling"}


@pytest.mark.posix
def test_a_path_to_an_open_file_loads(cache, model, reference):
    with model.open("rb") as file:
        assert steps_of(f"/dev/fd/{file.fileno()}", reference, normal(8, 200)) == {"scheduling"}


def test_errors_cross_intact(tmp_path, reference):
    broken = parse("g (float[2] x) => (float[2] y) { y = Conjure(x) }")
    onnx.save(broken, tmp_path / "broken.onnx")
    errors = []
    for source in (broken, tmp_path / "broken.onnx"):
        with pytest.raises(tl.CompileError, match="Conjure") as caught:
            tl.compile(source, device=reference)
        errors.append((str(caught.value), getattr(caught.value, "__notes__", [])))
    assert errors[0] == errors[1]


def test_warnings_cross_cold_and_warm(cache, tmp_path, reference, worker):
    onnx.save(parse("g (float[2, 2] x) => (float y) { y = Det(x) }"), tmp_path / "det.onnx")
    started = worker(
        "import warnings, timelane.frontends.onnx_import.importer as i\n"
        "class Odd(FutureWarning): pass\n"
        "i.import_model = lambda *a, real=i.import_model: warnings.warn('odd', Odd) or real(*a)"
    )
    for _ in ("cold", "warm"):
        with pytest.warns(Warning) as caught:
            module = tl.compile(tmp_path / "det.onnx", device=reference)
        assert [each.category for each in caught] == [FutureWarning, RuntimeWarning]
        assert "Det" in str(caught[1].message)
        assert module([[1, 2], [3, 4]]) == pytest.approx(-2)
    assert sum("caches.worker" in each.args[2] for each in started) == 1


def killed_by(name, *expected):
    source = f"import os, signal; os.kill(os.getpid(), signal.{name})"
    return pytest.param(source, *expected, marks=pytest.mark.posix)


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        killed_by("SIGTERM", tl.CompileError, "Terminated"),
        killed_by("SIGKILL", tl.OutOfMemory, "was killed"),
        ("import absent_package", tl.CompileError, "No module named 'absent_package'"),
    ],
)
def test_the_death_of_the_importer_is_an_error(source, kind, message, cache, model, worker):
    worker(source)
    with pytest.raises(kind, match=f"model.onnx .*{message}"):
        tl.compile(model)
    assert not list((cache / "models").iterdir())


def test_what_is_not_a_file_is_refused_at_once(tmp_path):
    refusals = {"absent": "No such", "folder": "direct"}
    (tmp_path / "folder.onnx").mkdir()
    if not WINDOWS:
        os.mkfifo(tmp_path / "pipe.onnx")
        refusals["pipe"] = "not a regular"
    for name, message in refusals.items():
        with pytest.raises(tl.CompileError, match=f"cannot read .*{name}.onnx: .*{message}"):
            tl.compile(tmp_path / f"{name}.onnx")
    with pytest.raises(tl.InputError, match="null"):
        tl.compile("a\0b")


@pytest.mark.anyio
async def test_cancelling_a_load_ends_its_process(cache, model, worker):
    started = worker("import threading; threading.Event().wait()")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tl.load, model)
        await until(lambda: started)
        tasks.cancel_scope.cancel()
    await until(lambda: all(each.name != "timelane-load" for each in threading.enumerate()))
    assert started[0].returncode == (1 if WINDOWS else -signal.SIGKILL)
    # Windows may keep the draft's log open a moment longer. That draft is swept up a day later.
    assert not [each for each in (cache / "models").iterdir() if each.is_file() or not WINDOWS]


@pytest.mark.anyio
async def test_the_loop_goes_on_while_a_function_is_traced(reference):
    gate, flavour, loaded = Gate(), contextvars.ContextVar("flavour"), []

    async def load():
        flavour.set(3)
        loaded.append(await tl.load(lambda x: gate(x) * flavour.get(), X, device=reference))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(load)
        await gate.entered()
        gate.open()
    np.testing.assert_array_equal(await loaded[0].invoke(X), X * 3)


@pytest.mark.anyio
async def test_load_raises_what_compile_does():
    assert isinstance(await outcome(tl.load(lambda x: 1 // 0, X)), ZeroDivisionError)
    assert isinstance(await outcome(tl.load(3)), tl.InputError)


def test_loads_of_one_file_at_once_share_the_cache(cache, model, reference, worker, monkeypatch):
    turns = threading.Semaphore(1)
    monkeypatch.setattr(onnx_imports, "_turns", lambda: turns)
    started, modules = worker(""), []
    threads = [
        threading.Thread(target=lambda: modules.append(tl.compile(model, device=reference)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    shutil.rmtree(cache)
    assert (len(started), len(modules)) == (1, 4)
    for module in modules:
        np.testing.assert_allclose(module(X), X @ normal(8, 200), atol=1e-5)


def test_a_model_or_a_saved_module_in_bytes(cpu, tmp_path):
    weight = normal(8, 200)
    model = linear(weight)
    model.metadata_props.add(key='a "key"', value="two\nlines")
    tl.compile(model.SerializeToString(), device=cpu).save(tmp_path / "saved.tlm")
    module = tl.compile((tmp_path / "saved.tlm").read_bytes(), device=cpu)
    np.testing.assert_allclose(module(X), X @ weight, atol=1e-5)
    assert r'metadata = [["a \"key\"", "two\nlines"]]' in module.ir("input")
    for data in (b"", b"model.onnx", (tmp_path / "saved.tlm").read_bytes()[:-9]):
        with pytest.raises(tl.CompileError, match="the model in bytes"):
            tl.compile(data)


def test_outputs_cut_a_model_before_what_cannot_run(cpu, tmp_path):
    text = "g (float[n, 8] x) => (y, z) { h = Neg(x) y = Abs(h) z = com.microsoft.Odd(y) }"
    onnx.save(parse(text), tmp_path / "model.onnx")
    for names, expected in ((["y", "h"], (abs(X), -X)), (["h"], -X)):
        module = tl.compile(tmp_path / "model.onnx", device=cpu, outputs=names)
        assert list(module.outputs) == names
        np.testing.assert_array_equal(module(X), expected)


def test_outputs_of_a_function_and_of_a_saved_module(cpu, tmp_path):
    def fn(x):
        return {"product": x @ normal(8, 200), "sum": x + 1}

    tl.compile(fn, X, device=cpu).save(tmp_path / "saved.tlm")
    for source, specs in ((fn, [X]), (tmp_path / "saved.tlm", [])):
        module = tl.compile(source, *specs, device=cpu, outputs=["sum"])
        np.testing.assert_array_equal(module(X), X + 1)
        assert "matmul" not in module.ir("input")


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(["q"], "no output 'q', only"), ("y", "list of"), ([], "list of"), (["y", "y"], "different")],
)
def test_bad_outputs_are_refused(outputs, message):
    for source, specs in ((linear(normal(8, 200)), []), (lambda x: -x, [X])):
        with pytest.raises(tl.InputError, match=message):
            tl.compile(source, *specs, outputs=outputs)
