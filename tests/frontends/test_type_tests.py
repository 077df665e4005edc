"""A Python test of a type or a size goes the way that it does on arrays, or is refused."""

import builtins

import numpy as np
import pytest

import timelane as tl
from helpers.snippets import SPEC, assert_like_numpy, assert_refused, defined, snippets

VALUES = """x; x[0]; x[0, 0]; x[0, 0, ...]; x.sum(); x.argmax(); x.any(); x.sum() * 2; x.shape[0]
x.shape[0] / 2; x.shape[0] > 2; x.max().item(); tl.asarray(x.sum()); np.where(True, x.sum(), 0)
x.sum().astype("f8"); x.sum().copy(); np.fft.rfft(x)"""
QUESTIONS = """
def name(kind):
    return kind.__module__ + kind.__name__
@functools.singledispatch
def dispatched(v):
    return 0
for number, kind in enumerate([np.ndarray, np.floating, int, float], 1):
    dispatched.register(kind, lambda v, number=number: number)
def matched(v):
    match v:
        case np.ndarray():
            return 1
        case bool() | np.bool_():
            return 2
        case int() | np.integer():
            return 3
        case [*_]:
            return 4
    return 0
KINDS = [np.ndarray, np.generic, np.floating, int, float, (list, tuple), int | float, numbers.Real]
KINDS += [collections.abc.Iterable, collections.abc.Sized, collections.abc.Hashable]
NAMES = ["shape", "dtype", "tolist", "__len__", "__array__", "__array_interface__", "value"]
def answers(v):
    return [
        *(isinstance(v, kind) for kind in KINDS),
        *(hasattr(v, attribute) for attribute in NAMES),
        *(type(v) is np.ndarray, type(v) in (int, float)),
        *(len(name(type(v))), len(name(v.__class__))),
        *(np.isscalar(v), callable(v), getattr(v, "ndim", 9), getattr(v, "value", 9)),
        *(dispatched(v), matched(v)),
    ]
"""

LOOKED_UP = """
x / 255 if x.shape[0] in {1, 3} else x
x * {3: 2.0}.get(x.shape[0], 1.0)
x * {3: 2.0, 4: 1.0}[x.shape[0]]
x * {(3, 3): 2.0}.get(x.shape, 1.0)
x * len({x.shape[0], x.shape[1]})
x * collections.Counter([1, 1])[x.shape[0]]
x * {0: 2.0}.get(x.argmax(), 1.0)
x * (x.argmax().item() in frozenset([0, 1]))
"""

SPELLED = """
x * (str(x.shape) == "(3, 3)")
x * {"3": 2.0}.get(f"{x.shape[0]}", 1.0)
x * len("%s" % x.max())
x * float("%.1f" % x.max())
"""

CAUGHT = """
def f(x):
    try:
        rows = len(list(x))  # here
    except Exception:
        rows = 1
    return x / rows
---
def f(x):
    with contextlib.suppress(Exception):
        x = x @ np.linalg.pinv(x.T @ x)  # here
    return x
---
def f(x):
    try:
        with np.errstate(divide="raise"):
            return 1 / x  # here
    except FloatingPointError:
        return x
---
def f(x):
    match x.shape:
        case (1, _):  # here
            return x
    return -x
---
x.sum() + np.array([0] * x.shape[0])
x.sum() + np.array([1] * x.argmax())
x + np.ma.array([1, 2, 3], mask=[0, 1, 0])
x * np.matrix(np.eye(3))
"""

HARMLESS = """
x * np.iterable(x.sum()) + np.iterable(x[0]) + np.iterable(x.shape[0])
x * (x.shape[1] in {1, 3})
x * ((x.shape[0] > 1) + (x.shape[0] > 2)) + x.shape[0] ** -1
---
def f(x):
    if not isinstance(x, np.ndarray):
        raise TypeError(f"expected an array, but got {type(x).__name__}")
    print(f"shape {x.shape}, largest {x.max():.2f}", x, repr(x.shape[0]))
    print("%d rows, mean %.3f" % (x.shape[0], x.mean()))
    log.warning("%d rows, mean %.3f", x.shape[0], x.mean())
    return x
---
def f(x):
    try:
        count = len(x.sum())
    except TypeError:
        count = 1
    return x * count
---
def f(x):
    class Meta(type):
        pass
    Made = type("Made", (), {})
    tests = isinstance(Made, type), type(Made) is type, issubclass(Meta, type), type[int] | None
    return x * all(tests)
"""


@pytest.mark.parametrize("value", [each.strip() for each in VALUES.replace("\n", ";").split(";")])
def test_every_question_gets_the_answer_that_it_gets_on_arrays(value, reference):
    assert_like_numpy(f"{QUESTIONS}f = lambda x: np.array(answers({value}))", reference)


@pytest.mark.parametrize(
    "question", ["isinstance(x, np.ndarray)", "np.isscalar(x)", "type(x) is np.float32"]
)
def test_an_argument_with_no_axes_has_the_type_of_its_example(question, reference):
    text = f"f = lambda x: x * 2 if {question} else x  # here"
    assert_refused(text, "scalar or an array.*give an example", reference, tl.Spec(()))
    for example in (np.float32(3), np.array(3, "f4")):
        assert_like_numpy(text, reference, example, [example])


def test_a_question_with_one_answer_for_scalars_and_arrays_is_answered(reference):
    text = "f = lambda x: x[0] if isinstance(x, list | dict) or hasattr(x, 'keys') else x"
    assert_like_numpy(text, reference, tl.Spec(()), [np.float32(3)])


@pytest.mark.parametrize("text", snippets(LOOKED_UP))
def test_looking_up_a_traced_number_is_refused(text, reference):
    assert_refused(text, "cannot look it up in a set or a dict.*np.where", reference)


@pytest.mark.parametrize("text", snippets(SPELLED))
def test_the_text_of_a_traced_value_decides_nothing(text, reference):
    assert_refused(text, "no text yet", reference)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("text", snippets(CAUGHT))
def test_other_ways_to_take_the_wrong_path_are_refused(text, reference):
    assert_refused(text, "[Uu]se `", reference)


@pytest.mark.parametrize("text", snippets(HARMLESS))
def test_a_test_that_goes_the_same_way_is_accepted(text, reference):
    assert_like_numpy(text, reference)


def test_the_users_globals_are_as_they_were_afterwards(reference):
    names = defined("type = len\nf = lambda x: x * isinstance(x, np.ndarray) * type('ab')")
    before, originals = dict(names), dict(vars(builtins))
    assert tl.compile(names["f"], SPEC, device=reference)(np.ones((1, 3), "f4"))[0, 0] == 2
    assert names == before and vars(builtins) == originals
