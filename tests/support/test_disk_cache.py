"""The cache of kernels on disk, and the class that all the caches are made of."""

import os
import stat
import subprocess
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import timelane as tl
from helpers.systems import WINDOWS
from helpers.waiting import script
from timelane.kernels.codegen import levels, libraries, linking
from timelane.kernels.codegen.compiler import _new_machine, _optimised
from timelane.kernels.cpu.executor.building import DISPATCHER
from timelane.support import disk_cache


@pytest.fixture(scope="module")
def dispatcher():
    return libraries.images([DISPATCHER], levels.host())[0]


@pytest.fixture
def compiles(cpu, dispatcher, monkeypatch):
    """Compiles as a new process would, checks the result, and says how many kernels were made."""

    def count(addend=1):
        made, real = [], libraries.machine_code
        with monkeypatch.context() as patch:
            patch.setattr(
                linking, "_loaded", OrderedDict({dispatcher.key: linking.link(dispatcher)})
            )
            patch.setattr(libraries, "machine_code", lambda *args: made.append(1) or real(*args))
            module = tl.compile(lambda x: x + addend, tl.Spec(3), device=cpu)
        np.testing.assert_array_equal(module([1, 2, 3]), np.add([1, 2, 3], addend))
        return len(made)

    return count


def kernels_in(cache):
    return sorted(cache.glob("kernels/*/*"))


def test_threads_that_need_the_same_library_make_it_once(cache):
    has_begun, may_end, written = threading.Event(), threading.Event(), []

    def source(name, work):
        def write(target):
            written.append(name)
            work()
            return f"define i64 @{name}() {{ ret i64 0 }}"

        return libraries.LibrarySource(f"{cache} {name}", write, [name])

    shared = source("shared", lambda: (has_begun.set(), may_end.wait(20)))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(libraries.images, [shared], levels.host())
        assert has_begun.wait(20)
        second = libraries.images([shared, source("own", may_end.set)], levels.host())
        assert first.result(20)[0].code == second[0].code
    assert written == ["shared", "own"]


def test_a_kernel_is_compiled_once(compiles, cache):
    assert [compiles(), compiles(), compiles(2), compiles()] == [1, 0, 1, 0]
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700 or WINDOWS


