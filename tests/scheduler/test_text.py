"""Malformed and damaged text is refused with a place, and is never unsafe to run."""

import re

import numpy as np
import pytest

import timelane as tl
from helpers import damage
from timelane.runtime.calls.compiled import Compiled
from timelane.runtime.calls.instance import Instance
from timelane.scheduler.ir.parser import parse, parse_source
from timelane.scheduler.ir.printer import to_text
from timelane.scheduler.options import Options

HEAD = 'public @main(%x: f32[n, 4], %i: i64[]) <inputs = ["x", "i"], outputs = []> {\n'
KERNEL = 'executable @k(%a: f32[s]) <sizes = [s], access = ["readwrite"], workgroups = {}> {{\n}}\n'
SEND = 'dispatch(%v) <entry = "k", sizes = {}, tied = [0]> : {}'


def program(body):
    return f"{HEAD}  {body}\n  return()\n}}\n"


def dispatching(line, workgroups="[1]", operand="f32[n]"):
    return f"{KERNEL.format(workgroups)}public @main(%v: {operand}) {{\n  {line}\n  return()\n}}"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", None),
        ("publc @main() {}", "1:1: expected one of public"),
        (HEAD, "2:1: expected an operation or '}', but found the end of the file"),
        (program("%y = exp(%z) : f32[n, 4]"), "2:12: %z is not defined here"),
        (program("%x = exp(%x) : f32[n, 4]"), "2:3: %x is defined twice"),
        (program("%y = exp(%x) : f33[n, 4]"), "2:18: expected a type"),
        (program("%y = exp(%x) : f32[n, 5]"), "2:3: exp gives f32[n, 4], not f32[n, 5]"),
        (program("%y = frobnicate(%x) : f32[]"), "2:3: frobnicate is not an operation"),
        (program("%y = transpose(%x) : f32[4, n]"), "2:3: transpose needs the attribute 'axes'"),
        (program("%y = iota() : i64[m]"), "2:3: iota has no value for the size m"),
        (program("define() <binds = [n], value = 1>"), "2:3: define gives n a second value"),
        (program("yield() <a = " + "[" * 100), "nested more than 64 deep"),
        (program("%y = iota() : i64[" + "n*" * 500 + "n]"), "more than 100 terms or factors"),
        (dispatching("%w = " + SEND.format("[n]", "f32[n]")), None),
        (dispatching("%w = " + SEND.format("[]", "f32[n]")), "exactly one value for each dynamic"),
        (dispatching("%w = " + SEND.format("[n]", "f64[n]")), "has a mismatched tied result"),
        (dispatching("%w = " + SEND.format("[1]", "index"), operand="index"), "never an index"),
        (dispatching("", workgroups="[]"), "1:1: k needs one to three workgroup counts"),
        (dispatching("", workgroups="[1, 1, 1, 1]"), "one to three workgroup counts"),
        (dispatching("wave() {\n%a = exp(%v) : f32[n]\nyield()\n}"), "wraps a lone operation"),
        (
            dispatching("wave() {\n%a = exp(%v) : f32[n]\n%b = exp(%a) : f32[n]\nyield()\n}"),
            "holds dependent operations",
        ),
        (
            dispatching(
                "wave() {\n%a = exp(%v) : f32[n]\n%b = " + SEND.format("[n]", "f32[n] yield() }")
            ),
            "overwrites a tensor that another of its operations uses",
        ),
        ('private @f() {\ncall() <callee = "f">\nreturn()\n}', "1:1: f leads to a recursive call"),
    ],
)
def test_the_parser_and_the_verifier(text, problem):
    if problem is None:
        assert to_text(parse(to_text(parse(text)))) == to_text(parse(text))
        return
    with pytest.raises(tl.CompileError, match=r"^file\.ir:\d+:\d+: ") as caught:
        parse(text, "file.ir")
    assert problem in str(caught.value)


def test_any_name_and_any_float_survive_the_text(make_device):
    name = 'a "b"\n$c, min(%0) // \N{SNOWMAN}'
    odd = np.array([np.nan, -np.inf, -0.0, 1e-45, 0.1], np.float32)
    source = {name: (lambda x: {name: x[:, None] + odd}, tl.Spec(name))}
    text = tl.compile(source, device=make_device("reference")).ir("input")
    function = parse_source(text, "file.ir", {}).functions[name]
    (constant,) = (op for op in function.body.ops if op.name == "constant")
    assert constant.attrs["value"].tobytes() == odd.tobytes()
    assert function.attrs["outputs"] == (name,) and to_text(parse(text)) == text


