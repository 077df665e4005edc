"""What `timelane bench --precision all` measures: each level's speed, and its error."""

import asyncio
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from ..runtime.module import Module
from ..support.terminal import showing
from . import arrays
from .bench import measure
from .display import counted, print_table, printable

TURNS = 4
"""The levels take turns, so that a busy moment of the machine does not count against one."""


def print_precisions(
    modules: Sequence[Module],
    inputs: Sequence[Any],
    function: str,
    concurrency: Sequence[int],
    seconds: float,
) -> None:
    """The first of `modules` is the one in float32."""
    outputs = [each(*inputs, function=function, named=True) for each in modules]
    invokes = [functools.partial(each.invoke, *inputs, function=function) for each in modules]
    speeds: list[list[str]] = [[each.precision] for each in modules]
    for callers in concurrency:
        with showing(f"measuring at concurrency {callers}"):
            turns = [
                [asyncio.run(measure(invoke, callers, seconds / TURNS)) for invoke in invokes]
                for _ in range(TURNS)
            ]
        by_level = zip(*turns, strict=True)
        rates = [
            statistics.median(len(calls) / spent for calls, spent in each) for each in by_level
        ]
        for row, rate in zip(speeds, rates, strict=True):
            row += [f"{rate:.1f}", f"{rate / rates[0]:.2f}x"]
    heads = [head for n in concurrency for head in (f"calls/s, {counted(n, 'caller')}", "gain")]
    print_table([("precision", *heads), *speeds], "<" + ">" * len(heads))
    errors = [
        (module.precision, printable(name), *_errors(*map(arrays.plain, (results[name], exact))))
        for module, results in zip(modules[1:], outputs[1:], strict=True)
        for name, exact in outputs[0].items()
    ]
    print()
    print_table([("precision", "output", "relative error", "largest error"), *errors], "<<>>")


def _errors(result: Any, exact: Any) -> tuple[str, str]:
    if result.shape != exact.shape:
        return "another shape", ""
    if exact.dtype.names:
        result, exact = (structured_to_unstructured(each) for each in (result, exact))
    if exact.dtype.kind != "f":
        return f"{np.count_nonzero(result != exact)} of {exact.size} differ", ""
    with np.errstate(all="ignore"):
        is_same = (result == exact) | (np.isnan(result) & np.isnan(exact))
        difference = np.where(is_same, 0, result.astype(np.float64) - exact)
        size, error = (
            np.linalg.norm(each)
            for each in (exact[np.isfinite(exact)].astype(np.float64), difference)
        )
        return f"{error and error / size:.1e}", f"{np.abs(difference).max(initial=0):.1e}"
