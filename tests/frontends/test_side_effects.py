"""A write that a module would lose is refused, and one that it need not keep is not."""

import numpy as np
import pytest

import timelane as tl
from helpers.snippets import SPEC, assert_like_numpy, assert_refused, defined, snippets

TO_AN_ARGUMENT = """
def f(x):
    x += 1  # here
---
def f(x):
    total = x.sum()
    x -= 1  # here
    return total
---
def f(x):
    x *= 2
    total = x.sum()
    x[0] = 0  # here
    return total
---
def f(x):
    first, rest = x[:, 0], x[:, 1:]
    first += 1  # here
    return rest
---
def f(x):
    x[1] -= 1  # here
    x[0] += 1
    return x[0] + x[2:].sum()
---
def f(x):
    total, column = x.sum(), x.T[1]
    column.fill(0)  # here
    return total
---
def f(x):
    total, flat = x.sum(), x.reshape(-1)
    flat[0] = 1  # here
    return total
---
def f(x):
    top = x.max()
    np.clip(x, 0, 1)
    np.negative(x, out=x)  # here
    log.warning("%s", x.sum())
    return top
---
def f(x):
    top = x.max()
    np.add.at(x, [0], 1)  # here
    return top
---
def f(x):
    top = x.max()
    tl.asarray(x).sort()  # here
    return top
"""

OUTSIDE = """
total = np.zeros(3, "f4")
def f(x):
    global total
    total += x.sum(0)  # here
    return x
---
last = np.zeros(3, "f4")
def f(x):
    last[:] = x[0]  # here
    return x
---
total = np.zeros(3, "f4")
def f(x):
    held = tl.asarray(total)
    held += x.sum(0)  # here
    return held
---
total = np.zeros((2, 3), "f4")
def f(x):
    tl.asarray(total[1])[0] = x[0, 0]  # here
    return x
---
def make():
    counts = np.zeros(3)
    def f(x):
        rest = counts[1:]
        rest += 1  # here
        return x * (counts < 1000)
    return f
f = make()
---
flags = np.zeros(3)
def f(x):
    flags[0] = 1  # here
    return x
---
counts = np.zeros(3)
def f(x):
    np.add.at(counts, [0], 1)  # here
    return x
---
class Norm:
    mean = np.zeros(3, "f4")
    def __call__(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)  # here
        return x - self.mean
f = Norm()
---
class Recorder:
    def __call__(self, x):
        self.x = x  # here
        return x * 2
f = Recorder()
---
class Scaler:
    def __call__(self, x):
        self.mean = x.mean(0)  # here
        return x - np.mean(x) - (x + 1).mean(0)
f = Scaler()
---
class Lazy:
    counts = None
    def __call__(self, x):
        x = x * np.arange(x.shape[0])[:, None]
        if self.counts is None:
            self.counts = np.zeros(3)
        self.counts += 1  # here
        return x * (self.counts > 1000)
f = Lazy()
---
class Meter:
    __slots__ = ("rows",)
    def __init__(self):
        self.rows = 0
    def __call__(self, x):
        self.rows += x.shape[0]  # here
        return x
f = Meter()
---
state = types.SimpleNamespace(first=None)
def f(x):
    if state.first is None:
        state.first = x[0]  # here
    return x - state.first
---
history = []
def f(x):
    history.append(x.sum())  # here
    return x
---
window = collections.deque(maxlen=3)
def f(x):
    window.append(x[0])  # here
    return sum(window)
---
stats = {}
def f(x):
    stats["top"] = {"value": x.max()}  # here
    return x
---
best = 0
def f(x):
    global best
    best = np.maximum(best, x.max())  # here
    return best
---
def make():
    previous = 0
    def f(x):
        nonlocal previous
        change = x.sum() - previous
        previous = x.sum()  # here
        return change
    return f
f = make()
---
class Schedule:
    step = 0
    def __call__(self, x):
        self.step += 1  # here
        return x * 0.1 ** (self.step // 1000)
f = Schedule()
---
state = {"schedule": {"step": 0}, "step": 0}
def f(x):
    state["schedule"]["step"] += 1  # here
    return x * (state["schedule"]["step"] > 1000)
---
def f(x, seen=[]):
    seen.append(None)  # here
    return x * (len(seen) > 1000)
---
steps = itertools.count()
def f(x):
    return x * (next(steps) > 1000)  # here
---
def rates():
    while True:
        yield 0.1
schedule = rates()
def f(x):
    return x * next(schedule)  # here
"""

