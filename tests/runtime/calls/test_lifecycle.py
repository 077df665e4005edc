"""The table of a call's states: calls take every transition in it, and no other."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

import timelane as tl
from helpers.waiting import closed_fence
from timelane.kernels import evaluator
from timelane.queues.lifecycle import NEW, TRANSITIONS, State
from timelane.queues.operation import Operation
from timelane.runtime.calls import transfers
from timelane.runtime.calls.call import Call

PAGE = Path(__file__).parents[3] / "docs" / "architecture.md"
X = np.ones(1 << 17, np.float32)


def test_calls_walk_exactly_the_table(make_device, monkeypatch, gate):
    walked, slot, held = set(), Operation.state, set()

    def enter(call, state):
        if state is not NEW:
            walked.add((slot.__get__(call), state))
        slot.__set__(call, state)

    def holding(name, function):
        return lambda *args: (name in held and gate(), function(*args))[1]

    monkeypatch.setattr(Call, "state", property(slot.__get__, enter), raising=False)
    monkeypatch.setattr(evaluator, "_evaluate", holding("kernel", evaluator._evaluate))
    monkeypatch.setattr(transfers, "convert_into", holding("copy", transfers.convert_into))
    device = make_device("reference", memory_limit=3 * X.nbytes)
    module, queue = tl.compile(np.sum, tl.Spec("n"), device=device), device.queue()
    wide = queue.call(X.astype, "float64")

    module(X), module(wide)
    module.submit(X, wait=closed_fence()).cancel()
    with suppress(tl.InputError):
        module(np.full(len(X), 1e300))
    buffer, _ = queue.alloca(3 * X.nbytes)
    with suppress(TimeoutError):
        module(X, timeout=0.01)
    queue.dealloca(buffer)
    held.update(["kernel", "copy"])
    for count, given in enumerate((X, wide), 1):
        with module.submit(given):
            gate.entered(count).wait_blocking()
    gate.open()
    module.close().wait_blocking()
    assert walked == {(old, new) for old, news in TRANSITIONS.items() for new in news}


def test_the_docs_show_the_table():
    rows = re.findall(r"^\| `([A-Z]+)` \| (.*?) \| (.*?) \|$", PAGE.read_text(), re.MULTILINE)
    shown = {State[name]: (text, re.findall("[A-Z]+", nexts)) for name, text, nexts in rows}
    assert shown == {s: (s.value, [n.name for n in nexts]) for s, nexts in TRANSITIONS.items()}
