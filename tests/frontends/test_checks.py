"""Where NumPy or Python raises for a value, a call fails too, with the line and the cause."""

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree

BYTES, INTEGERS = tl.Spec("n", "uint8"), tl.Spec("n", "int64")


def fibonacci(x):
    return tl.scan(lambda pair, _: ((pair[1], pair[0] + pair[1]), None), (0, 1), x)[0][1] % 10


def counts_in_bytes(x):
    return tl.scan(lambda at, byte: (at + 1, byte + at), 0, x)[1]


@pytest.mark.parametrize(
    ("fn", "spec", "good", "bad", "problem"),
    [
        (lambda x: x + x.shape[0], BYTES, [0] * 255, [0] * 256, "256, is out of bounds for uint8"),
        (counts_in_bytes, BYTES, [0] * 256, [0] * 257, "out of bounds for uint8"),
        (fibonacci, BYTES, [0] * 91, [0] * 92, "more than 64 bits"),
        (lambda x: 2 ** x.shape[0] % 7, BYTES, [0] * 62, [0] * 63, "more than 64 bits"),
        (lambda x: 10 // x.shape[0], BYTES, [0], [], "division by a size of zero"),
        (lambda x: 10 % x[0].item(), INTEGERS, [3], [0], "by zero"),
        (lambda x: 2**x, INTEGERS, [3, 0], [3, -1], "negative power"),
        (lambda x: np.average(x, weights=x), INTEGERS, [1, 2], [1, -1], "sum to zero"),
        (lambda x: np.digitize(5, x), INTEGERS, [9, 4, 1], [1, 9, 4], "must be in order"),
    ],
)
def test_only_a_call_with_a_bad_value_fails(fn, spec, good, bad, problem, device, tmp_path):
    agree(fn, [spec], [(np.array(good, spec.dtype),)], device).save(tmp_path / "checked.tlm")
    module = tl.compile(tmp_path / "checked.tlm", device=device)
    with pytest.raises(tl.InputError, match=rf"test_checks.py:\d+: .*{problem}"):
        module(np.array(bad, spec.dtype))


def test_a_check_keeps_a_loop_on_the_lanes(cpu):
    assert tl.compile(fibonacci, BYTES, device=cpu).ir("hal").count("fence.await(") == 1


def test_an_inlined_module_and_a_host_call_take_only_integers_that_fit(device):
    inner = tl.compile(lambda x: x + 1, tl.Spec("n", "int8"), device=device)
    for fn in (
        lambda x: inner(x),
        lambda x: tl.host_call(lambda v: v + 1, x, result=tl.Spec("n", "int8")),
    ):
        module = tl.compile(fn, INTEGERS, device=device)
        assert module(np.array([-128, 5])).tolist() == [-127, 6]
        with pytest.raises(tl.InputError, match="int8"):
            module(np.array([5, 300]))
