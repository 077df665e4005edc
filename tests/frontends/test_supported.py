"""The manual's list of NumPy functions comes from the tables. Running this file rewrites it."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import timelane as tl
from timelane.frontends.capture.traced import HANDLERS
from timelane.frontends.numpy_api.ufuncs import COMPOSITES
from timelane.scheduler.ir.elementwise import ELEMENTWISE

PAGE = Path(__file__).parents[2] / "docs/tracing.md"
MARK = "<!-- Made by `python tests/frontends/test_supported.py`. -->\n"
UFUNCS = {*ELEMENTWISE, *COMPOSITES}


def members(module, wanted):
    return [name for name in sorted(module.__all__) if wanted(vars(module).get(name))]


def is_ufunc(item):
    return isinstance(item, np.ufunc) and item.__name__ in UFUNCS


def is_function(item):
    return callable(item) and not isinstance(item, type) and item in HANDLERS


def listing():
    groups = {
        "Ufuncs in `numpy`": members(np, is_ufunc),
        "Ufuncs in `scipy.special`": members(scipy.special, is_ufunc),
        "Functions in `numpy`": members(np, is_function),
        "In `numpy.linalg`": members(np.linalg, is_function),
        "In `numpy.fft`": members(np.fft, is_function),
        "In `numpy.lib.stride_tricks`": ["sliding_window_view"],
    }
    paragraphs = (f"**{title}:** `{'`, `'.join(names)}`" for title, names in groups.items())
    return "".join(f"\n{textwrap.fill(paragraph, 100)}\n" for paragraph in paragraphs)


def test_the_page_is_current():
    assert PAGE.read_text().partition(MARK)[2] == listing()


@pytest.mark.parametrize("module", [np, scipy.special])
def test_every_listed_ufunc_can_be_traced(module, make_device):
    device = make_device("reference")
    for name in members(module, is_ufunc):
        ufunc = getattr(module, name)
        floating = any(types.startswith("d") for types in ufunc.types)
        operands = [np.array([0.5, 2] if floating else [1, 2])] * ufunc.nin
        with np.errstate(all="ignore"):
            expected = ufunc(*operands)
        result = tl.compile(lambda *x, ufunc=ufunc: ufunc(*x), *operands, device=device)(*operands)
        np.testing.assert_allclose(result, expected, err_msg=name, strict=True)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + listing())
