"""Random NumPy programs, and a check of every device and pass against running them untraced.

    python tests/helpers/programs.py 10000      # that many programs; `FIRST STOP` for a range
    python tests/helpers/programs.py 100 --everything       # every check of each; see `checks_for`

Values are whole numbers of bounded size, so that every float operation is exact and results must
be equal, and branches cannot differ by rounding.

Every third program needs nothing from the host, and has more branches and loops, nested deeper. All
of those must run on the lanes, in one submission.
"""

import functools
import gc
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import timelane as tl
from timelane.kernels.cpu.passes import CPU_LOWERING
from timelane.runtime.calls.compiled import Compiled
from timelane.runtime.calls.instance import Instance
from timelane.runtime.loading import read_source
from timelane.scheduler.compile import passes, schedule
from timelane.scheduler.ir.parser import parse
from timelane.scheduler.ir.printer import to_text
from timelane.scheduler.ir.program import CONTROL, walk
from timelane.scheduler.options import LEVELS, Options
from timelane.testing import InjectedFailure, SimDevice

sys.path.append(str(Path(__file__).parents[1]))
from helpers.kinds import open_device

OPTIONAL = [each.name for each in passes(Options(), CPU_LOWERING) if each.optimises]
WIDTH = 5

# Matrices are (n, WIDTH) with n dynamic; vectors are (WIDTH,); k is a small integer.
EXPRESSIONS = {
    "m": [
        "{m} + {m}",
        "{m} - {v}",
        "np.maximum({m}, {v})",
        "tame({m} * {m})",
        "tame({m} @ W)",
        "tame({m} @ {m}.T @ {m})",
        "np.where({m} > {v}, {m}, -{m})",
        "{m}[::-1].copy()",
        "{m}[:, ::-1] + 1",
        "{m} - {m}.max(1, keepdims=True)",
        "tame(np.cumsum({m}, {axis}))",
        "np.sort({m}, {axis})",
        "np.concatenate([{m}[:, 2:], {m}[:, :2]], 1)",
        "np.pad({m}, ((1, 0), (0, 0)))[:-1].copy()",
        "{m}.reshape(-1)[::-1].reshape({m}.shape).copy()",
        "{m}[:, ORDER]",
        "{m} + tl.arange(x.shape[0]).astype(x.dtype)[:, None]",
        "np.clip({m}, -3, 4).astype(np.int32).astype(x.dtype)",
        "tl.host_call(np.negative, {m}, result=tl.Spec(x.shape, x.dtype))",
        "helper({m}, {v})",
        "tame({m} @ W + {v}) + tame({m} @ W.T)",
        "tl.host_call(np.add, {m}, {v}, result=tl.Spec(x.shape, x.dtype))",
    ],
    "v": [
        "tame({m}.sum(0))",
        "{v} + {v}",
        "tame({v} * {k}.astype(x.dtype))",
        "tame(W @ {v})",
        "tl.asarray(W)[{k} % WIDTH].copy()",
        "np.roll({v}, 2)",
        "tame(np.einsum('ij,ij->j', {m}, {m}))",
        "np.take({v}, np.argsort({v}, kind='stable'))",
        "row.get()",
        "tame({m}[{k} :].sum(0))",
        "tame({m}[{m}[:, 0] > 0].sum(0))",
        "tame(tl.cond({k} % 2 == 0, lambda: {m}[1:], lambda: {m}).sum(0))",
        "tame(x[: {k}].sum(0))",
        "table.get().max(0)",
        "table.get()[{k} % 4].copy()",
    ],
    "k": [
        "{v}.argmax()",
        "({m} > 0).sum() % 7",
        "({k} + {k}) % 11",
        "np.abs({v}[1]).astype(np.int64) % 5",
    ],
}
STATEMENTS = [
    "{m}[:, 1] = {m}[:, 3] + 1",
    "{m}[1:] = {m}[:-1]",
    "{m}[::2] += {v}",
    "{m}[{m} > 3] = 0",
    "{m}.T[2] = 7",
    "{v}[{k} % WIDTH] = 2",
    "{v}[1:4] = {v}[:3] * 2",
    "{m}[1:, {k} % WIDTH] = {m}[:-1, 0]",
    "{m}[:, 1:][:, ORDER[1:]] = 5",
    "held = table.get(); held[2, {k} % WIDTH] = {v}[0]; table.set(held)",
    "held = table.get(); held[:2][:, {k} % WIDTH] = {v}[:2]; table.set(held)",
    "held = table.get(); np.add.at(held, ({k} % 4, ORDER), 1); table.set(held)",
    "held = table.get(); held[: {k} % 4] = tame({v}); table.set(held)",
    "held = row.get(); row.set(table.get()[0]); table.set(held)",
    "held = table.get(); held[{k} % 4] += 1; table.set(held)",
    "row.set(tame({v}))",
    "held = table.get(); held[{k} % 4] = tame({v}); table.set(held)",
    "held = table.get(); held[1:3, 2] += 1; table.set(held)",
]
NEEDS_HOST = ("host_call", "helper", "{k} :]", "[: {k}", "> 0].sum", "lambda: {m}[1:]")
"""What marks the templates that have host calls, calls, or sizes that come from data."""


