"""Runs the onnx package's own node cases.

`python -m helpers.node_cases`, from tests/, runs them all and rewrites the table in docs/onnx.md.
"""

import functools
import re
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from rich.progress import track

import timelane as tl
from helpers.onnx_models import peer
from timelane.frontends.onnx_import.fallback import fallback_operators
from timelane.scheduler.ir.program import DTYPE_NAMES

DOCUMENT = Path(__file__).parents[2] / "docs" / "onnx.md"
MARKS = ("<!-- The table is generated. -->", "<!-- End of the generated table. -->")
BOUND = ("axes", "axis")
"""Inputs of these names fix a rank or an axis, so they are made constants."""
RANDOM = ("Bernoulli", "RandomUniformLike")
"""Only the types of what these give can be compared."""


def _by_onnxruntime(model, feeds, expected):
    return peer(model).run(None, feeds), 0


def _by_the_evaluator(model, feeds, expected):
    return ReferenceEvaluator(model).run(None, feeds), 0


def _to_the_last_place(model, feeds, expected):
    return expected, np.finfo(expected[0].dtype).eps * np.abs(expected[0]).max()


DIFFERENT = {
    # The case divides by a whole window where that hangs over the padding. PyTorch does not.
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": _by_onnxruntime,
    # These graphs lose, in their own dtype, the digits that the case asks for.
    "logsoftmax_small_log_probability_(?!float16).*_expanded(_ver18)?": _by_the_evaluator,
    # The case rounds to float16 after each step of its softmax.
    "attention_4d_causal_fp16(_expanded)?": _to_the_last_place,
    # Where the answer is 0, the case has the rounding error of a float32 FFT.
    "dft_inverse(_opset19)?": _to_the_last_place,
}
"""Cases that count as not passed, and what they must agree with instead."""


def _is_plain(info):
    code = info.type.tensor_type.elem_type
    return bool(code) and helper.tensor_dtype_to_np_dtype(code) in DTYPE_NAMES


@functools.cache
def eligible_cases():
    """Those in the default domain whose inputs and outputs are bool, integer or float tensors."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if all(map(_is_plain, (*case.model.graph.input, *case.model.graph.output)))
        and all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
    ]


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def _is_random(case):
    draws = any(node.op_type in RANDOM for node in case.model.graph.node)
    return draws or ("training_dropout" in case.name and "zero_ratio" not in case.name)


def run_case(case, device):
    """Gives "native", "fallback" or "different". A wrong answer fails an assertion."""
    ((inputs, outputs),) = case.data_sets
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {
        info.name: as_array(item) for info, item in zip(model.graph.input, inputs, strict=True)
    }
    for name in feeds.keys() & BOUND:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    with warnings.catch_warnings(action="ignore"):
        module = tl.compile(model, device=device)
        results = module(feeds, timeout=60)
    results = results if isinstance(results, tuple) else (results,)
    outputs, slack = list(map(as_array, outputs)), 0
    other = next(
        (f for name, f in DIFFERENT.items() if re.fullmatch(f"test_{name}", case.name)), None
    )
    if other is not None:
        outputs, slack = other(model, feeds, outputs)
    for got, expected in zip(results, outputs, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if _is_random(case):
            continue
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(got, expected)
        else:
            np.testing.assert_allclose(got, expected, case.rtol, case.atol + slack)
    if other is not None:
        return "different"
    return "fallback" if fallback_operators(module.loaded.compiled.artifacts.source) else "native"


def outcome(case, device):
    try:
        return run_case(case, device)
    except tl.Error:
        return "refused"


def operator_of(case, by_name):
    """An "_expanded" case holds the function body of the case that it is named after."""
    original = by_name.get(case.name.partition("_expanded")[0], case)
    return original.model.graph.node[-1].op_type


def table(cases, outcomes):
    by_name, counts = {case.name: case for case in cases}, defaultdict(Counter)
    for case, result in zip(cases, outcomes, strict=True):
        counts[operator_of(case, by_name)][result] += 1

    def row(name, tally):
        numbers = [
            tally.total(),
            *(tally[key] for key in ("native", "fallback", "different", "refused")),
        ]
        return f"| {name} | {' | '.join(str(number or '') for number in numbers)} |"

    whole = sorted(name for name, tally in counts.items() if tally["native"] == tally.total())
    lines = [
        f"| onnx {onnx.__version__} | Cases | Pass natively | By fallback | Differ | Refused |",
        "|---|--:|--:|--:|--:|--:|",
        row("**All operators**", Counter(outcomes)),
        *(row(name, counts[name]) for name in sorted(counts.keys() - whole)),
        row(f"The other {len(whole)}, listed below", sum(map(counts.get, whole), Counter())),
        "",
        textwrap.fill(
            ", ".join(f"{name}\u00a0({counts[name].total()})" for name in whole) + ".", 100
        ),
    ]
    return "\n".join(lines)


def with_table(text, table):
    before, rest = text.split(MARKS[0])
    return f"{before}{MARKS[0]}\n{table}\n{MARKS[1]}{rest.split(MARKS[1])[1]}"


if __name__ == "__main__":
    with tl.Device("cpu") as cpu:
        outcomes = [outcome(case, cpu) for case in track(eligible_cases(), "Node cases")]
    DOCUMENT.write_text(with_table(DOCUMENT.read_text(), table(eligible_cases(), outcomes)))
    print(dict(Counter(outcomes)))
