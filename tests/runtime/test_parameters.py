"""`tl.parameters`, and the cache of traced functions that use it."""

import json
import os
import pickle
import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file

import timelane as tl
from timelane.kernels.cpu.executor import building
from timelane.scheduler import compile as scheduler

DTYPES = ["float32", "float16", ml_dtypes.bfloat16]
SHAPES = {"w": (50, 24), "big": (700, 24), "b": (50,), "same": (50,), "one": (1,), "tiny": (3, 3)}
INDEX = "model.safetensors.index.json"


def checkpoint(folder, seed=0, dtype="float32", shapes=SHAPES):
    """With seed 0, it is as plain as can be, so that a build which knew its values would show."""
    random = np.random.default_rng(seed)
    arrays = {n: random.normal(1, seed > 0, shape).astype(dtype) for n, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(arrays, folder / "model.safetensors")
    return arrays


def sharded(folder):
    arrays = {"a": np.arange(4.0), "b": np.ones((2, 3), ml_dtypes.bfloat16), "c": np.arange(0)}
    save_file({"a": arrays["a"]}, folder / "model-1-of-2.safetensors")
    save_file({n: arrays[n] for n in "bc"}, folder / "model-2-of-2.safetensors")
    shards = {n: f"model-{1 + (n != 'a')}-of-2.safetensors" for n in arrays}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}), "utf-8-sig")
    return arrays


def network(weights):
    """It has what folding, merging and rewriting would each like to look into."""

    def run(x, ids):
        w, big, b, same, one, tiny = (tl.asarray(weights[name], np.float32) for name in SHAPES)
        return {
            "linear": x @ weights["w"].T + b * one - same,
            "tied": big[ids] @ big.T,
            "computed": x @ (2 * w).T + np.exp(b).sum(),
            "views": x[:, :12] @ w[3::2, ::2].T + w.T.reshape(-1)[:24] + w[7, 7] ** one[0],
            "vectors": x @ w[0] + (x[:, :3] @ tiny)[:, 1],
            "joined": x @ np.concatenate([w, big[:2]]).T,
            "windows": sliding_window_view(x.reshape(-1, 4, 6), 4, 1).reshape(-1, 24) @ w.T,
        }

    return run


def compiled_and_checked(folder, arrays, device=None):
    specs = tl.Spec(("n", 24)), tl.Spec("n", "int64")
    module = tl.compile(network(tl.parameters(folder)), *specs, device=device)
    check(module, arrays)
    return module


def check(module, arrays):
    x, ids = np.random.default_rng(9).standard_normal((5, 24), "float32"), np.arange(5) * 100
    expected = network({name: each.astype("float32") for name, each in arrays.items()})(x, ids)
    for name, got in module(x, ids, named=True).items():
        np.testing.assert_allclose(got, expected[name], 1e-4, 1e-4, err_msg=name)