IN_A_BODY = """
def f(x):
    rng = np.random.default_rng(0)
    return tl.scan(lambda carry, row: (carry, row + rng.random(3)), 0, x)[1]  # here
---
def f(x):
    np.random.seed(0)
    return tl.scan(lambda carry, row: (carry, row + np.random.rand(3)), 0, x)[1]  # here
---
def f(x):
    at = 0
    def step(carry, row):
        nonlocal at
        at += 1
        return carry, row * at
    return tl.scan(step, 0, x)[1]  # here
---
def f(x):
    scale = np.ones(3)
    def halve():
        scale[:] = 0.5
    tl.cond(x.sum() > 0, halve, lambda: None)  # here
    return x * scale
---
class Counter:
    def step(self, total):
        self.steps += 1
        return total * 2 + 1
    def __call__(self, x):
        self.steps = 0
        tl.while_loop(lambda total: total < 100, self.step, abs(x).sum())  # here
        return x * self.steps
f = Counter()
"""

ALIASED = """
def f(x):
    plain = np.zeros(3)
    tl.asarray(plain)[0] = x[0, 0]
    return plain * 2  # here
---
def f(x):
    plain = np.zeros(3)
    traced = tl.asarray(plain)
    plain[0] = 1
    return x + traced  # here
"""

HARMLESS = """
def f(x):
    x -= x.mean(0)
    x[x < 0] = 0
    return x.sum(1)
---
def f(x):
    x[-1] = 0
    return x[0]
---
@functools.cache
def scale(rows):
    return np.ones(3)
halves = {}
def f(x):
    if x.shape not in halves:
        halves[x.shape] = x.shape[0] // 2
    return x[: halves[x.shape]] * scale(x.shape[0])
---
def f(x):
    row = x[0]
    row *= 2
    return row
---
def f(x):
    flat = x.reshape(-1)
    flat += 1
    return flat
---
def f(x):
    x += 1
    return tl.cond(x[0, 0] > 0, lambda: x.sum(), lambda: x.max())
---
def f(x):
    top = x.max()
    x = x.copy()
    x += 1
    return top
---
template = np.arange(3, dtype="f4")
def f(x):
    out = tl.asarray(template).copy()
    out[0] = x[0, 0]
    return out
---
def f(x):
    out = np.zeros(3, "f4")
    out = tl.asarray(out)
    out[0] = x[0, 0]
    return out
---
tables = {}
def f(x):
    width = x.shape[1]
    if width not in tables:
        tables[width] = np.cos(np.arange(width))
    return x * tables[width]
---
tables = {}
def f(x):
    rows = x.shape[0]
    if rows not in tables:
        tables[rows] = tl.arange(rows)[:, None]
    return x * tables[rows]
---
@functools.lru_cache(8)
def ramp(rows):
    return np.arange(rows)[:, None]
def f(x):
    return x * ramp(x.shape[0]) + ramp(x.shape[0])
---
@functools.cache
def mask():
    return np.eye(3)
def f(x):
    out = np.zeros(3)
    out[0] = x[0, 0]
    return out @ mask()
---
@dataclasses.dataclass(frozen=True)
class Window:
    @functools.cached_property
    def taps(self):
        return tl.asarray(np.hanning(5)[1:-1])
    def __call__(self, x):
        return x * self.taps
f = Window()
---
class Lazy:
    is_built, max = False, 0
    def __call__(self, x):
        x = x * np.arange(x.shape[0])[:, None]
        if not self.is_built:
            self.weights, self.is_built = [np.ones(3) * 2, np.zeros(3)], True
        self.mask = np.ones(3)
        self.max = max(self.max, time.time())
        return x * self.weights[0] * self.mask + x.max()
f = Lazy()
---
def add(y, offsets):
    offsets += 1
    return y + offsets
def f(x):
    offsets = np.zeros(3, "f4")
    for at in range(2):
        offsets[at] = 5
        x = tl.host_call(add, x, offsets, result=tl.Spec(x.shape))
    return x
---
table, filled = np.zeros(3), []
def f(x):
    if not filled:
        table[:] = [1, 2, 3]
        filled.append(True)
    return x * table
---
scratch = np.zeros(3)
def f(x):
    scratch[:] = 1
    scratch[0] += 1
    return x * scratch
---
class Layer:
    def __call__(self, x):
        self.mask = np.tril(np.ones((3, 3)))
        self.activation = lambda y: np.maximum(y, 0)
        self.hidden = x @ self.mask
        return self.activation(self.hidden)
f = Layer()
---
class Model:
    calls, shapes, scale = 0, [], 2
    def __call__(self, x):
        self.calls += 1
        self.shapes.append(x.shape)
        log.warning("call %d", self.calls)
        return x * self.scale
f = Model()
---
tables = {}
def table(name):
    if name not in tables:
        tables[name] = np.arange(3.0)
    return tables[name]
def f(x):
    seen = []
    def step(carry, row):
        seen.append("step")
        return carry, row * table("a")
    return tl.scan(step, 0, x)[1]
---
shared = {"scale": 2, "beats": 0}
def beat():
    shared["beats"] += 1
def f(x):
    thread = threading.Thread(target=beat)
    thread.start()
    thread.join()
    return x * shared["scale"]
---
def f(x):
    total = np.zeros((), "f4")
    alias = total = tl.asarray(total)
    total += x.sum()
    return alias
"""


