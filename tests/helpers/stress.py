"""Runs random graphs of queue operations on real lanes, and checks them against a simple model.

    python tests/helpers/stress.py --operations 1000000 --seed 0
    python tests/helpers/stress.py --operations 1000000 --calls     # see call_stress.py

The seed fixes each graph, its failures and its cancellations. The timing is the machine's own.
"""

import argparse
import itertools
import random
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
import anyio.lowlevel
import numpy as np

import timelane as tl
from timelane.queues.timeline.base import first_failure

sys.path.append(str(Path(__file__).parents[1]))
from helpers import call_stress

GRAPH_SIZE = 200
MEMORY_LIMIT = 80_000
WIDTH = 512
KINDS = {"call": 6, "async": 1, "execute": 4, "barrier": 2, "host": 2, "buffer": 2, "module": 0.5}
LOOPS = {
    "asyncio": {"backend": "asyncio"},
    "uvloop": {"backend": "asyncio", "backend_options": {"use_uvloop": True}},
    "trio": {"backend": "trio"},
}


class Planned(Exception):
    """The failure or cancellation of one node."""


@dataclass(eq=False)
class Point:
    """Something to wait for, and the nodes that must have succeeded once it is reached."""

    nodes: list
    fence: tl.Fence | None = None
    peers: list = field(default_factory=list)
    """All that signal the same semaphore: the failure of any may fail this."""


@dataclass(eq=False)
class Node:
    number: int
    kind: str
    waits: list
    raises: bool = False
    cancels: str | None = None
    size: int = 1
    """Workgroups, bytes or rows."""
    alloca: "Node | None" = None
    writes: bool = False
    signal: Point | None = None
    previous: "Node | None" = None
    """The signaller of the value below, which has to be submitted first."""
    handle: object = None
    started: list = field(default_factory=list)
    finished: list = field(default_factory=list)
    error: BaseException | None = None

    def __post_init__(self):
        self.own = Point([self], peers=[self])
        self.failure, self.cancellation = Planned(f"{self} raised"), Planned(f"{self} cancelled")

    def __repr__(self):
        return f"{self.kind} {self.number}"


