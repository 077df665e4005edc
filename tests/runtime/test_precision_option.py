"""`precision=` in files, pickles, caches and the command line, and on pretrained models."""

import pickle

import numpy as np
import onnx
import pytest

import timelane as tl
from helpers.models import tokens
from helpers.onnx_models import normal, single
from helpers.precision import BOUNDS, error_of, is_quantized
from timelane.cli.main import main

X = normal(5, 256)


@pytest.fixture
def path(tmp_path):
    onnx.save(single("MatMul", X, normal(256, 96, seed=1))[0], tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("level", ["float16", "HIGH", "", 16, ["high"]])
@pytest.mark.anyio
async def test_an_unknown_level_is_refused(path, level):
    with pytest.raises(tl.InputError, match=r"precision= is one of .*'highest', 'high'"):
        await tl.load(path, precision=level)


def test_each_level_has_entries_of_its_own_in_the_cache(path, cache):
    first = {level: tl.compile(path, precision=level)(X) for level in BOUNDS}
    for level, result in first.items():
        module = tl.compile(path, precision=level)
        assert module.precision == level
        np.testing.assert_array_equal(module(X), result)
    assert tl.compile(path).precision == "highest"
    assert len(list((cache / "schedules").glob("[0-9a-f]*"))) == len(BOUNDS)
    assert np.array_equal(first["low"], first["highest"]) != is_quantized("i8")


@pytest.mark.parametrize("level", BOUNDS)
def test_a_copy_keeps_its_level_and_its_bits(path, level):
    module, saved = tl.compile(path, precision=level), path.with_suffix(".tlm")
    module.save(saved)
    loaded = tl.compile(saved), tl.compile(saved.read_bytes()), tl.compile(saved, outputs=["y0"])
    for copy in (*loaded, pickle.loads(pickle.dumps(module)), module.instance(), module.fork()):
        assert copy.precision == level
        np.testing.assert_array_equal(copy(X), module(X))


def test_a_saved_module_loses_no_digits_of_its_weights(path):
    tl.compile(path, precision="low").save(saved := path.with_suffix(".tlm"))
    exact = tl.compile(saved, precision="highest")
    assert pickle.loads(pickle.dumps(exact)).precision == "highest"
    np.testing.assert_array_equal(exact(X), tl.compile(path)(X))


def test_a_module_in_a_traced_function_takes_the_level_of_that(path):
    inner = tl.compile(path, precision="low")
    outer = tl.compile(lambda x: inner(x), X)
    assert outer.precision == "highest"
    np.testing.assert_array_equal(outer(X), tl.compile(path)(X))


def test_the_command_line_saves_and_runs_at_a_level(path, capsys):
    saved, x, y = (path.with_name(name) for name in ("low.tlm", "x.npy", "y.npy"))
    np.save(x, X)
    assert main(["compile", str(path), "-o", str(saved), "--precision", "low"]) == 0
    for model, options in ((saved, []), (path, ["--precision", "low"])):
        assert main(["run", str(model), str(x), "-o", str(y), *options]) == 0
        np.testing.assert_array_equal(np.load(y), tl.compile(path, precision="low")(X))
    assert main(["run", str(path), "--precision", "all"]) == 2
    assert "'medium'" in capsys.readouterr().err


def test_bench_shows_the_error_of_each_level_on_the_given_input(path, capsys):
    np.save(x := path.with_name("x.npy"), X)
    assert main(["bench", str(path), str(x), "--precision=all", "-c", "1", "--seconds=0.01"]) == 0
    speeds, errors = (table.splitlines()[1:] for table in capsys.readouterr().out.split("\n\n"))
    assert [row.split()[0] for row in speeds] == list(BOUNDS)
    for level, name, error, _ in map(str.split, errors):
        expected = error_of(tl.compile(path, precision=level)(X), tl.compile(path)(X))
        assert (name, float(error)) == ("y0", pytest.approx(expected, rel=0.06))


@pytest.mark.parametrize("level", ["high", "low"])
def test_minilm_is_within_its_bound(minilm, minilm_path, level):
    module, inputs = tl.compile(minilm_path, precision=level), tokens(3, 40)
    assert error_of(module(inputs).mean(1), minilm(inputs).mean(1), axis=1).max() < BOUNDS[level]
