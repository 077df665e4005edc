"""Imports an ONNX file in another process, and caches the result.

Importing the onnx package and parsing a model each hold the GIL for a long time, and leave copies
of the weights behind. They can also crash on a malformed file.
"""

import contextlib
import functools
import importlib.util
import json
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import xxhash

from ...errors import CompileError, OutOfMemory
from ...frontends.onnx_import.locations import locate
from ...support.disk_cache import DiskCache, changed_since, digest, source_digest
from ...support.platform import usable_cpus
from ...support.platform.files import is_same_for_other_processes, open_regular
from ...support.platform.processes import at_fork, start_child, was_killed
from ...support.progress import report
from ..format.container import Container, Contents, checksum, dense
from . import pickling
from .messages import rebuild_error, repeat_warnings

MAX_CACHED_BYTES = 8 << 30
REQUEST, MODULE, FAILURE = "outputs.json", "program", "failure.json"

Names = tuple[str, ...] | None
"""The outputs to keep, or None for the model's own."""

on_import: ContextVar[Callable[[], object]] = ContextVar("timelane_on_import", default=tuple)
"""What a thread calls once another process has begun to import its model."""

_POLL_SECONDS = 0.005
_MISSES = OSError, CompileError, ValueError, TypeError
_WORKER = f"""
import gc, json, sys, types
gc.set_threshold(100_000)  # Nearly all that an import makes lives to the end.
package = sys.modules["timelane"] = types.ModuleType("timelane")
package.__path__, sys.path[:] = json.loads(sys.argv[3])
from {__package__}.worker import main
main()
"""
"""It leaves out the package's `__init__`, which imports much that the worker does not need."""


@functools.cache
def _turns() -> threading.Semaphore:
    return threading.Semaphore(usable_cpus())


# The threads that held turns do not exist in the child of a fork.
at_fork(after_in_child=_turns.cache_clear)


def file_digest(path: Path) -> str:
    state, buffer = xxhash.xxh3_128(), memoryview(bytearray(4 << 20))
    with open_regular(path) as file:
        while count := file.readinto(buffer):
            report("reading the model")
            state.update(buffer[:count])
    return state.hexdigest()


def importer_digest() -> str | None:
    return source_digest("frontends", "scheduler", "runtime/format", "runtime/caches")


def import_file(path: Path, outputs: Names = None) -> Contents:
    cache, key = _models(), _key(file_digest(path), outputs)
    if (contents := _cached(cache, key, path)) is not None:
        return contents
    # Another thread may have imported the same file while this one waited.
    with _turn():
        return _cached(cache, key, path) or _import(cache, key, path, outputs)


def import_bytes(data: bytes, name: str, outputs: Names = None) -> Contents:
    """As for a file with those contents, in a folder of its own. Raises `OSError` without room."""
    key = _key(xxhash.xxh3_128_hexdigest(data), outputs)
    with contextlib.suppress(*_MISSES):
        if key is not None:
            return _read_entry(_models(), _whole_key(key, {}), name)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"{key}.onnx")).write_bytes(data)
        return import_file(path, outputs)._replace(name=name)


def _models() -> DiskCache:
    return DiskCache("models", MAX_CACHED_BYTES)


def _key(contents_digest: str, outputs: Names) -> str | None:
    """For the file alone. It is the same wherever that lies."""
    importer = importer_digest()
    if importer is None:
        return None
    return digest(contents_digest, outputs, importer, _onnx_version(), np.__version__, sys.version)


def _externals() -> DiskCache:
    """Lists, for a model's key, the files that its weights are in, if there are any."""
    return DiskCache("externals", 16 << 20)


def _whole_key(key: str, files: Mapping[str, str]) -> str:
    """`files` has the digest of each external file, by its location."""
    return digest(key, sorted(files.items()))


def _external_digests(key: str, path: Path) -> dict[str, str]:
    try:
        with _externals().open(key) as file:
            locations = json.loads(file.read())
    except FileNotFoundError:
        return {}
    return {location: file_digest(locate(location, path)) for location in locations}