class Graph:
    def __init__(self, seed, device, module):
        self.random, self.device, self.module = random.Random(seed), device, module
        self.nodes, self.points, self.faults = [], [], []
        self._trouble = self.random.choice([0, 0.004, 0.02])
        self._timelines = [(tl.Semaphore(name=f"shared {n}"), []) for n in range(3)]
        while len(self.nodes) < GRAPH_SIZE:
            (kind,) = self.random.choices(list(KINDS), list(KINDS.values()))
            self._add_buffer() if kind == "buffer" else self._add(kind)

    def _add(self, kind, *after, **details):
        chance = self.random
        recent = self.points[-chance.choice([5, 50]) :]
        waits = chance.sample(recent, min(len(recent), chance.choice([0, 1, 1, 2, 3])))
        node = Node(len(self.nodes), kind, [] if kind == "host" else [*after, *waits], **details)
        if kind in ("execute", "module"):
            node.size = chance.randint(1, 4)
        node.raises = kind in ("call", "async", "execute", "host") and self._is_unlucky()
        if kind not in ("host", "dealloca") and self._is_unlucky():
            node.cancels = chance.choice(["thread", "itself"])
        if kind == "host" or chance.random() < 0.3:
            node.signal = Point([node], tl.Semaphore(name=str(node)).at(1), [node])
        elif chance.random() < 0.2:
            semaphore, members = chance.choice(self._timelines)
            node.previous = members[-1] if members else None
            members.append(node)
            node.signal = Point(list(members), semaphore.at(2 * len(members)), members)
        self.nodes.append(node)
        self.points.append(node.signal or node.own)
        return node

    def _is_unlucky(self):
        return self.random.random() < self._trouble

    def _add_buffer(self):
        alloca = self._add("alloca", size=self.random.choice([64, 4096, 16_000]))
        writer = self._add("execute", alloca.own, alloca=alloca, writes=True)
        if self.random.random() < 0.05:
            writer.cancels = "itself"
        readers = [self._add("execute", writer.own, alloca=alloca) for _ in range(2)]
        self._add("dealloca", *(n.own for n in (alloca, writer, *readers)), alloca=alloca)

    # What runs on the lanes.

    def _body(self, node, group=(0,), buffer=None):
        node.started.append(group)
        if early := self._unfinished(node):
            self.faults.append(f"{node} ran before {early} had succeeded")
        if node.cancels == "itself" and node.own.fence is not None:
            self._cancel(node)
        if node.number % 8 == 0 or node.cancels:
            time.sleep(0)  # Lets other threads in.
        if buffer is not None:
            tag = node.alloca.number % 256
            if node.writes:
                buffer.numpy()[:] = tag
            elif (buffer.numpy() != tag).any():
                self.faults.append(f"{node} read what {node.alloca} never held")
            if buffer.storage.memory is None:
                self.faults.append(f"{node.alloca} was freed while {node} ran")
        if node.raises:
            raise node.failure
        node.finished.append(group)
        return node.number

    async def _async_body(self, node):
        await anyio.lowlevel.checkpoint()
        return self._body(node)

    def _unfinished(self, node):
        """A predecessor with a body that has not run to its end, seen through those without."""
        stack, seen = [node], set()
        while stack:
            for earlier in (n for point in stack.pop().waits for n in point.nodes):
                if earlier.kind in ("call", "async", "execute", "host"):
                    if len(earlier.finished) != earlier.size:
                        return earlier
                elif earlier not in seen:
                    seen.add(earlier)
                    stack.append(earlier)
        return None

    # What the host does.

    def _submit(self, node):
        if node.own.fence is not None or node.kind == "host":
            return
        for point in node.waits:
            if point.fence is None:
                self._submit(point.nodes[0])
        if node.previous is not None:
            self._submit(node.previous)
        queue = self.device.queue(self.random.choice([-1, -1, 1, 2, 0b101]))
        order = {"wait": [p.fence for p in node.waits], "signal": node.signal and node.signal.fence}
        if node.kind in ("call", "async"):
            body = self._body if node.kind == "call" else self._async_body
            made = node.handle = queue.call(body, node, **order)
        elif node.kind == "module":
            made = node.handle = self.module.submit(np.zeros((node.size, 0), "float32"), **order)
        elif node.kind == "alloca":
            node.handle, made = queue.alloca(node.size, self.random.randrange(2), **order)
        elif node.kind == "dealloca":
            made = queue.dealloca(node.alloca.handle, **order)
        elif node.kind == "barrier":
            made = queue.execute(**order)
        else:
            commands, buffers = tl.CommandBuffer(), [node.alloca.handle] if node.alloca else []
            commands.dispatch(partial(self._body, node), *buffers, workgroups=(node.size,))
            made = queue.execute(commands.end(), **order)
        node.own.fence = tl.Fence.join(made)

    def _cancel(self, node):
        node.own.fence.fail(node.cancellation)

    def _meddle(self, nodes, submitted):
        """On a thread of its own: signal and cancel, beside the submissions and after them."""
        for node in nodes:
            time.sleep(0)
            if node.kind != "host":
                if node.own.fence is None:
                    submitted.wait()
                self._cancel(node)
            elif node.raises:
                node.signal.fence.fail(node.failure)
            else:
                node.finished.append(())
                node.signal.fence.signal()

    async def run(self, patience):
        order = self.random.sample(self.nodes, len(self.nodes))
        chores = [node for node in order if node.kind == "host" or node.cancels == "thread"]
        submitted = threading.Event()
        threads = [
            threading.Thread(target=self._meddle, args=(chores[n::2], submitted), daemon=True)
            for n in range(2)
        ]
        for thread in threads:
            thread.start()
        for position, node in enumerate(order):
            self._submit(node)
            if position % 40 == 0:
                await anyio.lowlevel.checkpoint()
        submitted.set()
        with anyio.move_on_after(patience) as scope:
            async with anyio.create_task_group() as tasks:
                for start in range(8):
                    tasks.start_soon(self._collect, order[start::8])
            while self.device.device_state.operations or any(
                thread.is_alive() for thread in threads
            ):
                await anyio.sleep(0.0005)
        assert not scope.cancelled_caught, f"a hang:\n{self.device.explain()}"

    async def _collect(self, nodes):
        for node in nodes:
            try:
                await (node.own.fence or node.signal.fence)
            except tl.ExecutionError as error:
                node.error = error.__cause__

    # The model.

    def check(self):
        assert not self.faults, self.faults[0]
        for node in self.nodes:
            self._check_node(node)
            if node.signal is not None:
                self._check_point(node.signal)
        stats = self.device.stats()
        assert (stats.live_bytes, stats.pending) == (0, 0), f"a leak: {stats}"
        assert stats.peak_bytes <= MEMORY_LIMIT, f"over the limit: {stats}"

    def _check_point(self, point):
        error = first_failure(point.fence.points)
        if error is None:
            assert point.fence.reached, f"{point.fence} never settled"
            assert all(n.error is None for n in point.nodes), f"{point.fence} hid a failure"
        else:
            assert any(n.error is error for n in point.peers), f"{point.fence} failed by itself"

    def _check_node(self, node):
        assert len(set(node.started)) == len(node.started), f"{node} ran twice"
        inherited = [error for point in node.waits if (error := first_failure(point.fence.points))]
        assert not (inherited and node.started), f"{node} ran though a wait failed"
        may_starve = node.kind in ("alloca", "module")
        if node.error is node.cancellation or (may_starve and type(node.error) is tl.OutOfMemory):
            return
        expected = inherited or [node.failure if node.raises else None]
        assert node.error in expected, f"{node} ended with {node.error!r}, not one of {expected}"
        if node.error is not None:
            return
        if node.kind in ("call", "async", "execute"):
            assert len(node.finished) == node.size, f"{node} succeeded without running"
        if node.kind in ("call", "async"):
            assert node.handle.result(0) == node.number, f"{node} got another's result"
        if node.kind == "module":
            assert np.array_equal(node.handle.result(0), np.full((node.size, WIDTH), WIDTH))


