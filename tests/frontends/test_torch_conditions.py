"""PyTorch's conditions on sizes, read as Timelane's, against Python itself. It needs no torch."""

import itertools
import math
import random

import pytest

from timelane.frontends.torch.conditions import Inexpressible, read_size
from timelane.scheduler.ir import dims

NAMES = {"a": dims.symbol("a"), "b": dims.symbol("b")}
FORMS = [
    *(
        "({} + {})",
        "({} - {})",
        "({} * {})",
        "max({}, {})",
        "min({}, {}, 7)",
        "abs({})",
        "({} ** 2)",
    ),
    *("({} // (a + 1))", "({} // -3)", "({} % 4)", "({} % (-1 - b))", "math.trunc({} * 0.375)"),
    *("math.floor({} / 3)", "math.ceil({} / (b + 1))", "round({} / 2)"),
]


def number(chance, depth):
    if not depth:
        return chance.choice(["a", "b", "1", "5"])
    return chance.choice(FORMS).format(number(chance, depth - 1), number(chance, depth - 1))


def test_random_conditions_hold_just_where_they_do_in_python():
    chance = random.Random(0)
    for _ in range(150):
        first, second = (
            f"{number(chance, 2)} {chance.choice(['<', '<=', '==', '!=', '>', '>='])} b / 2"
            for _ in range(2)
        )
        text = chance.choice(["{}", "not {}", "{} and {}", "{} or {}"]).format(first, second)
        holds = read_size(text, NAMES)
        for a, b in itertools.product((0, 1, 2, 5, 12), repeat=2):
            sizes = {dims.Symbol("a"): a, dims.Symbol("b"): b}
            assert dims.evaluate(holds, sizes) == eval(text, {"math": math, "a": a, "b": b}), text


@pytest.mark.parametrize("text", ["a ** 0.5 > 2", "2**a > 9", "c > 1", "a / 2", "print(a)", "a >"])
def test_anything_else_is_inexpressible(text):
    with pytest.raises(Inexpressible):
        read_size(text, NAMES)
