"""Memory that a generator or a function uses again. The oracle is a plain loop."""

import array
import functools
import itertools
from collections import UserDict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import attrs
import numpy as np
import pydantic
import pytest

import timelane as tl
from helpers.pipelines import run_blocking


@dataclass(frozen=True, slots=True)
class Frame:
    pixels: object


@attrs.frozen
class AttrsFrame:
    pixels: object


class ModelFrame(pydantic.BaseModel):
    pixels: object


class PlainFrame:
    __slots__ = ("__pixels", "unset")

    def __init__(self, pixels):
        self.__pixels = pixels

    @property
    def pixels(self):
        return self.__pixels


def holding_itself(pixels):
    frame = SimpleNamespace(pixels=pixels)
    frame.itself = frame
    return frame


def nested(pixels):
    return functools.reduce(lambda inner, _: SimpleNamespace(pixels=[inner]), range(10), pixels)


HOLDERS = [
    *(Frame, AttrsFrame, PlainFrame, holding_itself, nested, lambda x: ModelFrame(pixels=x)),
    *(lambda x: deque([x]), lambda x: UserDict({0: x}), lambda x: x),
]
BUFFERS = [np.zeros, bytearray, lambda n: array.array("f", [0] * n), lambda n: np.zeros(n).data]


def first_pixel(value):
    while not isinstance(value, int | float):
        value = value.pixels if hasattr(value, "pixels") else value[0]
    return value


@pytest.mark.parametrize(("hold", "make"), list(itertools.product(HOLDERS, BUFFERS)))
def test_a_buffer_may_be_filled_again_whatever_holds_it(hold, make):
    buffer = make(2)

    def fill(number):
        buffer[0] = number
        return hold(buffer)

    for job in (
        (map(fill, range(5)),),
        (range(5), fill),
        ([5], tl.flat_map(lambda n: map(fill, range(n)))),
    ):
        results = run_blocking(*job)
        assert [first_pixel(each) for each in results] == [0, 1, 2, 3, 4]
        assert {type(each) for each in results} == {type(hold(buffer))}


def test_what_holds_no_array_or_has_methods_is_not_copied():
    class Total:
        def __init__(self):
            self.sums = np.zeros(1)

        def add(self, number):
            self.sums += number

    record, total = {"words": ["a", "b"]}, Total()
    record["itself"] = record
    assert run_blocking(iter({1: record}.values()), lambda same: same)[0] is record
    run_blocking(((total, n) for n in range(5)), lambda pair: pair[0].add(pair[1]))
    assert total.sums == 10


@pytest.mark.parametrize(
    "pairs",
    [enumerate, lambda rows: zip([0, 1, 2], rows, strict=True), lambda rows: [*enumerate(rows)]],
)
def test_a_stage_writes_through_to_the_arrays_of_a_source_that_is_all_there(pairs):
    out = np.zeros((3, 2))
    run_blocking(pairs(out), lambda pair: pair[1].fill(pair[0]))
    assert out.tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_list_may_hold_one_container_that_stages_change():
    shared = {"count": 0}
    run_blocking([shared] * 5, lambda each: each.update(count=each["count"] + 1), window=1)
    assert shared == {"count": 5}


@pytest.mark.anyio
@pytest.mark.parametrize("container", [{"n": 0}, [0], SimpleNamespace(n=0)])
async def test_a_container_that_is_changed_and_yielded_again_is_refused(collect, container):
    def refill(count):
        for number in range(count):
            parts = getattr(container, "__dict__", container)
            parts[0 if isinstance(parts, list) else "n"] = number
            yield container

    async def refill_later():
        for each in refill(3):
            yield each

    for job in ((refill(3),), (refill_later(),), ([3], tl.flat_map(refill))):
        with pytest.raises(tl.InputError, match="yield a new one each time"):
            await collect(*job)
    assert await collect(itertools.repeat(container, 3)) == [container] * 3
