"""The `timelane` command."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import timelane as tl
from helpers import saved
from helpers.onnx_models import normal, parse
from helpers.systems import COMMAND
from timelane.cli.main import main
from timelane.cli.plan import Plan
from timelane.kernels.cpu.passes import CPU_LOWERING
from timelane.scheduler.compile import schedule
from timelane.scheduler.options import Options

W, X, IDS = normal(64, 64), normal(3, 64), np.array([2, 0], "int32")
SVG = "{http://www.w3.org/2000/svg}"


def layers(x, ids):
    hidden = np.tanh(x @ W) @ W
    return {"hidden": hidden, "file": hidden[ids]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    specs = tl.Spec(("batch", 64)), tl.Spec("picks", "int64")
    with tl.Device("reference") as device:
        tl.compile(layers, *specs, device=device).save(folder / "layers.tlm")
        endless = tl.compile(
            lambda x: tl.while_loop(lambda v: v == v, lambda v: v + 1, x), 0, device=device
        )
        endless.save(folder / "endless.tlm")
    linear = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=W)
    onnx.save(linear, folder / "linear.onnx", save_as_external_data=True, location="linear.data")
    np.save(folder / "x.npy", X)
    np.save(folder / "ids.npy", IDS)
    np.save(folder / "objects.npy", np.array([None]))
    np.savez_compressed(folder / "named.npz", ids=IDS, x=X)
    np.savez(folder / "unnamed.npz", X, IDS)
    (folder / "short.npy").write_bytes((folder / "x.npy").read_bytes()[:-1])
    (folder / "short.npz").write_bytes((folder / "named.npz").read_bytes()[:-40])
    (folder / "notes.txt").write_text("some notes")
    shutil.copy(saved.VERSION1, folder / "many.tlm")
    return folder


@pytest.fixture
def timelane(folder, capsys, monkeypatch):
    """Runs a command line in this process, checks its status, and gives what it printed."""
    monkeypatch.chdir(folder)

    def run(line, status=0):
        returned, printed = main(line.split()), capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


@pytest.mark.parametrize(
    "inputs",
    ["x.npy ids.npy", "named.npz", "unnamed.npz", "ids=ids.npy x.npy", "x=x.npy ids=[2,0]"],
)
def test_run_reads_and_writes_arrays(inputs, timelane, tmp_path):
    printed = timelane(f"run layers.tlm {inputs} -o {tmp_path}/out.npz")
    assert printed == ("hidden: float32[3, 64]\nfile: float32[2, 64]\n", "")
    with np.load(tmp_path / "out.npz") as results:
        for name, expected in layers(X, IDS).items():
            np.testing.assert_allclose(results[name], expected, atol=1e-4)


def test_run_makes_random_inputs_by_shape(timelane):
    first = timelane("run layers.tlm --shape x=5x64 --size picks=2")
    assert first.err == "random input x: float32[5, 64]\nrandom input ids: int64[2]\n"
    assert first.out.startswith("hidden: float32[5, 64]\n[[")
    assert timelane("run layers.tlm --size batch=5 --shape ids=2") == first
    assert timelane("run layers.tlm --size batch=5 --shape ids=2 --seed 1").out != first.out
    assert timelane("run layers.tlm x.npy --random").err == "random input ids: int64[16]\n"


def test_a_size_that_was_guessed_is_blamed_and_long_formulas_are_hidden(timelane, tmp_path):
    def strided(x):
        return x[::32][::2], x[20]

    tl.compile(strided, tl.Spec("n")).save(tmp_path / "strided.tlm")
    for command in ("run", "bench"):
        printed = timelane(f"{command} {tmp_path / 'strided.tlm'}", status=1)
        assert "n=16 were only a guess" in printed.err
    assert "guess" not in timelane(f"run {tmp_path / 'strided.tlm'} --size n=16", status=1).err
    assert "float32[?]" in timelane(f"inspect {tmp_path / 'strided.tlm'} --size n=64").out


def test_run_picks_a_function_and_warns_in_one_line(timelane):
    printed = timelane("run many.tlm -f models x=[[1,2,3,5]] --device reference")
    assert printed.out.startswith("output0: float32[1]\n[-1.]\n")
    assert re.fullmatch("timelane: warning: no native kernels for Det.*\n", printed.err)


def test_compile_saves_one_file_that_runs(timelane, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert timelane(f"compile {folder}/linear.onnx").out.startswith("linear.tlm: 16.")
    timelane(f"run linear.tlm {folder}/x.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), X @ W, atol=1e-4)


def test_a_hub_model_is_fetched_with_its_external_weights(timelane, folder, tmp_path, monkeypatch):
    asked = []

    def download(repository, filename, revision):
        asked.append((repository, filename, revision))
        return shutil.copy(folder / Path(filename).name, tmp_path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "y: float32[3, 64]" in timelane("run hf:some/one@v2/onnx/linear.onnx x.npy").out
    assert asked == [("some/one", f"onnx/linear.{end}", "v2") for end in ("onnx", "data")]
    assert "cannot download hf:a/b/absent.onnx" in timelane("run hf:a/b/absent.onnx", 1).err


def test_inspect_shows_signature_memory_and_fallbacks(timelane):
    lines = timelane("inspect layers.tlm --size batch=8").out.splitlines()
    assert [" ".join(line.split()) for line in lines[:10]] == [
        *("weights 16.0 KiB", "state none", "precision highest", "fallback ops none"),
        *("", "function main"),
        *("input x float32[batch, 64]", "input ids int64[picks]"),
        *("output hidden float32[batch, 64]", "output file float32[picks, 64]"),
    ]
    assert lines[-1] == "  largest slab: 2.0 KiB with batch=8, picks=16"
    many = timelane("inspect many.tlm").out
    assert re.search("state +96 B\nprecision +highest\nfallback ops +Det\n", many)
    assert re.findall("function (.*)", many) == list(saved.functions(None))


@pytest.mark.parametrize("stage", ["input", "flow", "stream", "hal", "vm"])
def test_inspect_prints_each_stage(stage, timelane, cpu):
    printed = timelane(f"inspect layers.tlm --ir {stage}")
    assert printed.out == tl.compile("layers.tlm", device=cpu).ir(stage)


def test_a_plan_has_the_lifetime_and_place_of_each_temporary(reference):
    def deep(x):
        for _ in range(5):
            x = np.tanh(x @ W)
        return x

    source = tl.compile(deep, tl.Spec(("n", 64)), device=reference).loaded.compiled.artifacts.source
    program = schedule(source, Options(disabled=frozenset(["chain"])), CPU_LOWERING)
    (region,) = Plan(program, "main", {"n": 8}).regions
    tensors = region.temporaries
    assert [(each.first, each.last) for each in tensors] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert {(each.type, each.nbytes) for each in tensors} == {("float32[8, 64]", 2048)}
    assert {tensors[0].offset, tensors[1].offset} == {0, 2048} and region.slab_bytes == 4096


def texts_in(path):
    return [each.text for each in ElementTree.parse(path).iter(f"{SVG}text")]


def test_the_schedule_is_drawn_with_loops_and_host_calls(timelane, tmp_path):
    wanted = {"step": {"if", "else"}, "loops": {"while loop", "loop"}, "models": {"host call Det"}}
    for function, steps in wanted.items():
        printed = timelane(f"inspect many.tlm -f {function} --schedule {tmp_path}/a.svg")
        texts = texts_in(tmp_path / "a.svg")
        assert {f"{function} in many.tlm", "the host waits", *steps} <= set(texts)
        regions = sum(text.startswith("region ") for text in texts)
        assert f"schedule: {regions} region" in printed.out


def test_names_stay_text_on_the_terminal_and_in_the_picture(timelane, reference, tmp_path):
    name = "</text><script>\x1b[2J\0[/b]"
    module = tl.compile({name: (lambda x: {name: -x}, tl.Spec(name))}, device=reference)
    module.save(tmp_path / "a.tlm")
    shown = r"</text><script>\x1b[2J\x00[/b]"
    for command in ("run", f"inspect --schedule {tmp_path}/a.svg"):
        printed = "".join(timelane(f"{command} {tmp_path}/a.tlm"))
        assert shown in printed and "\x1b" not in printed
    assert texts_in(tmp_path / "a.svg")[:2] == [f"{shown} in a.tlm", f"with {shown}=16"]


def test_bench_measures_each_concurrency(timelane):
    lines = timelane("bench layers.tlm named.npz -c 1,3 --seconds 0").out.splitlines()
    assert [line.split()[:2] for line in lines[:3]] == [
        ["callers", "calls"],
        ["1", "1"],
        ["3", "3"],
    ]


def test_bench_shares_the_time_among_dispatches(timelane):
    table = timelane("bench layers.tlm named.npz --seconds 0 --top 1").out.split("\n\n")[1]
    _, slowest, others = table.splitlines()
    assert "test_command_line.py:" in slowest and "other" in others
    assert sum(map(float, re.findall(r"([\d.]+)%", table))) == pytest.approx(100, abs=0.11)


@pytest.mark.parametrize(("command", "calls"), [("run", 1), ("bench -c 3 --seconds 0", 3)])
def test_calls_can_be_traced(command, calls, timelane, tmp_path):
    timelane(f"{command} layers.tlm named.npz --trace {tmp_path}/a.json")
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    names = [event.get("name", "") for event in events]
    assert sum("main" in name and "call" in name for name in names) == calls
    assert any("matmul" in name for name in names)
    timelane(f"{command} layers.tlm named.npz --trace {tmp_path}/a.html")
    assert "matmul" in (tmp_path / "a.html").read_text()


def test_opt_runs_passes_on_text(timelane, reference, tmp_path, monkeypatch):
    text = tl.compile(lambda x: (x.T.T + 1, x * 2)[0], X, device=reference).ir("input")
    assert "transpose" in text and "multiply" in text
    (tmp_path / "a.ir").write_bytes(f"// é\r{text}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert timelane(f"opt {tmp_path}/a.ir").out == text
    result = timelane(f"opt {tmp_path}/a.ir --passes fold,prune").out
    assert "add" in result and "transpose" not in result and "multiply" not in result
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert timelane(f"opt - -p fold -p prune -o {tmp_path}/b.ir").out == ""
    assert (tmp_path / "b.ir").read_text() == result


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("conjure", 2, "No such command"),
        ("run", 2, "Missing argument 'MODEL'"),
        ("run layers.tlm --lanes 0", 2, "--lanes"),
        ("bench layers.tlm -c 1,x", 2, "--concurrency"),
        ("run absent.onnx", 1, "cannot read absent.onnx: No such file"),
        ("run notes.txt", 1, "notes.txt .* not an ONNX model"),
        ("run hf:nothing", 1, "hf:owner/name/file"),
        ("run many.tlm", 1, "choose a function with --function: step, loops"),
        ("run layers.tlm x.npy", 1, "no value for ids: give one, or add --random"),
        ("run layers.tlm x.npy x.npy", 1, "input 'ids' must be int64, but is float32"),
        ("run layers.tlm x.npy ids=[3]", 1, "index 3"),
        ("run layers.tlm x.npy x.npy x.npy", 1, "expected 2 inputs, but got 3"),
        ("run layers.tlm named.npz x=x.npy", 1, "input 'x' is given twice"),
        ("run layers.tlm y=x.npy", 1, "there is no input 'y', only x, ids"),
        ("run layers.tlm x=named.npz", 1, "give it by itself"),
        ("run layers.tlm absent.npy", 1, "cannot read absent.npy: No such file"),
        ("run layers.tlm notes.txt", 1, "notes.txt: it is not an .npy or .npz file"),
        ("run layers.tlm short.npy", 1, "cannot read short.npy"),
        ("run layers.tlm short.npz", 1, "cannot read short.npz"),
        ("run layers.tlm objects.npy", 1, "cannot read objects.npy"),
        ("run layers.tlm --size n=2", 1, "there is no size 'n', only batch, picks"),
        ("run layers.tlm --size batch=-1", 1, "--size takes NAME=NUMBER"),
        ("run layers.tlm --shape x=2x8", 1, r"shape \(2, 64\), but has shape \(2, 8\)"),
        ("run layers.tlm named.npz --size batch=2", 1, r"must have shape \(2, 64\)"),
        (f"run layers.tlm --size batch={2**50}", 1, "not enough memory"),
        (f"run layers.tlm --size batch={2**70}", 1, "cannot make input 'x'"),
        ("run layers.tlm -o out.npy", 1, "there are 2: use .npz"),
        ("run layers.tlm -o absent/out.npz", 1, "there is no folder absent"),
        ("run endless.tlm --timeout 0.01", 1, "0.01"),
        ("compile layers.tlm", 1, "layers.tlm is the model itself"),
        ("inspect layers.tlm --schedule out.png", 1, "must end in .svg"),
        ("opt notes.txt", 1, "notes.txt:1:1: expected"),
        ("opt x.npy", 1, "x.npy:1:1: this is not UTF-8 text"),
        (f"opt {os.devnull}", 1, "1:1: there is no program here"),
        ("opt absent.ir", 1, "absent.ir: No such file"),
        ("opt notes.txt --passes conjure", 1, "there is no pass 'conjure'"),
    ],
)
def test_an_error_is_one_line(line, status, message, timelane):
    printed = timelane(line, status)
    errors = [s for s in printed.err.splitlines() if not re.match("random|timelane: warning", s)]
    assert len(errors) == 1 and not printed.out
    assert re.match(f"timelane: error: .*{message}", errors[0])


def test_every_command_has_help(timelane):
    listing = timelane("", 2).out
    for command in ("run", "compile", "inspect", "bench", "opt"):
        assert command in listing and "--favour" in timelane(f"{command} -h").out
    assert re.fullmatch(r"timelane \d+\.\d+\S*\n", timelane("--version").out)


@pytest.mark.posix
def test_the_installed_command_shows_progress_on_a_terminal_and_obeys_ctrl_c(folder):
    terminal, other_end = os.openpty()
    with subprocess.Popen(
        [COMMAND, "run", folder / "endless.tlm"],
        stderr=other_end,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        os.close(other_end)
        shown = b""
        while shown.count(b"running") < 2:
            shown += os.read(terminal, 4096)
        process.send_signal(signal.SIGINT)
    os.close(terminal)
    assert process.returncode == 130 and b"loading the model" in shown


def test_a_reader_that_stops_early_causes_no_traceback(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [COMMAND, "inspect", folder / "layers.tlm", "--ir", "hal"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode and not done.stderr


def test_inspect_as_json(timelane):
    described = json.loads(timelane("inspect layers.tlm --json --size batch=8").out)
    assert (described["weight_bytes"], described["fallback_ops"]) == (W.nbytes, [])
    main = described["functions"]["main"]
    assert main["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", 64]}
    assert main["sizes"] == {"batch": 8, "picks": 16}
    assert "choose it or --json" in timelane("inspect layers.tlm --json --ir flow", 2).err


def test_a_size_that_is_named_as_a_sum_is_that_sum(timelane):
    model = parse(
        """g (float[1, a] x, float[1, b] y, float[1, c] z) => (w) {
            joined = Concat<axis=1>(x, y)
            w = Mul(joined, z)
        }"""
    )
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "a + b"
    onnx.save(model, "sum.onnx")
    assert "w: float32[1, 19]" in timelane("run sum.onnx --size a=3").out