@pytest.mark.parametrize(
    "change", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_kernel_is_rebuilt(change, compiles, cache):
    compiles()
    (entry,) = kernels_in(cache)
    entry.write_bytes(change(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_one_kernel_cannot_stand_in_for_another(compiles, cache):
    compiles(1), compiles(2)
    first, second = kernels_in(cache)
    first.write_bytes(second.read_bytes())
    assert compiles(1) + compiles(2) == 1


@pytest.mark.posix
@pytest.mark.parametrize("mode", [0o660, 0o606], ids=["group", "anyone"])
def test_code_that_others_could_have_written_is_not_run(compiles, cache, mode):
    compiles()
    kernels_in(cache)[0].chmod(mode)
    with pytest.warns(UserWarning, match="another user can write"):
        assert [compiles(), compiles()] == [1, 0]


def test_pythons_with_and_without_the_gil_share_no_code(compiles, cache, monkeypatch):
    compiles()
    monkeypatch.setattr(levels, "ARRAY_DATA_OFFSET", levels.ARRAY_DATA_OFFSET + 16)
    assert compiles() == 1


def test_another_generator_or_compiler_gets_other_code(compiles, cache, monkeypatch):
    compiles()
    monkeypatch.setattr(levels, "source_digest", lambda *layers: "edited")
    assert [compiles(), compiles()] == [1, 0]
    monkeypatch.setattr(levels.llvm, "llvm_version_info", (99, 0, 0))
    assert [compiles(), compiles()] == [1, 0]
    monkeypatch.setattr(levels, "source_digest", lambda *layers: None)
    assert [compiles(), compiles()] == [1, 1]


def test_the_source_digest_follows_the_files_that_this_process_runs(tmp_path, monkeypatch):
    def digest_of(text, imported):
        (tmp_path / "layer" / "deep").mkdir(parents=True, exist_ok=True)
        (tmp_path / "layer" / "deep" / "code.py").write_text(text)
        monkeypatch.setattr(disk_cache, "_IMPORTED", imported)
        return disk_cache._layer_digest.__wrapped__("layer")

    monkeypatch.setattr(disk_cache, "_PACKAGE", tmp_path)
    monkeypatch.setattr(disk_cache, "_digested", set())
    later = time.time_ns() + 10**12
    assert digest_of("a", later) == digest_of("a", later) != digest_of("b", later)
    assert digest_of("edited since the import", 0) is None


def test_nothing_is_cached_after_an_upgrade_under_a_running_process(compiles, cache, monkeypatch):
    levels.generator()
    monkeypatch.setattr(disk_cache, "_IMPORTED", 0)
    assert [compiles(), compiles()] == [1, 1]


def test_code_that_is_made_side_by_side_is_what_llvmlite_makes(cache):
    target = levels.native()
    text = "define i64 @f(i64 %x) {{\n%y = mul i64 %x, {}\nret i64 %y\n}}"
    sources = [
        libraries.LibrarySource(str(n), lambda _, n=n: text.format(n), ["f"]) for n in range(40)
    ]
    made, machine = libraries.images(sources, target), _new_machine(target)
    for source, image in zip(sources, made, strict=True):
        assert image.code == machine.emit_object(_optimised(source.write(0), target, machine))


def test_no_compiling_thread_outlives_a_failure_or_a_cancellation(cache):
    def refuse(_):
        raise tl.Cancelled("enough")

    with pytest.raises(tl.Cancelled):
        libraries.images(
            [libraries.LibrarySource(str(-n), refuse, []) for n in range(9)], levels.host()
        )
    assert "timelane-compile" not in [thread.name for thread in threading.enumerate()]


def test_the_cache_is_optional(compiles, monkeypatch):
    monkeypatch.setenv("TIMELANE_CACHE", os.devnull)
    assert [compiles(), compiles()] == [1, 1]


@pytest.mark.linux
def test_the_default_place_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIMELANE_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.root() == tmp_path / "timelane"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert str(disk_cache.root()) == os.devnull


def test_a_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    small = disk_cache.DiskCache("cache", 30)

    def put(key, size, used=None):
        with small.staging() as folder:
            (folder / key).write_bytes(bytes(size))
            if used is not None:
                os.utime(folder / key, (used, used))
            small.keep(folder / key, key)
        return sorted(entry.name for entry in (cache / "cache").iterdir())

    assert [put(key, 10, used) for used, key in enumerate("abc")][-1] == ["a", "b", "c"]
    small.open("a").close()
    assert put("d", 10) == put("too large", 31) == ["a", "c", "d"]
    for name in ("draft-abandoned", "draft-in-use"):
        (cache / "cache" / name).mkdir()
    os.utime(cache / "cache" / "draft-abandoned", (0, 0))
    assert put("e", 10) == ["a", "d", "draft-in-use", "e"]
    monkeypatch.setattr(disk_cache, "MAX_ENTRIES", 1)
    assert put("f", 1, used=time.time() + 60) == ["draft-in-use", "f"]


def test_processes_that_share_a_small_cache_see_only_whole_entries(cache):
    source = """
        import contextlib, itertools
        from timelane.support.disk_cache import DiskCache

        cache, hits = DiskCache("cache", 300_000), 0
        for key in itertools.islice(itertools.cycle("abacadaeaf"), 300):
            with contextlib.suppress(FileNotFoundError), cache.open(key) as file:
                assert file.read() == key.encode() * 100_000
                hits += 1
            with cache.staging() as folder:
                (folder / key).write_bytes(key.encode() * 100_000)
                cache.keep(folder / key, key)
        assert hits
    """
    processes = [subprocess.Popen(script(source)) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(list((cache / "cache").iterdir())) <= 3
