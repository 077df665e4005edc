"""Loads and calls mutated .tlm files, under caps on time and memory.

`python -m helpers.mutations KIND START STOP`, in tests/, tries those seeds on that kind of device.
Most mutations get a new checksum, so that they reach the parser, the verifier and the kernels.
"""

import faulthandler
import functools
import json
import random
import re
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import timelane as tl
from helpers import saved
from timelane.runtime.format.container import write_container

SECONDS, MEMORY = 60, 8 << 30
NUMBERS = (0, 1, 2, 3, -1, 5, 64, 1000, 2**20, 2**31, 2**40, 2**62 - 1, 2**63, 10**30)
ODD = (None, True, 1.5, "", "F32", [], {}, [0], [[1]], *NUMBERS)
_TOKEN = re.compile(r'"[^"\n]*"|[%@]?[A-Za-z_][\w.]*|%\d+|\d+(?:\.\d*)?')


def mutate_bytes(data, choices):
    data = bytearray(data)
    at = choices.randrange(choices.choice([16, 400, len(data)]))
    match choices.randrange(4):
        case 0:
            data[at] ^= 1 << choices.randrange(8)
        case 1:
            del data[at:]
        case 2:
            del data[at : at + choices.randint(1, 9)]
        case 3:
            data[at:at] = choices.randbytes(choices.randint(1, 9))
    return bytes(data)


def mutate_header(data, choices):
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    label = json.loads(header["__metadata__"]["timelane"])
    metadata, parent = header["__metadata__"], choices.choice([header, header, label])
    while True:
        key = choices.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not isinstance(parent[key], dict | list) or not parent[key] or choices.random() < 0.2:
            break
        parent = parent[key]
    if choices.random() < 0.2:
        del parent[key]
    else:
        parent[key] = choices.choice(ODD)
    if parent is label:
        metadata["timelane"] = json.dumps(label)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + length :]


def _kind(token):
    if token[0].isdigit():
        return "number"
    return "type" if re.fullmatch(r"[fiu]\d+|bool", token) else re.match(r'[%@"]?', token)[0]


def mutate_text(text, choices):
    lines = text.split("\n")
    at = choices.randrange(len(lines))
    roll = choices.random()
    if roll < 0.06:
        del lines[at]
    elif roll < 0.12:
        lines = [line for line in lines if "require(" not in line or choices.random() < 0.5]
    elif roll < 0.18:
        lines.insert(at + choices.randint(-3, 3), lines.pop(at))
    elif tokens := list(_TOKEN.finditer(lines[at].partition(" loc(")[0])):
        token = choices.choice(tokens)
        alike = [other for other in _TOKEN.findall(text) if _kind(other) == _kind(token[0])]
        new = choices.choice(alike)
        if _kind(token[0]) == "number" or token[0] == "rows":
            sizes = ["rows", "rows - 1", "2*rows", "rows*rows", "div(rows, 2)", "9 - rows"]
            new = str(choices.choice([*NUMBERS, *sizes]))
        lines[at] = lines[at][: token.start()] + new + lines[at][token.end() :]
        if roll < 0.6:
            # One change alone rarely verifies, so make the same one wherever its context recurs.
            before = re.search(r"[^%(<=:]*$", token.string[: token.start()])[0]
            old = re.compile(re.escape(before + token[0]) + r"(?![\w.])")
            lines = [old.sub(lambda _: before + new, line) for line in lines]
    return "\n".join(lines)


@functools.cache
def _pieces():
    """The file's arrays, and for each public function a program of it alone."""
    arrays = load_file(saved.VERSION1)
    head, *functions = arrays["program"].tobytes().decode().split("\n\n")
    private = [each for each in functions if each.startswith("private")]
    return arrays, [
        "\n\n".join([head, each, *(private if " call(" in each else ())])
        for each in functions
        if each not in private
    ]


def write_mutant(path, seed):
    choices = random.Random(seed)
    if seed % 8 < 2:
        mutate = mutate_header if seed % 8 else mutate_bytes
        path.write_bytes(mutate(saved.VERSION1.read_bytes(), choices))
        return
    arrays, texts = _pieces()
    arrays, text = dict(arrays), choices.choice(texts)
    for _ in range(choices.choice([1, 1, 2])):
        text = mutate_text(text, choices)
    if choices.random() < 0.1:
        name = choices.choice(sorted(arrays.keys() - {"program"}))
        arrays[name] = array = arrays[name].copy()
        array.reshape(-1).view("u1")[choices.randrange(array.nbytes)] = choices.randrange(256)
    write_container(path, arrays | {"program": np.frombuffer(text.encode(), "u1")})


def outcome(path, kind):
    with tl.Device(kind, lanes=1, memory_limit=64 << 20) as device:
        try:
            module = tl.compile(path, device=device)
        except tl.Error as error:
            if str(error).startswith("cannot compile"):
                raise  # The verifier let through what a later step could not take.
            return "refused"
        result = "ran"
        for name, entry in module.loaded.compiled.entries.items():
            specs = entry.signature.inputs.values()
            for rows in (3, 0, 1):
                shapes = [[rows if isinstance(n, str) else n for n in s.shape] for s in specs]
                if any(np.prod([max(n, 1) for n in shape], dtype=float) > 1e6 for shape in shapes):
                    continue
                args = [np.ones(shape, s.dtype) for shape, s in zip(shapes, specs, strict=True)]
                try:
                    module(*args, function=name, timeout=2)
                except (tl.Error, TimeoutError):  # A mutated loop may well never end.
                    result = "loaded, and a call failed"
        return result


def main(kind, start, stop):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    warnings.simplefilter("ignore", RuntimeWarning)
    faulthandler.enable()
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mutant.tlm")
        for seed in range(int(start), int(stop)):
            print(seed, end=" ", file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            write_mutant(path, seed)
            try:
                tally[outcome(path, kind)] += 1
            except Exception:
                tally["faults"] += 1
                print(f"\nseed {seed}: {traceback.format_exc(-3)}", file=sys.stderr)
    print(json.dumps(tally))


if __name__ == "__main__":
    main(*sys.argv[1:])
