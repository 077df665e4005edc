"""The platform layer: on this system, and with stand-ins for the calls that only macOS has."""

import _thread
import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
import threading
from contextvars import ContextVar
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from packaging.requirements import Requirement

import timelane as tl
from helpers.interrupts import FOLDERS
from helpers.leftovers import is_running
from helpers.systems import FREE_THREADED, WINDOWS
from helpers.waiting import closed_fence, run_script, script
from timelane.kernels.codegen import levels
from timelane.runtime.format import backing
from timelane.support.platform import (
    default_lanes,
    features,
    files,
    limits,
    memory,
    processes,
    threads,
    topology,
)

ROOT = Path(__file__).parents[2]


def pretend(monkeypatch, system):
    """Only the platform layer is told."""
    for module in (features, files, limits, memory, processes, threads, topology):
        monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": system}))


@pytest.fixture(params=[sys.platform, *(["darwin"] if sys.platform == "linux" else [])])
def system(request, monkeypatch):
    """This system, and on Linux macOS too. Gives the full syncs that the stand-in was asked for."""
    asked = []
    if request.param != sys.platform:
        pretend(monkeypatch, request.param)
        stand_in = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: asked.append(command))
        monkeypatch.setitem(sys.modules, "fcntl", stand_in)
        for name in ("sendfile", "sched_getaffinity", "waitid"):
            monkeypatch.delattr(os, name)
    return SimpleNamespace(is_pretended=request.param != sys.platform, asked=asked)


def test_a_large_module_is_saved_and_mapped(system, tmp_path):
    table = np.arange(backing.MAPPED_FROM // 3, dtype="float32").reshape(-1, 1)
    with tl.Device("reference") as device:
        lookup = tl.compile(lambda n: tl.asarray(table)[n], tl.Spec(2, "int64"), device=device)
        lookup.save(tmp_path / "a.tlm")
        loaded = tl.compile(tmp_path / "a.tlm", device=device)
        tl.compile(np.negative, tl.Spec(1), device=device).save(tmp_path / "a.tlm")
        (tmp_path / "a.tlm").unlink()
        assert loaded([1, -1]).tolist() == [[1], [len(table) - 1]]
    assert system.asked == [51, 51] * system.is_pretended


def test_the_defaults_fit_the_machine(system):
    assert 1 <= default_lanes() <= limits.usable_cpus() <= psutil.cpu_count()
    assert 0 < limits.default_memory_limit() <= psutil.virtual_memory().total // 2


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_psutil_is_installed_wherever_it_is_imported(platform):
    requirements = map(Requirement, importlib.metadata.requires("timelane"))
    (psutil_needed,) = (each for each in requirements if each.name == "psutil")
    assert psutil_needed.marker.evaluate({"sys_platform": platform})


def test_memory_is_zeros_or_refused(system):
    memory.ask_for_pages(mapping := memory.map_private(5000), True, 0, 5000)
    assert not any(mapping[:])
    with pytest.raises(MemoryError):
        memory.map_private(1 << 60)


def test_a_child_ends_with_its_parent(system, tmp_path):
    source = """
        import threading
        from timelane.support.platform.processes import end_with_parent
        end_with_parent()
        threading.Event().wait()
    """
    with (tmp_path / "log").open("w") as log, processes.start_child(script(source), log) as child:
        child.stdin.close()
        assert child.wait(100) == 1
    assert not (tmp_path / "log").read_text()


def test_a_kill_reaches_a_grandchild():
    source = """
        import subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
        print(child.pid, flush=True)
        child.wait()
    """
    with subprocess.Popen(script(source), stdout=subprocess.PIPE, start_new_session=True) as child:
        grandchild = int(child.stdout.readline())
        assert processes.has_children() and is_running(grandchild)
        processes.kill_with_descendants(child.pid)
        assert child.stdout.read() == b"", "both held the pipe open"


def test_a_blocking_wait_sees_ctrl_c_that_does_not_end_its_sleep(monkeypatch):
    """That is how it comes on Windows."""
    pretend(monkeypatch, "win32")
    threads.wait_for_bell(SimpleQueue(), 0.15)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.01, _thread.interrupt_main).start()
        closed_fence().wait_blocking()


@pytest.mark.skipif(not WINDOWS, reason="elsewhere an open file can be replaced")
def test_a_save_waits_for_a_reader_but_not_for_ever(tmp_path, monkeypatch):
    module = tl.compile(np.negative, tl.Spec(1))
    (path := tmp_path / "a.tlm").write_bytes(b"old")
    with path.open("rb") as reader:
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(files, "IN_USE_SECONDS", 0.05)
            module.save(path)
        assert list(tmp_path.iterdir()) == [path] and reader.read() == b"old"
        threading.Timer(0.1, reader.close).start()
        module.save(path)
    assert tl.compile(path)([2]) == -2


def test_the_features_of_an_apple_cpu(monkeypatch):
    known = {b"hw.optional.arm.FEAT_LSE": 1, b"hw.optional.arm.FEAT_DotProd": 1}
    pointer, size = ctypes.POINTER(ctypes.c_int), ctypes.c_size_t

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, pointer, ctypes.POINTER(size), ctypes.c_void_p, size
    )
    def sysctlbyname(name, value, length, new, new_length):
        if name not in known or length[0] != 4 or new:
            return -1
        value[0] = known[name]
        return 0

    pretend(monkeypatch, "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert features.arm_features() == {"lse": True, "dotprod": True, "i8mm": False, "bf16": False}


@pytest.mark.skipif(not levels.native().has("amx-int8"), reason="this CPU has no AMX")
def test_amx_is_left_alone_where_the_system_refuses_it(monkeypatch):
    monkeypatch.setattr(levels, "request_amx", lambda: False)
    refused = levels.native.__wrapped__()
    assert refused.has("vnni") and not refused.has("amx-int8")


@pytest.mark.skipif(not levels.native().is_arm, reason="this is not an Arm CPU")
def test_the_features_of_this_arm_cpu_are_those_that_numpy_finds():
    assert levels.native().has("dotprod") == np._core._multiarray_umath.__cpu_features__["ASIMDDP"]


@pytest.mark.skipif(not FREE_THREADED, reason="this Python always has the GIL")
def test_nothing_that_timelane_imports_turns_the_gil_on(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    source = f"""
        import sys, timelane as tl, timelane.frontends.onnx_import.importer
        tl.compile(lambda x: -x, tl.Spec(1)).save({str(tmp_path / "a.tlm")!r})
        print(sys._is_gil_enabled())
    """
    assert run_script(source) == "False"


def test_a_thread_keeps_nothing_of_its_starters_context():
    variable, seen = ContextVar("caller"), SimpleQueue()
    variable.set("the starter's")
    threads.start_thread("test", lambda: seen.put(variable.get(None)))
    assert seen.get() is None


@pytest.mark.linux
def test_a_clone_works_without_links(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=lambda _, names: {*FOLDERS} & {*names})
    for name in FOLDERS:
        shutil.copytree(ROOT / name, tmp_path / name)
        (tmp_path / "src" / "timelane" / name).write_text(f"../../{name}")
    source = """
        import timelane as tl, timelane.support.disk_cache
        print(tl.queues.__file__, timelane.support.disk_cache.source_digest("queues") is not None)
    """
    printed = subprocess.check_output(script(source), cwd=tmp_path / "src", text=True)
    assert printed.split() == [str(tmp_path / "queues" / "__init__.py"), "True"]