@pytest.mark.parametrize("text", snippets(TO_AN_ARGUMENT))
def test_a_write_to_an_argument_that_reaches_no_result_is_refused(text, reference):
    assert_refused(text, "write to `x` reaches no result.*Return the array", reference)


def test_so_is_one_to_an_argument_with_no_axes(reference):
    assert_refused("def f(x):\n x += 1  # here\n return 0", "no result", reference, tl.Spec(()))


@pytest.mark.parametrize("text", snippets(OUTSIDE))
def test_a_write_to_something_outside_is_refused(text, reference):
    assert_refused(text, "tl.State", reference)


@pytest.mark.parametrize("text", snippets(IN_A_BODY))
def test_a_body_cannot_change_what_python_keeps(text, reference):
    assert_refused(text, "traced once.*Pass it in and return it", reference)


@pytest.mark.parametrize("text", snippets(ALIASED))
def test_a_plain_array_and_its_traced_form_cannot_drift_apart(text, reference):
    assert_refused(text, "the array that `tl.asarray` returned", reference)


@pytest.mark.parametrize("text", snippets(HARMLESS))
def test_a_write_that_loses_nothing_is_accepted(text, reference):
    assert_like_numpy(text, reference)


def test_a_host_call_cannot_close_over_a_variable_that_changes_later(reference):
    text = (
        "def f(x):\n"
        "    for k in (2, 3):\n"
        "        x = tl.host_call(lambda v: v * k, x, result=tl.Spec(x.shape))  # here\n"
        "    return x"
    )
    assert_refused(text, "would see `k` as the function leaves it.*as an argument", reference)


def test_a_refusal_leaves_no_traced_value_in_the_users_objects():
    names = defined(
        "state, history = types.SimpleNamespace(total=1), [0]\n"
        "def f(x):\n"
        "    state.total, state.last = state.total + x.sum(), x\n"
        "    history.append(x)\n"
        "    return state.total"
    )
    with pytest.raises(tl.CompileError):
        tl.compile(names["f"], SPEC)
    assert (vars(names["state"]), names["history"]) == ({"total": 1}, [0])


def test_a_write_that_reaches_only_state_is_kept(reference):
    total = tl.State(np.zeros(3, "f4"))

    def add(x):
        x += total.get()
        total.set(x)

    module = tl.compile({"add": (add, tl.Spec(3)), "read": (total.get, [])}, device=reference)
    for _ in range(2):
        module(np.ones(3, "f4"), function="add")
    assert module(function="read").tolist() == [2, 2, 2]