def _onnx_version() -> list[str]:
    """The name of its installed record holds it. `importlib.metadata` is slow to import."""
    spec = importlib.util.find_spec("onnx")
    folder = Path(spec.origin).parents[1] if spec is not None and spec.origin else None
    return sorted(record.name for record in folder.glob("onnx[-_]*-info")) if folder else []


def _cached(cache: DiskCache, key: str | None, path: Path) -> Contents | None:
    if key is None:
        return None
    try:
        return _read_entry(cache, _whole_key(key, _external_digests(key, path)), str(path))
    except _MISSES:
        return None


def _read_entry(cache: DiskCache, whole_key: str, name: str) -> Contents:
    with cache.open(whole_key) as file:
        container = Container(file, name)
        contents = container.read()
    repeat_warnings(container.notes["warnings"])
    return contents


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Keeps many loads at once from starting more processes than there are CPUs."""
    turns = _turns()
    while not turns.acquire(timeout=_POLL_SECONDS):
        report("waiting for other imports")
    try:
        yield
    finally:
        turns.release()


def _import(cache: DiskCache, key: str | None, path: Path, outputs: Names) -> Contents:
    # An application that embeds or freezes Python has no interpreter to start.
    interpreter = Path(sys.executable or "").name.lower().startswith("python")
    if interpreter and is_same_for_other_processes(path):
        for workplace in (cache.staging, tempfile.TemporaryDirectory):
            with contextlib.suppress(OSError), workplace() as folder:
                return _import_in(Path(folder), cache, key, path, outputs)
    from ...frontends.onnx_import.importer import import_model
    from ...frontends.onnx_import.reading import read_model

    model, weights, _ = read_model(path)
    arrays = dense(pickling.dump(import_model(model, outputs, weights)))
    return Contents(str(path), arrays, checksum(arrays, None))


def _import_in(
    folder: Path, cache: DiskCache, key: str | None, path: Path, outputs: Names
) -> Contents:
    """Raises `OSError` if it cannot start a process, or if `folder` has no room for the result."""
    started = time.time_ns()
    (folder / REQUEST).write_text(json.dumps(outputs))
    _run_worker(path, folder)
    with open_regular(folder / MODULE) as file:
        container = Container(file, str(path))
        contents = container.read()
    notes = container.notes
    externals = [path.parent / location for location in notes["files"]]
    with contextlib.suppress(OSError):
        # If a file changed meanwhile, there is no telling which contents the worker saw.
        steady = not any(changed_since(each, started) for each in (path, *externals))
        steady &= _key(file_digest(path), outputs) == key and notes["importer"] == importer_digest()
        if key is not None and steady:
            cache.keep(folder / MODULE, _whole_key(key, notes["files"]))
            if externals:
                with _externals().staging() as folder:
                    (folder / key).write_text(json.dumps(list(notes["files"])))
                    _externals().keep(folder / key, key)
    repeat_warnings(notes["warnings"])
    return contents


def _run_worker(path: Path, folder: Path) -> None:
    places = json.dumps([list(sys.modules["timelane"].__path__), list(map(str, sys.path))])
    command = [sys.executable, "-c", _WORKER, str(path), str(folder), places]
    with (folder / "log").open("w+", errors="replace") as log, start_child(command, log) as worker:
        try:
            on_import.get()()
            while worker.poll() is None:
                report("importing the model")
                time.sleep(_POLL_SECONDS)
        finally:
            worker.kill()
        log.seek(0)
        output = log.read().strip()
    if (folder / FAILURE).exists():
        raise rebuild_error(json.loads((folder / FAILURE).read_bytes()))
    if was_killed(worker.returncode):
        raise OutOfMemory(f"the import of {path} was killed, probably for lack of memory")
    if status := worker.returncode:
        cause = signal.strsignal(-status) if status < 0 else output.rpartition("\n")[2]
        error = CompileError(f"the process that imports {path} failed: {cause or status}")
        if output:
            error.add_note(output[-4000:])
        raise error
