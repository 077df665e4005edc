"""External weights, and files that are damaged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import timelane as tl
from helpers.onnx_models import normal, parse
from timelane.frontends.onnx_import.importer import import_model
from timelane.frontends.onnx_import.reading import read_model

WEIGHT = normal(4, 3)


def product():
    return parse("g (float[n, 4] x) => (y) { y = MatMul(x, w) }", w=WEIGHT)


def save_external(folder, location="weights.bin", **entries):
    """A model in `folder` that says its weight is at `location`."""
    model = product()
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.posix
def test_external_weights_load_through_the_links_of_the_hub_cache(tmp_path, monkeypatch, cpu):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    save_external(blobs, offset=8, length=48).rename(blobs / "111")
    (blobs / "222").write_bytes(bytes(8) + WEIGHT.tobytes())
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/111")
    (snapshot / "weights.bin").symlink_to("../../../blobs/222")
    monkeypatch.chdir(tmp_path / "snapshots")
    result = tl.compile("abc/onnx/model.onnx", device=cpu)(np.eye(4))
    np.testing.assert_array_equal(result, WEIGHT)
    assert read_model(snapshot / "model.onnx").externals == [snapshot / "weights.bin"]


@pytest.mark.posix
def test_external_weights_load_from_the_blobs_that_hub_repositories_share(tmp_path):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "abc"
    save_external(tmp_path / "blobs" / "11")
    (tmp_path / "blobs" / "22").mkdir()
    (tmp_path / "blobs" / "22" / "weights.bin").write_bytes(WEIGHT.tobytes())
    snapshot.mkdir(parents=True)
    for name in ("11/model.onnx", "22/weights.bin"):
        (snapshot / name[3:]).symlink_to(tmp_path / "blobs" / name)
    np.testing.assert_array_equal(read_model(snapshot / "model.onnx").weights["w"], WEIGHT)


def test_weights_are_read_as_protobuf_reads_them(tmp_path):
    random, first, second = np.random.default_rng(0), product(), onnx.ModelProto()
    for number, dtype in enumerate(["f2", "f4", "f8", "i1", "u2", "i8", "?", "c8"] * 3):
        array = random.integers(0, 9, random.integers(0, 5, number % 4)).astype(dtype)
        tensor = onnx.numpy_helper.from_array(array, f"w{number % 20}")
        if number % 5 == 0:
            tensor = onnx.helper.make_tensor(tensor.name, tensor.data_type, array.shape, array)
        (first if number < 12 else second).graph.initializer.append(tensor)
    # Two messages in a row are one, with the fields of both.
    (path := tmp_path / "model.onnx").write_bytes(
        b"".join(m.SerializeToString() for m in (first, second))
    )
    model, weights, _ = read_model(path)
    assert weights and model.graph.node == first.graph.node
    found = {each.name: each for each in model.graph.initializer}
    for name, tensor in {each.name: each for each in onnx.load(path).graph.initializer}.items():
        array = weights[name] if name in weights else onnx.numpy_helper.to_array(found[name])
        np.testing.assert_array_equal(array, onnx.numpy_helper.to_array(tensor), strict=True)


def test_a_weight_with_too_few_bytes_is_refused_by_name_if_it_is_used(tmp_path, reference):
    model = parse("g (float[n, 4] x) => (y, z) { y = MatMul(x, w) z = Neg(x) }", w=WEIGHT)
    model.graph.initializer[0].raw_data = bytes(44)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert tl.compile(path, outputs=["z"], device=reference)(np.ones((1, 4))).sum() == -4
    with pytest.raises(tl.CompileError, match="'w' is damaged"):
        tl.compile(path, device=reference)


def test_external_4_bit_weights_need_no_length(tmp_path, cpu):
    model = parse("g (float s) => (y) { y = DequantizeLinear(w, s) }")
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.INT4, dims=[3])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    (tmp_path / "w.bin").write_bytes(b"\x21\x0f")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert tl.compile(read_model(tmp_path / "model.onnx").model, device=cpu)(2.0).tolist() == [
        2,
        4,
        -2,
    ]


@pytest.mark.parametrize(
    "location", ["../outside.bin", "{}/outside.bin", "link.bin", "up/outside.bin", ""]
)
@pytest.mark.posix
def test_weights_outside_the_folder_are_refused(location, tmp_path):
    (tmp_path / "outside.bin").write_bytes(WEIGHT.tobytes())
    path = save_external(tmp_path / "model", location.format(tmp_path))
    (path.parent / "link.bin").symlink_to("../outside.bin")
    (path.parent / "up").symlink_to("..")
    with pytest.raises(tl.CompileError, match="outside the model's folder"):
        read_model(path)


@pytest.mark.parametrize(
    ("make", "entries", "message"),
    [
        (lambda path: None, {}, "cannot read .*weights.bin"),
        (lambda path: path.write_bytes(bytes(47)), {}, "weights.bin is truncated"),
        (lambda path: path.write_bytes(bytes(48)), {"offset": 10**30}, "weights.bin is truncated"),
        (lambda path: path.write_bytes(bytes(48)), {"length": 2**50}, "impossible place"),
        (lambda path: path.write_bytes(bytes(48)), {"offset": "x"}, "'w' is damaged"),
        (lambda path: path.write_text("version https://git-lfs" + " " * 99), {}, "Git LFS pointer"),
        pytest.param(lambda path: os.mkfifo(path), {}, "not a regular", marks=pytest.mark.posix),
    ],
)
def test_bad_weight_files_are_refused_by_name(make, entries, message, tmp_path):
    make(tmp_path / "weights.bin")
    with pytest.raises(tl.CompileError, match=message):
        read_model(save_external(tmp_path, **entries))


def test_a_model_in_memory_reads_no_file(tmp_path, monkeypatch):
    model = onnx.load(save_external(tmp_path), load_external_data=False)
    (tmp_path / "weights.bin").write_bytes(WEIGHT.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tl.CompileError, match="pass the model's path"):
        tl.compile(model)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no graph"),
        (bytes(9), "a field has no number"),
        (product().SerializeToString()[:60], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (product().SerializeToString().replace(b"MatMul", b"Mat\xfful"), "not valid text|utf-8"),
    ],
)
def test_damaged_models_are_refused(data, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(tl.CompileError, match=message):
        import_model(read_model(tmp_path / "model.onnx").model)


def function(name, body):
    return f'<domain: "local", opset_import: ["" : 21, "local" : 1]> {name} (a) => (b) {{ {body} }}'


DOUBLING = [function(f"F{n}", f"c = local.F{n + 1}(a) b = local.F{n + 1}(c)") for n in range(30)]
SQUARES = "".join(f"s{n + 1} = Mul(s{n}, s{n}) " for n in range(40))
SQUARING = f"""g (float[a] p, float[b] q) => (y) {{
    a = Shape(p) b = Shape(q) s0 = Add(a, b) {SQUARES} y = ConstantOfShape(s40) }}"""
CALL = "g (float[2] x) => (y) { y = local.F0(x) }"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[2] x) => (y) { y = Add(x, z) z = Neg(y) }", "cyclic"),
        ("g (float[2] x) => (y) { y = Neg(z) }", "nothing computes 'z'"),
        ("g (float[9999999, 9999999] x) => (y) { y = Neg(x) }", "impossible shape"),
        ("g (float[2] x) => (y) { y = Add(x) }", "Add node 'y': .* 1 inputs"),
        ("g (float[2] x) => (y) { y = Softmax<axis=1.5>(x) }", "'axis' is unknown or of the wrong"),
        ("g (float[1, 1, n] x) => (y) { y = MaxPool<kernel_shape=[99999999]>(x) }", "a window has"),
        ("g (complex64[2] x) => (y) { y = Identity(x) }", "input 'x' has an unsupported type"),
        (SQUARING, "a size has more than"),
        (CALL + function("F0", "b = local.F0(a)"), "'F0' calls itself"),
        (CALL + "".join(DOUBLING) + function("F30", "b = Neg(a)"), "more than 200000 nodes"),
        (
            "g () => (y) <int64[2] s = {4000000000, 4000000000}> { y = ConstantOfShape(s) }",
            "impossible shape",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_impossible_graphs_are_refused(text, message):
    with pytest.raises(tl.CompileError, match=message):
        tl.compile(parse(text))


@pytest.mark.parametrize("shape", [(2**40, 2**40), (2**30, 3), (-4, -3)])
def test_a_weight_must_have_the_size_that_it_declares(shape):
    model = product()
    model.graph.initializer[0].dims[:] = shape
    with pytest.raises(tl.CompileError, match="the tensor 'w'"):
        tl.compile(model)


@pytest.mark.parametrize("opset", [6, 999])
def test_opsets_out_of_range_are_refused(opset):
    with pytest.raises(tl.CompileError, match=f"opset {opset}"):
        tl.compile(parse("g (float[2] x) => (y) { y = Add(x, x) }", opset))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [30, pytest.param(3000, marks=pytest.mark.models)])
@pytest.mark.linux
def test_mutated_models_load_or_give_an_error(count):
    command = [sys.executable, "-m", "helpers.onnx_mutants", "cpu", "0", str(count)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-100:] + done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert "failed" not in outcomes, done.stdout
    assert min(outcomes["ran"], outcomes["refused"]) > count / 10


def test_loading_does_not_compute_a_huge_constant(cpu):
    model = parse("g () => (y) { ones = ConstantOfShape(n) y = MatMul(ones, ones) }", n=[2**39])
    assert tl.compile(model, device=cpu).outputs["y"].shape == ()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "by axis"])
def test_sparse_weights(indices, cpu):
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.array([7, 8], np.float32), "w")
    places = numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.add(values=values, indices=places, dims=(2, 3))
    assert tl.compile(model, device=cpu)(np.ones((2, 3))).tolist() == [[1, 8, 1], [1, 1, 9]]
    model.graph.sparse_initializer[0].dims[:] = (2**20, 2**19)
    with pytest.raises(tl.CompileError, match="'w' is too large"):
        tl.compile(model)
