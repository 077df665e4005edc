"""`timelane.onnxruntime`, alone and installed, against the real onnxruntime."""

import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier
from onnxruntime.capi import onnxruntime_pybind11_state as real_errors

import timelane as tl
import timelane.onnxruntime as ort
from helpers.onnx_models import normal, parse

MODEL = parse(
    """g (float[n, 4] x, float[n, ?] other) => (float[n, 3] y, float total) {
        y = MatMul(x, w)
        total = ReduceSum<keepdims = 0>(other)
    }""",
    w=normal(4, 3),
)
MODEL.producer_name, MODEL.doc_string, MODEL.model_version = "tests", "Größe", 7
onnx.helper.set_model_props(MODEL, {"character": "a\nb", "empty": ""})
DATA = MODEL.SerializeToString()
FEED = {"x": normal(5, 4), "other": normal(2, 6)}
EXPECTED = [FEED["x"] @ normal(4, 3), FEED["other"].sum()]
ENDLESS = parse("""g (float[1] x) => (float[1] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] next) {
        on = Identity(go)
        next = Sin(a)
    }>
}""").SerializeToString()
REFUSED = parse("""g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }""")


@pytest.fixture(params=["alone", "installed"])
def api(request):
    """The package that a library would use."""
    if request.param == "alone":
        yield ort
    else:
        with ort.install():
            yield onnxruntime


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(DATA)
    return tmp_path / "model.onnx"


def assert_expected(outputs):
    assert type(outputs) is list and all(type(each) is np.ndarray for each in outputs)
    for got, expected in zip(outputs, EXPECTED, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


def description(session):
    fields = "producer_name graph_name graph_description domain description version"
    metadata = session.get_modelmeta()
    return (
        [(each.name, each.type, each.shape) for each in session.get_inputs()],
        [(each.name, each.type, each.shape) for each in session.get_outputs()],
        [getattr(metadata, name) for name in (*fields.split(), "custom_metadata_map")],
        session.get_providers(),
        session.get_provider_options(),
    )


def test_a_session_runs_from_a_path_or_bytes(api, path, caplog):
    for source in (path, str(path), DATA):
        session = api.InferenceSession(source, providers=onnxruntime.get_available_providers())
        session.disable_fallback()
        assert isinstance(session, api.InferenceSession) and isinstance(session.module, tl.Module)
        assert_expected(session.run(None, FEED))
        assert_expected(session.run(["total", "y"], FEED, api.RunOptions())[::-1])
        assert_expected(session.run([], {name: x.tolist() for name, x in FEED.items()}))
    assert not caplog.records


def test_names_types_and_sizes_are_the_files_own():
    labels = parse("""g (float[n, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(x)
    }""")
    labels.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    for data in (DATA, labels.SerializeToString()):
        ours, real = ort.InferenceSession(data), onnxruntime.InferenceSession(data)
        assert description(ours) == description(real)
    feed = {"x": normal(3, 2)}
    assert ours.run(None, feed) == ours.run(None, feed, ort.RunOptions()) == real.run(None, feed)


def test_the_file_may_go_once_the_constructor_returns(api, path, cache):
    session = api.InferenceSession(path)
    path.unlink()
    with ThreadPoolExecutor(8) as pool:
        for outputs in pool.map(session.run, [None] * 32, [FEED] * 32):
            assert_expected(outputs)


def test_a_bad_run_raises_what_libraries_catch(api):
    session = api.InferenceSession(DATA)
    caught = ort.InvalidArgument if api is ort else real_errors.InvalidArgument
    for names, feed in [
        (["z"], FEED),
        (None, FEED | {"x": normal(5, 5)}),
        (None, FEED | {"z": normal(1)}),
    ]:
        with pytest.raises(caught):
            session.run(names, feed)
    with pytest.raises(ValueError, match="other"):
        session.run(None, {"x": FEED["x"]})
    assert_expected(session.run(None, FEED))


def test_a_bad_file_raises_in_the_constructor(api, path):
    errors = ort if api is ort else real_errors
    with pytest.raises(errors.NoSuchFile):
        api.InferenceSession(path.with_name("missing.onnx"))
    with pytest.raises(errors.InvalidProtobuf):
        api.InferenceSession(DATA[:100])
    with pytest.raises(TypeError):
        api.InferenceSession(MODEL)


def test_run_async_calls_back(api):
    session, calls = api.InferenceSession(DATA), queue.Queue()
    session.run_async(None, FEED, lambda *call: calls.put(call), "mine")
    outputs, data, error = calls.get(timeout=60)
    assert_expected(outputs)
    assert (data, error) == ("mine", "")
    session.run_async(["z"], FEED, lambda *call: calls.put(call), None)
    assert "z" in calls.get(timeout=60)[2]


def test_terminate_ends_a_run(api):
    session, options = api.InferenceSession(ENDLESS), api.RunOptions()
    device = session.module.device

    def terminate_once_it_runs():
        while not device.stats().pending:
            pass
        options.terminate = True

    threading.Thread(target=terminate_once_it_runs).start()
    with pytest.raises(ort.Fail if api is ort else real_errors.Fail, match="terminate"):
        session.run(None, {"x": normal(1)}, options)


def test_bound_buffers_are_read_and_written(api):
    session, y = api.InferenceSession(DATA), np.zeros((5, 3), np.float32)
    for binding in (session.io_binding(), api.IOBinding(session)):
        binding.bind_input("x", "cpu", 0, np.float32, (5, 4), FEED["x"].ctypes.data)
        binding.bind_ortvalue_input("other", api.OrtValue.ortvalue_from_numpy(FEED["other"]))
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        binding.bind_output("total")
        session.run_with_iobinding(binding)
        assert_expected([y, binding.get_outputs()[1].numpy()])
        assert_expected(binding.copy_outputs_to_cpu())
        small = api.OrtValue.ortvalue_from_shape_and_type((4, 3), np.float32)
        binding.bind_ortvalue_output("y", small)
        with pytest.raises(ort.InvalidArgument, match=r"'y' has room for .*\(4, 3\)"):
            session.run_with_iobinding(binding)


def test_options_that_only_tune_are_accepted(api):
    options = api.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = api.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = api.InferenceSession(DATA, options)
    assert session.get_session_options() is options
    assert isinstance(session, ort.InferenceSession)


def test_alone_what_is_not_applied_is_refused_by_name():
    with pytest.raises(tl.CompileError, match="optimized_model_filepath"):
        ort.InferenceSession(DATA, ort.SessionOptions(optimized_model_filepath="out.onnx"))
    for key in ("session.gqa_value_layout", "session.of_the_future"):
        options = ort.SessionOptions()
        options.add_session_config_entry(key, "1")
        with pytest.raises(tl.CompileError, match=key):
            ort.InferenceSession(DATA, options)
    with pytest.raises(tl.CompileError, match="StringConcat"):
        ort.InferenceSession(REFUSED.SerializeToString())
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        ort.InferenceSession(DATA, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])


