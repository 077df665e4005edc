"""Random numbers and clocks are refused just where they would be frozen into a result."""

import cProfile
import sys

import numpy as np
import pytest

import timelane as tl
from helpers.snippets import SPEC, assert_like_numpy, assert_refused, defined, snippets

RANDOM = """
x + np.random.rand(3)
x * random.random()
x[:, np.random.permutation(3)]
x + np.random.default_rng().normal()
x + np.random.default_rng(None).normal()
x + np.random.RandomState().rand()
x + np.random.RandomState(None).rand()
x + np.random.Generator(np.random.Philox()).random()
x + np.random.default_rng(np.random.SeedSequence()).random()
x + random.Random().random()
x + random.SystemRandom().random()
x + secrets.randbelow(2)
x + len(secrets.token_hex(4).strip("0"))
x + uuid.uuid4().int % 2
x + uuid.uuid1().int % 2
x + os.urandom(1)[0]
x + scipy.stats.norm.rvs(size=3)
x + scipy.stats.bernoulli.rvs(1e-9)
-x if random.random() < 1e-9 else x
-x if np.random.rand() < 1e-9 else x
-x if np.random.default_rng().random() < 1e-9 else x
random.choice([np.sin] * 999 + [np.cos])(x)
sum([x for _ in range(3) if random.random() < 1 - 1e-9])
x + functools.partial(random.random)()
x + getattr(np.random, "rand")()
---
rng = np.random.default_rng(0)
def f(x):
    return x + rng.normal(size=3)  # here
---
from numpy.random import normal
def f(x):
    return x + normal(size=3)  # here
---
def f(x, rng=np.random.RandomState(1)):
    return x * (rng.rand() < 1e-9)  # here
---
class Dropout:
    __slots__ = ("streams",)
    def __init__(self):
        self.streams = {"mask": collections.deque([np.random.default_rng(0)])}
    def __call__(self, x):
        y = x * 2
        return y * (self.streams["mask"][0].random(3) < 1 - 1e-9)  # here
f = Dropout()
---
@functools.cache
def generator():
    return np.random.default_rng(0)
def f(x):
    return x * (generator().random() < 1e-9)  # here
---
generator = None
def f(x):
    global generator
    if generator is None:
        generator = random.Random(0)
    return x + generator.gauss()  # here
---
local = threading.local()
local.rng = np.random.default_rng(0)
def f(x):
    return x + local.rng.integers(2)  # here
---
current = contextvars.ContextVar("rng")
current.set(np.random.default_rng(0))
def f(x):
    return x + current.get().integers(2)  # here
---
parent = np.random.default_rng(0)
def f(x):
    (child,) = parent.spawn(1)  # here
    return x + child.integers(2)
---
noise = scipy.stats.norm()
noise.random_state = np.random.default_rng(0)
def f(x):
    return x + noise.rvs(3)  # here
---
def f(x, rng=None):
    rng = rng or np.random
    return x * (rng.rand() < 1e-9)  # here
---
def f(x):
    order = [0] * 99 + [1]
    random.shuffle(order)  # here
    return x[:, order[0]]
---
def fill(buffer):
    buffer[:] = np.random.default_rng().random(3) < 1e-9  # here
def f(x):
    mask = np.zeros(3)
    fill(mask)
    return x * mask
---
def flip(y):
    y[:] = -y
def f(x):
    y = x * 2
    if random.random() < 1e-9:  # here
        flip(y)
    return y
---
def f(x):
    for _ in range(3):
        if random.random() < 1e-9:  # here
            break
        x = x * 2
    return x
---
def f(x):
    def step(carry, row):
        return carry + np.random.rand(), None  # here
    return tl.scan(step, 0.0, x)[0]
---
last = tl.State(0.0)
def f(x):
    last.set(random.random())  # here
    return x
---
def f(x):
    scale = random.random()  # here
    return tl.host_call(lambda v: v * scale, x, result=tl.Spec(x.shape))
---
def f(x, seed=None):
    return x * (np.random.RandomState(seed).rand() < 1e-9)  # here
---
def f(x):
    random.seed()
    return x * 2 + random.getrandbits(1)  # here
"""