def test_shards_are_one_read_only_mapping(tmp_path):
    arrays = sharded(tmp_path)
    for source in (tmp_path, str(tmp_path / INDEX)):
        weights = pickle.loads(pickle.dumps(tl.parameters(source)))
        assert list(weights) == list(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(weights[name], array, strict=True)
    with pytest.raises(ValueError, match="read-only"):
        weights["a"][0] = 1
    with pytest.raises(TypeError):
        weights["a"] = 1
    with pytest.raises(KeyError, match="no tensor 'd'"):
        weights["d"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_second_checkpoint_compiles_nothing(tmp_path, cache, monkeypatch, dtype):
    first = compiled_and_checked(tmp_path / "a", arrays := checkpoint(tmp_path / "a", 0, dtype))
    monkeypatch.delattr(scheduler, "lower")
    monkeypatch.delattr(building, "build")
    compiled_and_checked(tmp_path / "b", checkpoint(tmp_path / "b", 1, dtype))
    check(first, arrays)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_reference_device_and_saved_copies_agree(tmp_path, reference, dtype):
    module = compiled_and_checked(tmp_path, arrays := checkpoint(tmp_path, 2, dtype), reference)
    module.save(tmp_path / "saved.tlm")
    check(tl.compile(tmp_path / "saved.tlm"), arrays)
    check(pickle.loads(pickle.dumps(module)), arrays)


def test_all_else_that_a_function_uses_is_part_of_its_key(tmp_path):
    arrays, weights = checkpoint(tmp_path, 3), tl.parameters(tmp_path)
    for name, start, plain in [("b", 0, 0), ("same", 0, 0), ("b", 1, 0), ("b", 0, 1)]:

        def run(source, x, name=name, start=start, plain=plain):
            return x * source["b"][:40] + source[name][start : start + 40] + np.full(40, plain)

        module = tl.compile(lambda x, run=run: run(weights, x), tl.Spec(40))
        np.testing.assert_allclose(module(np.ones(40)), run(arrays, 1), 1e-5, 1e-6)


@pytest.mark.linux
@pytest.mark.parametrize("dtype", DTYPES)
def test_only_the_packed_form_takes_memory(tmp_path, dtype):
    shapes = dict.fromkeys("abcd", (2048, 2048)) | {"table": (8192, 2048)}
    size = 4 * checkpoint(tmp_path, 0, dtype, shapes)["a"].nbytes

    def load():
        weights = tl.parameters(tmp_path)

        def run(ids):
            x = tl.asarray(weights["table"], np.float32)[ids]
            return sum(x @ weights[name].T for name in "abcd")

        return tl.compile(run, tl.Spec("n", "int64"))

    first, before = load(), psutil.Process().memory_info().rss
    tracemalloc.start()
    second, (_, peak) = load(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (first([5]) == 8192).all() and (second([5]) == 8192).all()
    assert peak < size / 4
    assert psutil.Process().memory_info().rss - before < 1.3 * size


@pytest.mark.posix
def test_a_module_outlives_its_file(tmp_path):
    arrays = checkpoint(tmp_path, 4, shapes=SHAPES | {"big": (50_000, 24)})
    module, weights = compiled_and_checked(tmp_path, arrays), tl.parameters(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 0)
    check(module, arrays)
    with pytest.raises(tl.CompileError, match=r"model\.safetensors has been overwritten"):
        module.save(tmp_path / "saved.tlm")
    with pytest.raises(tl.CompileError, match="overwritten"):
        tl.compile(lambda x: x + weights["b"], tl.Spec(50))


@pytest.mark.parametrize("precision", ["high", "low"])
@pytest.mark.parametrize("rows", [300, 5000], ids=["small", "large"])
def test_rows_that_are_not_finite_do_not_need_the_file(tmp_path, precision, rows):
    whole = np.random.default_rng(0).standard_normal((rows, 256), "float32")
    save_file({"w": whole}, tmp_path / "model.safetensors")
    x = np.ones((3, 256), "float32")
    x[1, 7], x[2, 200] = np.inf, np.nan

    def run(w, x):
        return x @ w[:100].T, x @ w[:99:-1].T

    module = tl.compile(partial(run, tl.parameters(tmp_path)["w"]), x, precision=precision)
    os.truncate(tmp_path / "model.safetensors", 0)
    with np.errstate(invalid="ignore"):
        for result, expected in zip(module(x), run(whole, x), strict=True):
            np.testing.assert_array_equal(result[1:], expected[1:])


def test_a_header_need_not_align_its_tensors(tmp_path):
    arrays, path = checkpoint(tmp_path, 5), tmp_path / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    compiled_and_checked(tmp_path, arrays)


def test_a_function_cannot_write_a_parameter(tmp_path):
    checkpoint(tmp_path)

    def run(x):
        (b := tl.asarray(tl.parameters(tmp_path)["b"]))[0] = x
        return b

    with pytest.raises(tl.CompileError, match="would be lost"):
        tl.compile(run, tl.Spec(()))


def test_a_tensor_of_the_wrong_shape_is_named(tmp_path):
    checkpoint(tmp_path)
    weights = tl.parameters(tmp_path)
    with pytest.raises(tl.CompileError, match=r"(?s)cannot multiply.*the parameter big\."):
        tl.compile(lambda x: x @ weights["big"].T, tl.Spec(5))


def _index(**shards):
    named = {name: f"model-{number}-of-2.safetensors" for name, number in shards.items()}
    return lambda path: path.write_text(json.dumps({"weight_map": named}))


SECOND = "model-2-of-2.safetensors"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SECOND, os.remove, f"cannot read .*{SECOND}"),
        (SECOND, lambda path: os.truncate(path, path.stat().st_size - 1), f"{SECOND} is damaged"),
        (SECOND, lambda path: os.truncate(path, 0), f"{SECOND} is damaged"),
        (SECOND, lambda path: path.write_text("version https://git-lfs"), "git lfs pull"),
        (
            SECOND,
            lambda p: p.write_bytes(p.read_bytes().replace(b"BF16", b"F8_X")),
            "b has .* F8_X",
        ),
        (SECOND, lambda p: p.write_bytes(p.read_bytes().replace(b"[2,3]", b"[2,4]")), "place of b"),
        (INDEX, os.remove, f"lacks {INDEX}"),
        (INDEX, lambda path: path.write_text("[]"), "index.json is damaged"),
        (INDEX, lambda path: path.write_text('{"weight_map": {"a": "../x"}}'), "not the name"),
        (INDEX, _index(a=1, b=1, c=2), "1-of-2.safetensors lacks the tensor b"),
        (INDEX, _index(a=1, b=2), f"{SECOND} has the tensor c"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, name, damage, message):
    sharded(tmp_path)
    damage(tmp_path / name)
    with pytest.raises(tl.CompileError, match=message):
        tl.parameters(tmp_path)


def test_pickled_weights_are_never_opened(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(tl.CompileError, match="never opened"):
            tl.parameters(source)
    with pytest.raises(tl.InputError, match="expected a path"):
        tl.parameters(None)