def stays_on_lanes(seed):
    return seed % 3 == 2


def tame(x):
    return np.clip(x, -9, 9)


def inner(m, v):
    return tl.cond(v[0] > 0, lambda: m + v, lambda: m - 1)


@functools.cache
def compiled_inner(*specs):
    return tl.compile(inner, *specs, device=SimDevice())


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.count = 0
        self.on_lanes = stays_on_lanes(seed)

    def choose(self, templates):
        barred = NEEDS_HOST if self.on_lanes else ()
        return self.random.choice([t for t in templates if not any(mark in t for mark in barred)])

    def name(self, kind):
        self.count += 1
        return f"{kind}{self.count}"

    def fill(self, template, names, own=None):
        """In a statement the first name is written to, so it must be one of the block's `own`."""
        first, *rest = template.split("{")
        for part in rest:
            kind, _, text = part.partition("}")
            pool = ["0", "1"] if kind == "axis" else names[kind]
            if own is not None and not first:
                pool = own[kind]
            first += self.random.choice(pool[-4:]) + text
        return first

    def block(self, names, own, depth, length):
        names = {kind: [*names[kind], *own[kind]] for kind in names}
        indent = "    " * (depth + 1)
        for _ in range(length):
            roll = self.random.random()
            if roll < (0.3 if self.on_lanes else 0.18) and depth < 2 + self.on_lanes:
                made = self.control(names, depth)
            elif roll < (0.5 if self.on_lanes else 0.42):
                self.lines.append(indent + self.fill(self.choose(STATEMENTS), names, own))
                continue
            else:
                kind = self.random.choice("mmvvk")
                made = {kind: self.name(kind)}
                text = self.fill(self.choose(EXPRESSIONS[kind]), names)
                self.lines.append(f"{indent}{made[kind]} = {text}")
            for kind, name in made.items():
                names[kind].append(name)
                own[kind].append(name)
        return names

    def body(self, head, unpack, names, depth, ending):
        """A nested function of a matrix, a vector and an integer. Returns its name."""
        indent, function = "    " * (depth + 1), self.name("f")
        own = {kind: [self.name(kind)] for kind in "mvk"}
        self.lines.append(f"{indent}def {function}({head}):")
        self.lines.append(f"{indent}    {unpack.format(', '.join(n for (n,) in own.values()))}")
        names = self.block(names, own, depth + 1, self.random.randint(0, 3))
        self.lines.append(indent + "    return " + self.fill(ending, names))
        return function

    def control(self, names, depth):
        made = {kind: self.name(kind) for kind in "mvk"}
        results, given = ", ".join(made.values()), self.fill("{m}, {v}, {k}", names)
        values = "tame({m}), tame({v}), " + self.random.choice(["{k}", "({k} + 1) % 7"])
        if self.random.random() < 0.3:  # What is passed on as it is has no memory of its own.
            values = "{m}, {v}, {k}"
        match self.random.choice(["cond", "while", "scan"]):
            case "cond":
                arms = [self.body("*a", "{} = a", names, depth, values) for _ in range(2)]
                test = self.fill("{k} % 2 == 0", names)
                line = f"{results} = tl.cond({test}, {arms[0]}, {arms[1]}, {given})"
            case "while":
                left = self.name("left")
                step = self.body("a", f"{left}, {{}} = a", names, depth, f"{left} - 1, {values}")
                trips = self.fill("{k} % 3", names)
                line = (
                    f"_, {results} = tl.while_loop(lambda a: a[0] > 0, {step}, ({trips}, {given}))"
                )
            case _:
                item = self.name("item")
                ending = f"({values}), {item} + {{v}}"
                # A loop of the VM copies rows of the input ahead, if their size varies.
                streams = self.random.random() < 0.3
                if streams:
                    ending = f"({values}), tame({item}.sum() + {{v}})"
                step = self.body(f"a, {item}", "{} = a", names, depth, ending)
                _, *rest = made.values()
                rows = "wide" if streams else self.fill("{m}", names)
                line = f"(_, {', '.join(rest)}), {made['m']} = tl.scan({step}, ({given}), {rows})"
        self.lines.append("    " * (depth + 1) + line)
        return made