async def stress(operations, seed=0, kind="cpu", patience=60.0):
    """Run graphs, from `seed` up, until they hold `operations`. Gives a count of the outcomes."""
    tally, weight = Counter(), np.ones((WIDTH, WIDTH), np.float32)
    async with tl.Device(kind, lanes=3, memory_limit=MEMORY_LIMIT) as device:
        module = tl.compile(
            lambda x: (x.sum(1, keepdims=True) + weight[0]) @ weight,
            tl.Spec(("rows", "none"), "float32"),
            device=device,
        )
        for number in itertools.count(seed):
            graph = Graph(number, device, module)
            try:
                await graph.run(patience)
                graph.check()
            except AssertionError as error:
                raise AssertionError(f"seed {number}: {error}") from None
            tally.update(_outcome(node) for node in graph.nodes if node.kind != "host")
            if tally.total() >= operations:
                return tally


def _outcome(node):
    if node.error is None:
        return "succeeded"
    if type(node.error) is tl.OutOfMemory and all(point.fence.reached for point in node.waits):
        return "out of memory"
    return {node.cancellation: "cancelled", node.failure: "raised"}.get(node.error, "skipped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=60, help="seconds that make a hang")
    parser.add_argument("--calls", action="store_true", help="module calls in place of graphs")
    options = parser.parse_args()
    sys.setswitchinterval(2e-4 if options.calls else 1e-5)  # Threads then meet in many more places.
    for place, (name, loop) in enumerate(LOOPS.items()):
        share, seed = -(-options.operations // len(LOOPS)), options.seed + place * 10**6
        arguments = share, seed, "cpu", options.patience
        if not options.calls:
            print(name, dict(anyio.run(stress, *arguments, **loop)), flush=True)
            continue
        tally, growth = anyio.run(call_stress.stress_calls, *arguments, **loop)
        print(name, dict(tally), f"resident memory grew by {growth >> 20} MiB", flush=True)
        assert growth <= call_stress.MEMORY_LIMIT + call_stress.MEMORY_MARGIN
