"""Random module calls under every hazard at once. `stress.py` runs it; the seed fixes each client.

Clients call instances with state, loops, host calls and chained results, on a device with a tight
memory limit, and time out or cancel at random. Meanwhile a thread makes blocking calls and forks,
and the system refuses threads. State must end as the exact sum of the calls that returned.
"""

import itertools
import os
import random
import signal
import threading
import warnings
from collections import Counter

import anyio
import numpy as np
import psutil

import timelane as tl
from helpers.accounts import ROWS, bookkeeping_module, total_of
from helpers.kinds import open_device
from helpers.shortages import no_threads
from helpers.systems import WINDOWS

MEMORY_LIMIT = 2 << 20
MEMORY_MARGIN = 16 << 20
"""How much more than the limit resident memory may grow by, after the first round."""
ROUND = 5000
CLIENTS = 12
FORK_EVERY = 250
SIZES = [64, 20_000, 70_000]
NESTED, REFUSED = 2, 3
"""The amounts at which the host call calls a module, and at which it raises."""


class Refused(Exception):
    pass


def resident_bytes():
    return psutil.Process().memory_info().rss


class Round:
    def __init__(self, seed, device, tally):
        self.seed, self.device, self.tally = seed, device, tally
        self.count = tl.compile(lambda x: (x > 0).sum(), tl.Spec("n"), device=device)
        first = bookkeeping_module(device, host=self._host)
        self.modules = [first, first.instance(), first.instance()]
        self.returned = [[] for _ in self.modules]
        self.inputs = [np.ones(size, dtype) for size in SIZES for dtype in ("f4", "f4", "f8")]
        self.inputs += [np.ones(2 * SIZES[1], "f4")[::2]]
        self.faults, self.peak_resident = [], 0

    def _host(self, amount):
        if amount == REFUSED:
            raise Refused
        if amount == NESTED:
            self.count(np.ones(SIZES[2], "f8"))
        return amount

    def _choose(self, chance):
        """Which instance, the amount, and the arguments and options of a call on it."""
        (function,) = chance.choices(["one", "heavy", "loop", "hosted"], [12, 3, 1, 1])
        amount = 20 if function == "loop" and chance.random() < 0.1 else chance.randint(1, 4)
        args = [chance.randrange(ROWS), amount]
        if function == "heavy":
            args.append(chance.choice(self.inputs))
        timeout = chance.random() / 200 if chance.random() < 0.15 else None
        options = {"function": function, "timeout": timeout, "priority": chance.randint(-1, 1)}
        return chance.randrange(len(self.modules)), amount, args, options

    def _note(self, error):
        self.tally[type(error).__name__] += 1

    async def _call(self, chance):
        which, amount, args, options = self._choose(chance)
        module, way = self.modules[which], chance.random()
        try:
            if way < 0.15:
                await self._submit(chance, which, amount, args, options)
                return
            with anyio.move_on_after(chance.random() / 200 if way < 0.3 else None) as scope:
                await module.invoke(*args, **options)
                self.returned[which].append(amount)
            self.tally["cancelled task" if scope.cancelled_caught else "returned"] += 1
        except (tl.Error, TimeoutError, Refused) as error:
            self._note(error)

    async def _submit(self, chance, which, amount, args, options):
        pending = self.modules[which].submit(*args, **options)
        chained = None
        if options["function"] == "heavy":
            try:
                chained = self.count.submit(pending[1])
            except tl.Overloaded as error:
                self._note(error)
        if chance.random() < 0.2:
            pending.cancel()
        result = await pending
        self.returned[which].append(amount)
        self.tally["returned"] += 1
        if chained is not None:
            result[1][:] = 0
            if await chained != len(args[2]):
                self.faults.append("a chained call saw the caller's change")
            self.tally["chained"] += 1

    async def _client(self, number, calls):
        chance = random.Random(f"{self.seed} {number}")
        for _ in range(calls):
            await self._call(chance)
            self.peak_resident = max(self.peak_resident, 0 if number else resident_bytes())

    def _block(self, stop, tally):
        chance = random.Random(f"{self.seed} thread")
        for number in itertools.count():
            if stop.is_set():
                return
            which, amount, args, options = self._choose(chance)
            try:
                self.modules[which](*args, **options)
                self.returned[which].append(amount)
                tally["returned"] += 1
            except (tl.Error, TimeoutError, Refused) as error:
                tally[type(error).__name__] += 1
            if number % FORK_EVERY == 20 and not WINDOWS and self.device.backend.name != "gpu":
                self._fork(which)
                tally["forks"] += 1

    def _fork(self, which):
        module, at_least = self.modules[which], sum(self.returned[which])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            status = 1
            try:
                signal.alarm(60)
                self.is_short = lambda: False
                total = total_of(module(function="read"))
                after, _ = module(0, 1, self.inputs[-2], function="heavy")
                stats = self.device.stats()
                status = int(total < at_least or after != total + 1 or stats.live_bytes != 0)
            finally:
                os._exit(status)
        if status := os.waitpid(child, 0)[1]:
            self.faults.append(f"a forked child ended with status {status}")

    async def run(self, calls, patience):
        stop, from_thread = threading.Event(), Counter()
        thread = threading.Thread(target=self._block, args=(stop, from_thread), daemon=True)
        shortage = random.Random(f"{self.seed} threads")
        self.is_short = lambda: shortage.random() < 0.7
        with no_threads(lambda: self.is_short()), anyio.move_on_after(patience) as scope:
            thread.start()
            async with anyio.create_task_group() as tasks:
                for number in range(CLIENTS):
                    tasks.start_soon(self._client, number, -(-calls // CLIENTS))
            stop.set()
            while thread.is_alive() or self.device.device_state.operations:
                await anyio.sleep(0.001)
        stop.set()
        assert not scope.cancelled_caught, f"a hang:\n{self.device.explain()}"
        self.tally += from_thread

    def check(self):
        assert not self.faults, self.faults[0]
        for module, amounts in zip(self.modules, self.returned, strict=True):
            total = total_of(module(function="read"))
            assert total == sum(amounts), f"the state is {total}, but {sum(amounts)} was added"
        stats = self.device.stats()
        assert (stats.live_bytes, stats.pending) == (0, 0), f"a leak: {stats}"
        assert not self.device.device_state.budget.accounts, "an account was left open"
        assert stats.peak_bytes <= MEMORY_LIMIT, f"over the limit: {stats}"


async def stress_calls(operations, seed=0, kind="cpu", patience=120.0, lanes=3):
    """Gives a count of the outcomes, and how much resident memory grew after the first round."""
    tally, peaks = Counter(), []
    for number in itertools.count(seed):
        async with open_device(kind, lanes=lanes, memory_limit=MEMORY_LIMIT) as device:
            current = Round(number, device, tally)
            try:
                await current.run(min(operations, ROUND), patience)
                current.check()
            except AssertionError as error:
                raise AssertionError(f"seed {number}: {error}") from None
        peaks.append(current.peak_resident)
        if tally.total() >= operations:
            return tally, max(peaks) - peaks[0]