def write_program(seed):
    writer = Writer(seed)
    writer.lines += ["def main(x, y, z, wide):", "    m0, v0, k0 = x.copy(), y.copy(), z + 0"]
    own = {"m": ["m0"], "v": ["v0"], "k": ["k0"]}
    names = writer.block({"m": ["x"], "v": ["y"], "k": []}, own, 0, writer.random.randint(2, 8))
    writer.lines.append(writer.fill("    return {m}, {v}, {k}, row.get(), table.get()", names))
    return "\n".join(writer.lines)


class Case:
    """One program, with a few calls of it in a row and what NumPy says that they give."""

    def __init__(self, seed):
        self.seed, self.text = seed, write_program(seed)
        generator = np.random.default_rng(seed)
        dtype = np.dtype(("float32", "float32", "float64", "int32")[seed % 4])

        def whole(*shape):
            return generator.integers(-3, 4, shape).astype(dtype)

        specs = [tl.Spec(("n", WIDTH), dtype), tl.Spec(WIDTH, dtype), tl.Spec((), "int64")]
        specs.append(tl.Spec(("n", "w"), dtype))
        self.names = {"np": np, "tl": tl, "WIDTH": WIDTH, "W": whole(WIDTH, WIDTH)}
        self.names |= {"ORDER": np.array([4, 0, 0, 2, 1]), "tame": lambda x: tame(x).astype(dtype)}
        self.names |= {"row": tl.State(whole(WIDTH)), "table": tl.State(whole(4, WIDTH))}
        exec(self.text, self.names)
        self.names["helper"] = compiled_inner(*specs[:2])
        self.source = read_source(self.names["main"], specs)
        self.names["helper"] = inner
        sizes = generator.permutation([0, 1, 3, 4 if "scan" in self.text else 19])[:3]
        self.calls = [
            (whole(n, WIDTH), whole(WIDTH), generator.integers(0, 9), whole(n, 3)) for n in sizes
        ]
        self.expected = []
        for call in self.calls.copy():
            before = {name: self.names[name].get() for name in ("row", "table")}
            try:
                self.expected.append(self.names["main"](*call))
            except tl.CompileError:
                # An untraced scan of no steps traces its body, which may then index a plain array.
                assert not len(call[0])
                del self.calls[len(self.expected)]
                for name, value in before.items():
                    self.names[name].set(value)

    def module(self, device, **options):
        return tl.Module(Instance(Compiled.of(self.source, device, Options(**options))))

    def check(self, module, device):
        pending = [module.submit(*call) for call in self.calls]
        for each, expected in zip(pending, self.expected, strict=True):
            same(each.result(60), expected)
        module.close().wait_blocking(60)
        assert not getattr(device, "problems", None)
        assert device.stats().live_bytes == 0

    def on(self, kind):
        with open_device(kind, lanes=2) as device:
            self.check(self.module(device), device)

    def crowded(self):
        """Instances that are at different calls, and so at different places, run in lock-step."""
        with tl.Device(lanes=3) as device:
            module, gate, pending = self.module(device), tl.Semaphore().at(1), []
            for number in range(7):
                instance = module.instance()
                for position, call in enumerate(self.calls):
                    is_early = position < number % len(self.calls)
                    pending.append(instance.submit(*call, wait=None if is_early else gate))
                    if is_early:
                        pending[-1].result(60)
            gate.signal()
            for each, expected in zip(pending, self.expected * 7, strict=True):
                same(each.result(60), expected)

    def verified(self):
        """With the verifier after every pass, and the text of one stage read back."""
        stage = LEVELS[self.seed % len(LEVELS)]
        text = to_text(schedule(self.source, Options(), CPU_LOWERING, stage))
        assert to_text(parse(text)) == text
        with tl.Device("reference", lanes=2) as device:
            self.check(self.module(device, verify_each=True, favour="memory"), device)

    def simulated(self, *without):
        """First in a random order with the race detector on, then with failures.

        A call in which anything failed must fail, and must leave the state as it was.
        """
        with SimDevice(self.seed) as device:
            module = self.module(device, disabled=frozenset(without))
            if stays_on_lanes(self.seed) and not without:
                ops = walk(module.loaded.compiled.artifacts.scheduled.functions["main"].body)
                assert [op.name for op in ops if op.name in ("queue.execute", *CONTROL)] == [
                    "queue.execute"
                ]
            self.check(module.instance(), device)
            injected = []
            simulator, roll = device.failure_injector, device.failure_injector.roll
            simulator.roll = lambda name: injected.append(roll(name)) or injected[-1]
            for call, expected in zip(self.calls, self.expected, strict=True):
                injected.clear()
                simulator.failure_rate = 0.08
                try:
                    result = module(*call)
                    assert not any(injected), "a failure was turned into a success"
                except InjectedFailure:
                    simulator.failure_rate = 0
                    result = module(*call)
                same(result, expected)
        assert not device.problems and device.stats().live_bytes == 0