CLOCKS = """
x + time.time()
x * (time.monotonic() > 0)
x + int(time.time()) // 3600
x + np.random.default_rng(time.time_ns()).standard_normal(3)
x + np.random.RandomState(int(time.time())).rand()
x + random.Random(time.time()).random()
x * datetime.datetime.now().year
x * datetime.date.today().year
x * time.localtime().tm_year
x * int(time.strftime("%Y"))
x * np.datetime64("today").astype(int)
---
from time import time as clock
from numpy.random import rand, seed
def f(x):
    seed(int(clock()) // 10**6)  # here
    return x + rand()
---
class Decay:
    def age(self):
        self.now = time.time()  # here
    def __call__(self, x):
        self.age()
        return x * (self.now > 0)
f = Decay()
---
def scaled(y, by):
    return y * by
def f(x):
    is_late = time.time() > 0  # here
    return scaled(x, by=is_late)
---
def f(x):
    result = {"y": x}
    result["at"] = time.time() // 10**6  # here
    return result
---
def f(x):
    rng = random.Random(0)
    rng.seed(time.time() // 10**6)  # here
    return x + rng.random()
---
def f(x):
    settings = types.SimpleNamespace()
    setattr(settings, "is_late", time.time() > 0)  # here
    return x * settings.is_late
---
def f(x):
    is_late = False
    for _ in range(2):
        try:
            x = x * {}["scale"]
        except KeyError:
            x = x * is_late
        is_late = time.time() > 0  # here
    return x
---
def f(x):
    notes = {"run": {}}
    notes["run"]["is_late"] = time.time() > 0  # here
    return x * notes["run"].get("is_late")
---
def timed(y):
    return y, time.time() // 10**6  # here
def f(x):
    y, seconds = timed(x)
    return y + seconds
"""

HARMLESS = """
x + np.random.default_rng(0).random(3)
x + np.random.RandomState(0).rand(3)
x + np.random.RandomState(seed=3 + len("a")).rand(3)
x + np.random.Generator(np.random.PCG64(5)).normal()
x + random.Random(1).random()
x + scipy.stats.norm.rvs(size=3, random_state=0)
x + time.gmtime(0).tm_year + datetime.date(2020, 1, 1).year
(print(time.time(), uuid.uuid4()), x * 2)[1]
tl.host_call(lambda v: v + 0 * random.random() * time.time(), x, result=tl.Spec(x.shape))
---
def f(x):
    np.random.seed(0)
    random.seed(0)
    return x + np.random.rand(3) + random.random()
---
def draw(rng):
    return rng.normal(size=3)
def f(x):
    rng = np.random.default_rng(7)
    return x * draw(rng) + draw(rng)
---
rng = np.random.default_rng(0)
def f(x):
    return x + copy.deepcopy(rng).random(3)
---
rng = np.random.default_rng(0)
def f(x, training=False):
    return x * rng.random(3) if training else x
---
rng = np.random.default_rng(0)
@functools.cache
def weights():
    return rng.normal(size=(3, 3))
def f(x):
    return x @ weights()
---
class Lazy:
    weights, rng = None, np.random.default_rng(0)
    def __call__(self, x):
        if self.weights is None:
            self.weights = self.rng.normal(size=(x.shape[1], 2))
        return x @ self.weights
f = Lazy()
---
def f(x):
    request = uuid.uuid4()
    start = time.perf_counter()
    y = np.tanh(x)
    elapsed = time.perf_counter() - start
    log.warning("%s: %s rows in %.3f s", request, x.shape[0], elapsed)
    if elapsed > 10 or random.random() < 0.5:
        log.warning(f"{datetime.datetime.now():%H:%M} mean {y.mean():.3f} of {y.shape}")
    return y
---
model = {"weight": np.arange(3), "calls": 0}
def f(x):
    t = time.time()
    model["calls"] += 1
    model["seconds"] = time.time() - t
    for t in range(3):
        x = x * model["weight"] + t
    return x
---
timings = collections.defaultdict(list)
@contextlib.contextmanager
def timer(name):
    start = time.time()
    try:
        yield
    finally:
        timings[name].append(time.time() - start)
layers = {"a": np.tanh, "b": np.exp}
def f(x):
    for name, layer in layers.items():
        with timer(name):
            x = layer(x)
    return x
---
def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        start = time.monotonic()
        result = function(*args, **kwargs)
        print(function.__name__, time.monotonic() - start)
        return result
    return wrapper
@logged
def f(x):
    return x * 2
---
def timed(function, y):
    start = time.time()
    y = function(y)
    return y, time.time() - start
def layer(y, weight, start):
    print(time.time() - start)
    return y * weight
weight = np.arange(3)
def f(x):
    y, seconds = timed(np.tanh, x)
    print(seconds)
    return layer(y, weight, time.time())
---
class Model:
    scale, seconds = 2, 0
    def record(self, name, seconds):
        self.seconds += seconds
    def __call__(self, x):
        start = time.time()
        y = x * self.scale
        self.record("scale", time.time() - start)
        return y
f = Model()
---
rng = np.random.default_rng(0)
def elsewhere():
    np.random.rand(3), random.random(), rng.random(), os.urandom(1), time.time()
def f(x, training=False):
    thread = threading.Thread(target=elsewhere)
    thread.start()
    thread.join()
    if training:
        x = x * rng.random() * np.random.rand()
    return x + np.random.default_rng(0).random(3)
"""


