"""Damages the text of random programs, to fuzz the parser, the verifier and the size guards.

python tests/helpers/damage.py FIRST STOP
"""

import random
import re
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import timelane as tl
from timelane.kernels import evaluator
from timelane.kernels.cpu.passes import CPU_LOWERING
from timelane.runtime.calls.compiled import Compiled
from timelane.runtime.calls.instance import Instance
from timelane.scheduler.compile import schedule
from timelane.scheduler.ir import dims, ops
from timelane.scheduler.ir.parser import parse_source
from timelane.scheduler.ir.printer import Printer, to_text
from timelane.scheduler.ir.program import walk
from timelane.scheduler.opt import pass_names, run_passes
from timelane.scheduler.options import LEVELS, Options

sys.path.append(str(Path(__file__).parents[1]))
from helpers.programs import Case

TOKEN = re.compile(r'"[^"\n]*"|[%@]?[\w.]+|\S')
ODD = [
    '"',
    "\\",
    "\0",
    "-",
    "1e999",
    "9" * 30,
    "[]",
    "none",
    "true",
    '""',
    "$",
    "\ud800",
    "{",
    "//",
]


def garble(seed, count):
    """Text of any stage with tokens moved about must be read, or refused with a place."""
    choices, outcomes = random.Random(seed), Counter()
    source, stage = Case(seed).source, (None, *LEVELS)[seed % 4]
    text = to_text(
        source if stage is None else schedule(source, Options(), CPU_LOWERING, stage), False
    )
    spans = [match.span() for match in TOKEN.finditer(text)]
    for _ in range(count):
        (start, stop), (first, last) = choices.choice(spans), choices.choice(spans)
        middle = choices.choice([text[first:last], text[first:last], choices.choice(ODD), ""])
        damaged = text[:start] + middle + text[choices.choice([start, stop, stop, stop, last]) :]
        try:
            printed = run_passes(
                damaged,
                choices.sample(pass_names(CPU_LOWERING), choices.randint(0, 1)),
                CPU_LOWERING,
                "file",
            )
        except tl.CompileError as error:
            assert re.match(r"file:\d+:\d+: ", str(error)), error
            outcomes["refused"] += 1
        else:
            assert run_passes(printed, [], CPU_LOWERING) == printed
            outcomes["read"] += 1
    return outcomes


def _strict_window(whole, shape, attrs, window=ops.window):
    """NumPy clips or wraps a slice that is out of bounds, where a native kernel would go on."""
    box = window(whole, shape, attrs)
    assert box.shape == tuple(shape) and (not box.size or min(attrs["starts"], default=0) >= 0)
    return box


def _strict_reference(op, arrays, sizes):
    result = ops.run_reference(op, arrays, sizes)
    assert result.shape == ops.concrete(op.result.tensor, sizes).shape
    return result


def _change(attr, choices):
    if isinstance(attr, tuple) and attr:
        at = choices.randrange(len(attr))
        return (*attr[:at], _change(attr[at], choices), *attr[at + 1 :])
    if not ops.is_dim(attr):
        return attr
    size = dims.symbol("n")
    return choices.choice([attr + 1, attr - 1, attr * 2, -attr, attr + size, size, 0, 1])


def alter(seed, count):
    """A program with a changed size and no checks is refused, is stopped, or stays in bounds."""
    choices, outcomes, case = random.Random(seed), Counter(), Case(seed)
    if "while" in case.text or "host_call" in case.text:
        return outcomes  # An altered loop may never end, and text cannot hold a function.
    for _ in range(count):
        program = case.source.copy()
        every = [op for function in program.routines() for op in walk(function.body)]
        sized = [
            (op, key)
            for op in every
            for key in ("starts", "steps", "axes", "count")
            if key in op.attrs
        ]
        if sized and choices.random() < 0.8:
            op, key = choices.choice(sized)
            op.attrs[key] = _change(op.attrs[key], choices)
        printer = Printer(locations=False)
        text = re.sub(r" *require\(.*\n", "", printer.program(program))
        if choices.random() < 0.4:
            shape = choices.choice(re.findall(r"\[[^\[\]\"]*\bn\b[^\[\]\"]*\]", text))
            other = re.sub(r"\bn\b", choices.choice(["w", "n + 1", "2*n", "3"]), shape, count=1)
            text = text.replace(shape, other)
        outcomes[_run(text, dict(printer.weights.values()), case.calls)] += 1
    return outcomes


def _run(text, weights, calls):
    try:
        program = parse_source(text, "file", weights)
    except tl.CompileError:
        return "refused"
    with (
        tl.Device("reference", lanes=1) as device,
        mock.patch.object(ops, "window", _strict_window),
        mock.patch.multiple(evaluator, window=_strict_window, run_reference=_strict_reference),
        np.errstate(all="ignore"),
    ):
        module, outcome = tl.Module(Instance(Compiled.of(program, device, Options()))), "ran"
        for call in calls:
            try:
                module(*call)
            except tl.InputError:
                outcome = "stopped"
            except Exception as error:
                error.add_note(text)
                raise
    return outcome


if __name__ == "__main__":
    garbled, altered = Counter(), Counter()
    for seed in range(*map(int, sys.argv[1:])):
        garbled += garble(seed, 100)
        altered += alter(seed, 20)
    print(f"garbled: {dict(garbled)}; altered: {dict(altered)}")