def same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def checks_for(seed, everything):
    """Every program is simulated. The dearer checks take turns, unless `everything` is set."""
    native = [("on", "cpu"), ("on", "sync"), ("on", "opaque"), ("crowded",)]
    reduced = [("simulated", name) for name in OPTIONAL]
    if everything:
        return [("simulated",), ("verified",), *native, *reduced]
    choices = random.Random(f"checks {seed}")
    first = choices.choice(reduced) if choices.random() < 0.5 else ("simulated",)
    return [first, *choices.choice([[check] for check in (*native, ("verified",))] + [[]] * 9)]


def check_program(seed, everything=False):
    try:
        case = Case(seed)
        for method, *arguments in checks_for(seed, everything):
            getattr(case, method)(*arguments)
    except Exception as error:
        error.add_note(f"program {seed}:\n{write_program(seed)}")
        raise


def main(arguments):
    everything = "--everything" in arguments
    seeds = range(*(int(word) for word in arguments if word != "--everything"))
    failed, tally = [], Counter()
    gc.set_threshold(50_000)
    for seed in seeds:
        tally.update(" ".join(check) for check in checks_for(seed, everything))
        try:
            check_program(seed, everything)
        except Exception:
            failed.append(seed)
            traceback.print_exc(-4)
        if seed % 100 == 99:
            print(f"up to {seed}: {len(failed)} failed, {time.process_time():.0f} s", flush=True)
    print(f"{len(seeds)} programs in {time.process_time():.0f} s of CPU; failed: {failed}")
    print(dict(sorted(tally.items())))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
