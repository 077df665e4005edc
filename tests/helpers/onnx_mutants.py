"""Loads and runs damaged ONNX models: `python -m helpers.onnx_mutants DEVICE FIRST_SEED COUNT`.

It is a process of its own, with a cap on memory and on the processor time of each model. It prints
each seed before trying it, so that a crash can be traced, and ends with the count of each outcome.
"""

import contextlib
import faulthandler
import json
import random
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

import timelane as tl
from helpers.node_cases import as_array, eligible_cases
from timelane.frontends.onnx_import.reading import parse_model

MAX_BYTES = 6 << 30
MAX_SECONDS = 30
EDGES = (0, 1, -1, 2, 3, -2, 5, 7, 64, 1000, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(item)


def _change_a_field(model, chance):
    messages = list(_messages(model))
    places = [(message, *pair) for message in messages for pair in message.ListFields()]
    message, field, value = chance.choice(places)
    if isinstance(message, onnx.TensorProto) and field.name == "raw_data":
        array = numpy_helper.to_array(message).copy()
        array.flat[chance.randrange(array.size)] = np.array(chance.choice(EDGES)).astype(
            array.dtype
        )
        message.raw_data = array.tobytes()
        return
    others = [other for _, same, other in places if same.name == field.name]
    if isinstance(value, int | float):
        setattr(message, field.name, chance.choice(EDGES))
    elif isinstance(value, str | bytes):
        names = [schema.name for schema in onnx.defs.get_all_schemas()]
        setattr(
            message, field.name, chance.choice(sorted(names) if field.name == "op_type" else others)
        )
    elif hasattr(value, "ListFields"):
        message.ClearField(field.name)
    elif chance.random() < 0.3:
        del value[chance.randrange(len(value))]
    elif chance.random() < 0.3 or field.type == field.TYPE_MESSAGE:
        value.append(chance.choice(value))
    else:
        choices = chance.choice(others) if field.type == field.TYPE_STRING else EDGES
        value[chance.randrange(len(value))] = chance.choice(choices)


def mutant(chance):
    """A node case with some inputs made constant, some sizes left open, and some damage."""
    case = chance.choice(eligible_cases())
    model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    for info, item in zip(model.graph.input, case.data_sets[0][0], strict=True):
        feeds[info.name] = as_array(item)
        if info.name in ("axes", "axis") or chance.random() < 0.4:
            model.graph.initializer.append(numpy_helper.from_array(feeds[info.name], info.name))
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if chance.random() < 0.2:
                dim.dim_param = f"{info.name}{axis}"
    if chance.random() < 0.2:
        data = bytearray(model.SerializeToString())
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        return bytes(data), feeds
    for _ in range(chance.randint(1, 2)):
        # Protobuf refuses a value that does not fit the field, which leaves the model as it was.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            _change_a_field(model, chance)
    return model.SerializeToString(), feeds


def _input(spec, example, chance):
    example = np.ones(1) if example is None or not example.size else example
    sizes = [
        size if isinstance(size, int) else chance.choice([*example.shape[at : at + 1] * 6, 0, 1, 9])
        for at, size in enumerate(spec.shape)
    ]
    if np.prod(sizes, dtype=float) > 1e6:
        raise tl.InputError("too large to try")
    array = np.resize(example, sizes).astype(spec.dtype)
    if array.size and chance.random() < 0.2:
        array.flat[chance.randrange(array.size)] = np.array(chance.choice(EDGES)).astype(spec.dtype)
    return array


def attempt(seed, device):
    chance = random.Random(seed)
    data, feeds = mutant(chance)
    stage = "refused"
    try:
        module = tl.compile(parse_model(data, "the mutant"), device=device)
        stage = "loaded"
        inputs = {
            name: _input(spec, feeds.get(name), chance) for name, spec in module.inputs.items()
        }
        module(inputs, timeout=2)
        return "ran"
    except (tl.Error, TimeoutError):
        return stage
    except Exception:
        traceback.print_exc(file=sys.stdout)
        return "failed"


def main(kind, first, count):
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    outcomes, device = Counter(), tl.Device(kind, lanes=2, memory_limit=256 << 20)
    eligible_cases()
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        outcomes[attempt(seed, device)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
