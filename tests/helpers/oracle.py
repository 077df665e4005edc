"""Comparing a compiled function with the same function run by NumPy."""

import numpy as np

import timelane as tl

TOLERANCES = {2: 2e-3, 4: 2e-5, 8: 1e-12}


def assert_close(result, expected):
    expected = np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        tolerance = TOLERANCES[expected.itemsize]
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(result, expected)


def agree(fn, specs, calls, device):
    """Compile `fn` once, and check each of `calls`, a tuple of arguments. Returns the module."""
    module = tl.compile(fn, *specs, device=device)
    for arguments in calls:
        with np.errstate(all="ignore"):
            expected = fn(*(np.copy(argument) for argument in arguments))
        before = [np.copy(argument) for argument in arguments]
        results = module(*arguments)
        if isinstance(expected, tuple | list):
            results = [results] if len(expected) == 1 else results
            for result, wanted in zip(results, expected, strict=True):
                assert_close(result, wanted)
        else:
            assert_close(results, expected)
        for argument, copy in zip(arguments, before, strict=True):
            np.testing.assert_array_equal(argument, copy)
    return module


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