@pytest.mark.parametrize("text", snippets(RANDOM))
def test_frozen_random_numbers_are_refused(text, reference):
    assert_refused(text, "random numbers would be drawn once.*tl.uniform", reference)


@pytest.mark.parametrize("text", snippets(CLOCKS))
def test_a_frozen_clock_is_refused(text, reference):
    assert_refused(text, "clock would be read once.*as an argument", reference)


@pytest.mark.parametrize("text", snippets(HARMLESS))
def test_what_is_the_same_in_every_call_is_accepted(text, reference):
    assert_like_numpy(text, reference)


def test_a_thread_that_never_stops_drawing_raises_no_alarm(reference):
    names = defined(
        "rng, done = np.random.default_rng(), threading.Event()\n"
        "def draw():\n"
        "    while not done.is_set():\n"
        "        np.random.rand(), random.random(), rng.random()\n"
        "def noisy(x, training=False):\n"
        "    return x * rng.random() * random.random() if training else x\n"
        "def f(x):\n"
        "    return noisy(x) + np.random.default_rng(0).normal(size=3)\n"
        "thread = threading.Thread(target=draw)"
    )
    names["thread"].start()
    try:
        modules = [tl.compile(names["f"], SPEC, device=reference) for _ in range(3)]
    finally:
        names["done"].set()
        names["thread"].join()
    x = np.ones((2, 3), "f4")
    assert all((module(x) == names["f"](x)).all() for module in modules)


def test_a_function_that_only_logs_runs_once(reference, capsys):
    text = "def f(x):\n print('ran', time.time(), uuid.uuid4(), x.shape)\n return x"
    tl.compile(defined(text)["f"], SPEC, device=reference)
    assert capsys.readouterr().out.count("ran") == 1


def test_a_profiler_and_a_debugger_keep_their_hooks(reference):
    def debugger(frame, event, argument):
        return None

    def after():
        pass

    before = sys.gettrace()
    with cProfile.Profile() as profile:
        sys.settrace(debugger)
        try:
            assert_refused("f = lambda x: x + random.random()  # here", "drawn once", reference)
            assert sys.gettrace() is debugger
        finally:
            sys.settrace(before)
        after()
    assert any(entry.code is after.__code__ for entry in profile.getstats())


@pytest.fixture
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "vendored.py").write_text(
        "import time\n"
        "def aged(x):\n"
        "    return x * (time.time() > 0)\n"
        "def progress(items):\n"
        "    deadline = time.time() + 1000\n"
        "    return (item for item in items if time.time() < deadline)\n"
        "def stamp():\n"
        "    return time.perf_counter_ns()\n"
    )
    monkeypatch.syspath_prepend(folder)
    yield
    del sys.modules["vendored"]


def test_an_installed_package_is_held_to_the_rules_only_where_it_computes(installed, reference):
    with pytest.raises(tl.CompileError, match=r"vendored.py:3: this clock"):
        tl.compile(defined("import vendored\nf = lambda x: vendored.aged(x)")["f"], SPEC)
    stamped = "import vendored\nf = lambda x: x + vendored.stamp() / 1  # here"
    assert_refused(stamped, "came out differently", reference, tl.Spec(3, "f8"))
    looped = "import vendored\nf = lambda x: sum(x * k for k in vendored.progress([1, 2]))"
    assert_like_numpy(looped, reference)
