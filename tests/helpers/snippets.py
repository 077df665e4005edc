"""Small programs as text, each of which defines `f(x)`. Every run gets fresh globals."""

import ast
import textwrap
import warnings

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import assert_close, floats

IMPORTS = """
import collections, contextlib, contextvars, copy, dataclasses, datetime, functools, itertools
import logging, math, numbers, os, queue, random, secrets, threading, time, types, uuid
import numpy as np, scipy.stats, timelane as tl
log = logging.getLogger("snippet")
"""
SPEC = tl.Spec(("n", 3))


def snippets(text):
    """Parameters from programs that are separated by `---`.

    In a block that does not define `f`, each line is what one `f` returns.
    """
    found = []
    for block in (textwrap.dedent(block).strip() for block in text.split("---\n")):
        is_whole = "def f(" in block or "\nf = " in block
        lambdas = [f"f = lambda x: {line}  # here" for line in block.splitlines()]
        found += [block] if is_whole else lambdas
    return [pytest.param(each, id=str(number)) for number, each in enumerate(found)]


def defined(text):
    names = {"__name__": "snippet"}
    # In one unit, since Python compiles a call on an imported name differently.
    tree = ast.parse(text)
    tree.body[:0] = ast.parse(IMPORTS).body
    exec(compile(tree, "snippet.py", "exec"), names)
    return names


def assert_refused(text, advice, device, spec=SPEC):
    """The error must name the line that is marked `# here`."""
    (line,) = (at for at, each in enumerate(text.splitlines(), 1) if each.endswith("# here"))
    with pytest.raises(tl.CompileError, match=f"^snippet.py:{line}: .*{advice}"):
        tl.compile(defined(text)["f"], spec, device=device)


def assert_like_numpy(text, device, spec=SPEC, calls=None):
    """Successive calls must agree, and the function must still work on arrays afterwards."""
    traced, plain = defined(text)["f"], defined(text)["f"]
    with warnings.catch_warnings(action="error"):
        module = tl.compile(traced, spec, device=device)
    for x in calls or [floats(rows, 3, seed=rows) for rows in (4, 1, 3)]:
        expected = plain(x.copy())
        results = module(x)
        assert_close(np.asarray(traced(x.copy())), expected)
        assert_close(results, expected)