COUNTED = """private @f(%i: i64[]) {
  %k = item(%i) : index
  bind(%k) <binds = [n]>
  %y = iota() : i64[n]
  return(%y)
}
"""


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (program("%y = slice(%x) <starts = [0, 2], steps = [1, 1]> : f32[n, 3]"), "out of bounds"),
        (program(f"%y = size() <value = {10**30}> : i64[]"), "more than 64 bits"),
        (program("%y = reshape(%i) : i64[2]"), "changes the number of elements"),
        (program("%y = broadcast(%x) : f32[n, 8]"), "cannot stretch 4 to 8"),
        (program("%y = view(%x) <offset = 4096> : f32[4]"), "cannot be part of a saved program"),
        (program("%y = exp(%x) <alone = true> : f32[n, 4]"), "only the scheduler may set"),
        (program("%y = exp(%x) <binds = [m]> : f32[n, 4]"), "cannot bind a size"),
        (program("define() <binds = [m], value = m + 1>"), "uses a size that it binds itself"),
        (program('define() <binds = [$"#i0"], value = 1>'), 'leading "#"'),
        (
            program("%y = slice(%x) <starts = [0, 0], steps = [1, 1], dropped = [5]> : f32[n]"),
            "bad `dropped`",
        ),
        (
            program(
                "%y = for(%x) <count = 3, binds = [t]> : f32[t, 4] (%a: f32[t, 4]) {\nyield(%a)\n}"
            ),
            "depends on its counter",
        ),
        (COUNTED + program('%y = call(%i) <callee = "f"> : i64[n]'), "sizes that its callee finds"),
        (program("").replace('"x", ', ""), "needs one name for each of its `inputs`"),
        (program("").replace("4]", "2*n]"), "a number or a name for each size"),
        ("weight @w : f32[100]\n" + program(""), "the data of @w is missing"),
        (KERNEL.format("[1]") + program(""), "has been scheduled already"),
    ],
)
def test_a_saved_program_has_stricter_rules(text, problem):
    with pytest.raises(tl.CompileError, match=rf"^file\.ir:\d+:\d+: .*{re.escape(problem)}"):
        parse_source(text, "file.ir", {})


@pytest.mark.parametrize(
    "operation",
    [
        "slice(%x) <starts = [2, 0], steps = [1, 1]> : f32[2, 4]",
        "slice(%x) <starts = [n - 4, 0], steps = [1, 1]> : f32[4, 4]",
        "slice(%x) <starts = [0, 0], steps = [1, 1]> : f32[n - 4, 4]",
        "slice(%x) <starts = [0, 7 - n], steps = [1, -1]> : f32[n, 1]",
        "update(%x, %x) <starts = [4 - n, 0], steps = [1, 1]> : f32[n, 4]",
        "reshape(%x) : f32[16]",
        "broadcast(%x) : f32[4, 4]",
        "unfold(%x) <axis = 0, step = 2, dilation = 1> : f32[2, 2, 4]",
        "slice(%x) <starts = [0, 0], steps = [1, 1]> : f32[min(HUGE*n - 4*HUGE + 1, 1), 4]",
    ],
)
def test_sizes_that_only_a_call_knows_are_checked_by_the_call(operation, device):
    operation = operation.replace("HUGE", str(2**61))
    text = program(f"%y = {operation}").replace("return()", "return(%y)").replace("= []", '= ["y"]')
    module = tl.Module(Instance(Compiled.of(parse_source(text, "file.ir", {}), device, Options())))
    assert (module(np.ones((4, 4), np.float32), 0) == 1).all()
    with pytest.raises(tl.InputError, match="do not fit, with n = "):
        module(np.ones((9 if "min" in operation else 3, 4), np.float32), 0)


@pytest.mark.parametrize("seed", range(6))
def test_garbled_text_never_gives_a_traceback(seed):
    assert damage.garble(seed, 100)["refused"] > 50


def test_a_program_with_altered_numbers_stays_within_its_tensors():
    outcomes = sum((damage.alter(seed, 12) for seed in range(12)), damage.Counter())
    assert min(outcomes[kind] for kind in ("refused", "stopped", "ran")) > 0
