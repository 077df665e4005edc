"""The reader of long JSON beside Python's own parser, with pieces small enough to cut anywhere."""

import json
import random

import numpy as np
import pytest

from timelane import InputError
from timelane.serving import Limits, json_reader, tensors
from timelane.serving.json_reader import LongJsonReader, UnreadArray
from timelane.serving.refusals import Refusal

pytestmark = pytest.mark.anyio

STRINGS = ["", "a", 'q"', "\\", '\\"', "],[", "{:}", "é駅🙂", "\n\0", "a," * 30]
SCALARS = [0, -17, 1.5, 1e-30, 10**20, True, False, None, float("inf"), *STRINGS]


@pytest.fixture(params=[24, 300])
def small_pieces(request, monkeypatch):
    monkeypatch.setattr(json_reader, "FIRST_SCAN_BYTES", 3)
    monkeypatch.setattr(json_reader, "PIECE_BYTES", request.param)


async def read(text, unread=None, on_many_values=None, **limits):
    async def nothing():
        pass

    body = bytearray(text.encode() + b'"binary data follows')
    end = len(text.encode())
    return await LongJsonReader(
        body, end, Limits(**limits), unread, on_many_values or nothing
    ).read()


def random_value(draw, depth):
    if depth == 0 or draw.random() < 0.3:
        return draw.choice(SCALARS)
    items = [random_value(draw, depth - 1) for _ in range(draw.choice([0, 1, 1, 2, 4]))]
    return items if draw.random() < 0.5 else {draw.choice(STRINGS): item for item in items}


def written(value, draw):
    return json.dumps(value, indent=draw.choice([None, 1]), ensure_ascii=draw.random() < 0.5)


def damaged(text, draw):
    at = draw.randrange(len(text))
    return text[:at] + draw.choice(["", *',[]{}":\\ 1']) + text[at + draw.choice([0, 1]) :]


def pythons(text):
    """What Python makes of it. It alone takes half of a surrogate pair."""
    try:
        json.dumps(json.loads(text, object_pairs_hook=list), ensure_ascii=False).encode()
        return json.loads(text)
    except ValueError:
        return Refusal


async def test_it_agrees_with_python_on_what_is_valid_and_what_that_means(small_pieces):
    draw = random.Random(0)
    for _ in range(400):
        whole = written(random_value(draw, draw.choice([3, 11])), draw)
        for text in (whole, damaged(whole, draw), damaged(whole, draw)):
            if (expected := pythons(text)) is Refusal:
                with pytest.raises(Refusal, match="not valid JSON"):
                    await read(text)
            else:
                assert await read(f"\ufeff{text}") == expected, text


async def test_tensor_data_agrees_with_numpy(small_pieces):
    draw, outcomes = random.Random(0), set()
    for _ in range(400):
        shape = [draw.choice([1, 2, 3, 7]) for _ in range(draw.randint(1, 3))]
        kind, choices = draw.choice([(int, range(-99, 99)), (str, STRINGS), (bool, [False, True])])
        array = np.array(draw.choices(choices, k=np.prod(shape)), object)
        whole = written(array.reshape(draw.choice([shape, -1])).tolist(), draw)
        for text in (whole, damaged(whole, draw), damaged(whole, draw)):
            expected = np.array(pythons(text), object)
            is_valid = expected.shape in (tuple(shape), array.shape)
            is_valid = is_valid and set(map(type, expected.flat)) == {kind}
            try:
                data = (await read(f'{{"data":{text},"z":[]}}', ("data",)))["data"]
                if not isinstance(data, UnreadArray):
                    raise InputError("it is no array")
                dtype = np.dtype(object if kind is str else kind)
                found = (await tensors.from_json("x", data, shape, dtype)).tolist()
            except (Refusal, InputError):
                found = None
            assert found == (expected.reshape(shape).tolist() if is_valid else None), text
            outcomes.add(is_valid)
    assert outcomes == {False, True}


async def test_values_are_counted_exactly_and_before_they_are_made():
    calls = []

    async def on_many_values():
        calls.append(None)

    item, most = '{"a,[": [ ], "b": ["{"]}', Limits().max_values  # That is four values.
    items = [item] * ((most - 1) // 4) + ["0"] * ((most - 1) % 4)
    assert len(await read(f"[{','.join(items)}]", None, on_many_values)) == len(items)
    assert len(calls) == 1
    with pytest.raises(Refusal, match=f"limit of {most} values"):
        await read(f"[0,{','.join(items)}]")


@pytest.mark.parametrize("unread", [None, ()])
async def test_limits_on_depth_and_on_one_string(unread):
    with pytest.raises(Refusal, match="nested more than 64 deep"):
        await read("[" * 99_000, unread)
    with pytest.raises(Refusal, match="string in the JSON is over the limit"):
        await read(json.dumps(["a" * (5 << 20), ""]), unread)


async def test_the_limit_on_keys():
    with pytest.raises(Refusal, match="10000 keys"):
        await read(json.dumps(dict.fromkeys(range(10_001))))
