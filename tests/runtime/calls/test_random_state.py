"""Random programs with state, under forks, cancellations and a tight limit, against NumPy."""

import gc
import random

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.stateful_programs import ROWS, WIDTH, StatefulProgram
from helpers.waiting import at_rest, closed_fence, run_script, turns, until

pytestmark = pytest.mark.anyio

LIMIT = 160 << 10


class Session:
    """Uses streams at random, and notes in order what was asked of each and how it ended."""

    def __init__(self, seed, device):
        self.chance = random.Random(seed)
        self.program = StatefulProgram(self.chance)
        self.streams = {0: self.program.compile(device)}
        self.events, self.gates = [], []

    def _inputs(self):
        count = self.chance.choice([0, 1, 1, 1, 2, 3, 9])
        x = np.random.default_rng(self.chance.getrandbits(32)).integers(0, 99, (count, WIDTH))
        index = ROWS + 3 if self.chance.random() < 0.1 else self.chance.randrange(ROWS)
        return x.astype(self.chance.choice(["int64", "int64", "int32"])), np.array(index)

    def _wait(self):
        if self.chance.random() < 0.15:
            self.gates.append(closed_fence())
            return self.gates[-1]
        return None

    async def _invoke(self, number, stream, scope):
        answers, inputs = [], self._inputs()
        with scope:
            self.events.append(("call", number, inputs, answers))
            try:
                answers.append(await stream.invoke(*inputs, wait=self._wait()))
            except tl.Error as error:
                answers.append(error)

    def _submit(self, number, stream, tasks):
        answers, inputs = [], self._inputs()
        self.events.append(("call", number, inputs, answers))

        async def collect(pending):
            try:
                answers.append(await pending)
            except tl.Error as error:
                answers.append(error)

        try:
            pending = stream.submit(*inputs, wait=self._wait())
        except tl.Error as error:
            answers.append(error)
            return
        if self.chance.random() < 0.2:
            pending.cancel()
        tasks.start_soon(collect, pending)

    def _fork(self, number, stream):
        is_cut = self.program.can_cut and self.chance.random() < 0.5
        length, branch = self.chance.randrange(14) if is_cut else None, len(self.events) + 1
        try:
            self.streams[branch] = stream.fork(length)
        except tl.InputError:
            branch = None
        self.events.append(("fork", number, length, branch))

    def _open_gate(self):
        gate = self.gates.pop(self.chance.randrange(len(self.gates)))
        gate.signal() if self.chance.random() < 0.7 else gate.fail(tl.Cancelled("by the test"))

    async def run(self, count):
        chance, scopes = self.chance, []
        async with anyio.create_task_group() as tasks:
            for _ in range(count):
                number, stream = chance.choice(list(self.streams.items()))
                match chance.choice("iiiissffcggdnt"):
                    case "i":
                        scopes.append(anyio.CancelScope())
                        tasks.start_soon(self._invoke, number, stream, scopes[-1])
                    case "s":
                        self._submit(number, stream, tasks)
                    case "f" if len(self.streams) < 7:
                        self._fork(number, stream)
                    case "n" if len(self.streams) < 7:
                        self.streams[branch := len(self.events) + 1] = stream.instance()
                        self.events.append(("instance", number, None, branch))
                    case "c" if scopes:
                        chance.choice(scopes[-3:]).cancel()
                    case "g" if self.gates:
                        self._open_gate()
                    case "d" if len(self.streams) > 1:
                        del self.streams[number]
                        stream.close() if chance.random() < 0.5 else None
                await turns(chance.choice([0, 1, 1, 2, 10]))
            await turns()
            while self.gates:
                self._open_gate()

    def check(self):
        """Gives how many calls succeeded. A stream whose fork was too long has no twin."""
        twins, succeeded = {0: self.program.twin()}, 0
        for kind, number, asked, outcome in self.events:
            twin = twins[number]
            if kind == "instance":
                twins[outcome] = self.program.twin()
            elif kind == "fork":
                is_possible = twin is not None and (asked is None or asked <= twin.length)
                assert outcome is not None or not is_possible
                twins[outcome] = twin.fork(asked) if is_possible else None
            elif outcome and isinstance(outcome[0], np.ndarray):
                expected = twin(asked[0].astype(np.int64), asked[1])
                assert outcome[0].tolist() == expected.tolist(), self.program
                succeeded += 1
            elif outcome and isinstance(outcome[0], tl.InputError):
                assert twin is None or asked[1] >= ROWS, outcome[0]
        return succeeded


@pytest.mark.parametrize("seed", [*range(6), pytest.param("gpu", marks=pytest.mark.gpu)])
async def test_every_stream_agrees_with_its_twin(seed, anyio_backend, make_device, small_caches):
    kinds = ["gpu"] if seed == "gpu" else ["cpu", "cpu", "reference", "opaque"]
    kind = random.Random(seed := f"{seed} {anyio_backend}").choice(kinds)
    device = make_device(kind, lanes=2, memory_limit=LIMIT)
    session = Session(seed, device)
    await session.run(300)
    assert session.check() > 10
    del session
    await at_rest(device)
    # A lane may not yet have let go of a failed workgroup, whose traceback leads to the session.
    await until(lambda: (gc.collect(), device.stats().live_bytes)[1] == 0)
    assert device.stats().peak_bytes <= LIMIT


@pytest.mark.linux
def test_what_streams_and_forks_are_charged_is_what_is_resident():
    charged, resident = run_script("""
        import random, numpy as np, psutil, timelane as tl

        def step(x, keys, values):
            keys, values = np.concatenate([keys, x], -1), np.concatenate([values, x.mT], 1)
            return {"y": keys[..., -1] + values[:, -1], "k": keys, "v": values}

        device, chance = tl.Device(memory_limit=96 << 20), random.Random(0)
        specs = tl.Spec((8, 64, "n")), tl.Spec((8, 64, "p")), tl.Spec((8, "p", 64))
        module = tl.compile(step, *specs, carry={"keys": "k", "values": "v"}, device=device)
        x = np.ones((8, 64, 40), "float32")
        for _ in range(20):
            module(x)
        module.close()
        streams = [(tl.compile(step, *specs, carry={"keys": "k", "values": "v"}, device=device), 0)]
        before, worst = psutil.Process().memory_info().rss, 0
        for _ in range(4000):
            at = chance.randrange(len(streams))
            (stream, length), count, action = streams[at], chance.randint(1, 40), chance.random()
            if action < 0.1:
                cut = chance.choice([length, chance.randint(0, length)])
                streams.append((stream.fork(cut), cut))
            elif action < 0.16 and len(streams) > 1:
                streams.pop(at)[0].close()
            else:
                try:
                    stream(x[..., :count])
                    streams[at] = stream, length + count
                except tl.OutOfMemory:
                    pass
        stats = device.stats()
        print(stats.live_bytes + stats.idle_bytes, psutil.Process().memory_info().rss - before)
    """).split()
    assert int(charged) > 64 << 20
    assert abs(int(resident) - int(charged)) < 8 << 20
