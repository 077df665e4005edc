"""Saved modules: what they hold, how they are written, and what damage to them does."""

import gc
import json
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import timelane as tl
from helpers import saved
from helpers.oracle import floats
from helpers.programs import Case
from timelane.runtime.format import backing, container, contents

pytestmark = pytest.mark.filterwarnings("ignore:no native kernels")
TABLE = floats(2048, 600)
"""Large enough to be mapped."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "module.tlm"


@pytest.fixture
def scale(reference):
    return tl.compile(lambda x: x * TABLE[0, :20], tl.Spec(20), device=reference)


def lookup(device):
    return tl.compile(lambda ids: tl.asarray(TABLE)[ids], tl.Spec("n", "int64"), device=device)


def test_a_file_of_version_1_opens(device):
    with pytest.warns(RuntimeWarning, match="no native kernels for Det") as caught:
        module = tl.compile(saved.VERSION1, device=device)
    assert [each.filename for each in caught] == [__file__]
    saved.check(module)


def test_a_module_comes_back_whole_with_its_initial_state(reference, path):
    module = saved.build(reference)
    saved.check(module)
    module.save(path)
    for _ in ("cold", "warm"):
        loaded = tl.compile(path, device=reference)
        assert loaded.ir("input") == module.ir("input")
        assert (loaded.inputs, loaded.outputs) == (module.inputs, module.outputs)
        saved.check(loaded)
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first


@pytest.mark.parametrize("seed", range(12))
def test_generated_programs_are_saved_or_refused_for_their_host_calls(seed, reference, path):
    case = Case(seed)
    if "host_call" in case.text:
        with pytest.raises(tl.CompileError, match="cannot be saved"):
            case.module(reference).save(path)
    else:
        case.module(reference).save(path)
        case.check(tl.compile(path, device=reference), reference)


def test_constants_keep_every_bit(reference, path):
    bits = np.array([0xFFC00000, 0x7FC00123, 0x80000000, 0x15AE43FD, 1, 0x3EAAAAAB], "uint32")
    arrays = [bits.view("float32"), np.array(1 / 3), floats(5, 7).T, np.zeros((0, 3), "float16")]
    arrays += [np.array([2**64 - 1], "uint64"), np.arange(40) % 3 == 0, np.array(-(2**63))]
    module = tl.compile(lambda: [tl.asarray(each) for each in arrays], device=reference)
    with np.printoptions(legacy="1.13"):
        module.save(path)
    for got, expected in zip(tl.compile(path, device=reference)(), arrays, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()


def test_any_text_can_be_a_name(reference, path):
    name = 'a "b"\n\\ é \udc80 // @w0'
    function = (lambda x: {name: x + 1}, tl.Spec((name,)))
    tl.compile({name: function}, device=reference).save(path)
    loaded = tl.compile(path, device=reference)
    assert dict(loaded.outputs) == {name: tl.Spec((name,))}
    assert loaded([1.0], function=name) == [2]


def test_safetensors_reads_the_file(scale, path):
    scale.save(path)
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["timelane"])["version"] == 2
        assert file.get_tensor("program").tobytes().decode() == scale.ir("input")
        np.testing.assert_array_equal(file.get_tensor("w0"), TABLE[0, :20])


def test_a_saved_module_is_known_by_its_contents(scale, reference, tmp_path):
    scale.save(str(tmp_path / "no suffix"))
    assert tl.compile(str(tmp_path / "no suffix"), device=reference).inputs == scale.inputs


def test_a_host_call_is_refused_by_name(reference, path):
    def consult_database(x):
        return x

    spec = tl.Spec(2)
    module = tl.compile(
        lambda x: tl.host_call(consult_database, x, result=spec), spec, device=reference
    )
    with pytest.raises(tl.CompileError, match=r"test_saving.py:\d+: .*'consult_database'"):
        module.save(path)
    assert not list(path.parent.iterdir())


@pytest.mark.posix
def test_a_save_that_fails_midway_leaves_the_old_file(scale, reference, path):
    import resource

    scale.save(path)
    before, large = path.read_bytes(), lookup(reference)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (TABLE.nbytes // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            large.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix
def test_saving_keeps_links_and_permissions(scale, path, tmp_path):
    (tmp_path / "plain").touch()
    scale.save(path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.write_bytes(b"")
    path.chmod(0o640)
    (link := tmp_path / "link.tlm").symlink_to(path)
    scale.save(link)
    assert link.is_symlink() and path.stat().st_size
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_saving_to_a_bad_place_names_it(scale, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.+a\.tlm"):
        scale.save(tmp_path / "absent" / "a.tlm")
    with pytest.raises(OSError, match="not a regular file"):
        scale.save(tmp_path)


@pytest.mark.posix
def test_saving_to_a_pipe_is_refused(scale, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        scale.save(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is damaged, or is not a saved module"),
        (lambda data: data[:50], "is damaged: it has 50 bytes"),
        (lambda data: data[:-1], r"is damaged: it has \d+ bytes, but should have"),
        (lambda data: data + b"\0", "but should have"),
        (lambda data: data[:-1] + b"?", "checksum does not match"),
        (lambda data: data.replace(b"F32", b"I32"), "checksum does not match"),
        (lambda data: data.replace(b"F32", b"F64"), "header makes no sense"),
        (lambda data: data.replace(b'version\\": 2', b'version\\": 3'), "version 3.*upgrade"),
        (lambda data: data.replace(b"timelane", b"anything"), "safetensors file, but not a saved"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\xff" * 4 + data[4:], "is damaged"),
    ],
)
def test_damage_is_named(change, message, scale, reference, path):
    scale.save(path)
    tl.compile(path, device=reference)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(tl.CompileError, match=f"module.tlm .*{message}"):
        tl.compile(path, device=reference)


def test_the_checksum_does_not_depend_on_the_layout(scale, reference, path):
    scale.save(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"licence": "added by another tool"}
    save_file(load_file(path), path, metadata)
    assert tl.compile(path, device=reference).ir("input") == scale.ir("input")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("multiply", "conjure", r"program:\d+:\d+: conjure is not an operation"),
        ("@w0", "@w1", "w1"),
        ("public", "private", "no public function"),
        ("  return", '  host_call() <fn = "os.system">\n  return', "not an ONNX node"),
    ],
)
def test_a_bad_program_is_refused_despite_its_checksum(old, new, message, scale, reference, path):
    arrays = contents.to_arrays(scale.loaded.compiled.artifacts.source)
    text = scale.ir("input").replace(old, new)
    container.write_container(path, arrays | {"program": np.frombuffer(text.encode(), "u1")})
    with pytest.raises(tl.CompileError, match=message):
        tl.compile(path, device=reference)


def test_a_live_module_does_not_depend_on_its_file_or_the_cache(cache, device, path, tmp_path):
    lookup(device).save(path)
    original = path.read_bytes()
    module = tl.compile(path, device=device)
    for file in (path, *filter(Path.is_file, cache.glob("*/**/*"))):
        os.truncate(file, 0)
    ids = np.arange(len(TABLE))
    np.testing.assert_array_equal(module(ids), TABLE)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(module))(ids), TABLE)
    outer = tl.compile(lambda ids: module(ids), ids, device=device)
    np.testing.assert_array_equal(outer(ids), TABLE)
    module.save(path)
    assert path.read_bytes() == original


def mapped_kilobytes(cache):
    """How much is resident of each file in `cache` that this process maps."""
    lines = Path("/proc/self/smaps").read_text().splitlines()
    starts = [at for at, line in enumerate(lines) if str(cache) in line]
    return [int(next(s for s in lines[at:] if s.startswith("Rss:")).split()[1]) for at in starts]


@pytest.mark.linux
def test_packed_weights_are_resident_once_and_freed_with_the_module(cache, cpu, path):
    assert TABLE.nbytes > backing.MAPPED_FROM
    tl.compile(lambda x: x @ TABLE.T, tl.Spec((2, 600)), device=cpu).save(path)
    module = tl.compile(path, device=cpu)
    x = floats(2, 600, seed=1)
    np.testing.assert_allclose(module(x), x @ TABLE.T, atol=1e-3)
    assert mapped_kilobytes(cache) == [0]
    module.close().wait_blocking()
    gc.collect()
    assert mapped_kilobytes(cache) == []


@pytest.mark.parametrize(("kind", "count"), [("reference", 240), ("cpu", 64)])
@pytest.mark.linux
def test_mutated_files_load_or_are_refused(kind, count):
    command = [sys.executable, "-m", "helpers.mutations", kind, "0", str(count)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tally = json.loads(done.stdout)
    assert "faults" not in tally, done.stderr
    assert tally["refused"] > count // 4 and tally["ran"] > count // 20