class Pickled(ImportedEarlier):
    def __init__(self, source):
        super().__init__(source)
        self.source = source

    def run(self, *arguments):
        return ["wrapped", *super().run(*arguments)]

    def __getstate__(self):
        return self.source

    def __setstate__(self, source):
        self.__init__(source)


def test_install_reaches_earlier_imports_and_subclasses_and_can_be_undone(cpu):
    with ort.install("high", cpu):
        with ort.install("low"):
            assert ImportedEarlier(DATA).module.precision == "low"
        session = pickle.loads(pickle.dumps(Pickled(DATA)))
    assert (session.module.precision, session.module.device) == ("high", cpu)
    assert isinstance(session, Pickled) and session.run(None, FEED)[0] == "wrapped"
    assert_expected(ImportedEarlier.run(session, None, FEED))
    assert type(ImportedEarlier(DATA)) is ImportedEarlier
    ort.install()
    ort.uninstall()
    assert type(Pickled(DATA)) is Pickled
    with pytest.raises(tl.InputError, match="precision"):
        ort.install("fast")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_installed_what_is_refused_stays_on_onnxruntime(caplog, tmp_path):
    saving, replacing = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    saving.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    weight = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((4, 3), np.float32))
    replacing.add_initializer("w", weight)
    cases = {
        "StringConcat": (REFUSED.SerializeToString(),),
        "CUDAExecutionProvider": (DATA, None, ["CUDAExecutionProvider"]),
        "optimized_model_filepath": (DATA, saving),
        "replace some of its weights": (DATA, replacing),
    }
    with ort.install():
        for reason, arguments in cases.items():
            session = onnxruntime.InferenceSession(*arguments)
            assert type(session) is onnxruntime.InferenceSession
            assert reason in caplog.messages[-1]
    assert not session.run(["y"], FEED)[0].any()
    assert (tmp_path / "optimised.onnx").exists()


def test_installed_a_run_that_is_refused_or_would_be_slow_goes_to_onnxruntime(caplog):
    slow = parse("g (float[n, n] x) => (float y) { y = Det(x) }")
    overridable = parse("g (float[1] x, float[1] w) => (float[1] y) { y = Add(x, w) }", w=normal(1))
    with ort.install():
        slow, overridable = (ImportedEarlier(m.SerializeToString()) for m in (slow, overridable))
    assert slow.run(None, {"x": 2 * np.eye(2, dtype="f4")}) == [4]
    assert "no native kernels for Det" in caplog.messages[-1]
    assert [each.name for each in overridable.get_overridable_initializers()] == ["w"]
    assert overridable.run(None, {"x": np.float32([1]), "w": np.float32([2])}) == [3]


def run_script(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_it_stands_in_where_onnxruntime_is_not_installed(path):
    script = """
import importlib.machinery, importlib.util, sys
find = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *rest: (
    None if name == "onnxruntime" else find(name, *rest))
import timelane.onnxruntime as ort
with ort.install(precision="high"):
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    session = onnxruntime.InferenceSession(sys.argv[1], onnxruntime.SessionOptions())
    assert session.module.precision == "high" and InvalidArgument is ort.InvalidArgument
assert importlib.util.find_spec("onnxruntime") is None
"""
    run_script(script, path)


@pytest.mark.models
@pytest.mark.posix
def test_a_fork_just_after_the_constructor_can_run_the_model(path, cache):
    script = """
import os, signal, sys, warnings
import timelane.onnxruntime as ort
warnings.filterwarnings("ignore", category=DeprecationWarning)
signal.alarm(100)
session = ort.InferenceSession(sys.argv[1])
if not os.fork():
    signal.alarm(60)
    os._exit(int(session.run(["total"], {"x": [[0.0] * 4], "other": [[1.0, 2.0]]}) != [3]))
sys.exit(os.wait()[1] != 0)
"""
    run_script(script, path)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 3), (2, 1, 1), (2, 1, 3)], ids=str)
def test_outputs_lose_the_axes_that_a_last_squeeze_drops(shape):
    data = parse("""g (float[n, 1, m] x) => (y, z) <float four = {4}> {
        s = Squeeze(x)
        p = Sigmoid(s)
        y = Mul(four, p)
        z = Neg(x)
    }""").SerializeToString()
    feed, session = {"x": normal(*shape)}, ort.InferenceSession(data)
    expected = onnxruntime.InferenceSession(data).run(None, feed)
    for ours, theirs in zip(session.run(None, feed), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, strict=True)
    assert session.module(feed)[0].shape == shape[::2]
