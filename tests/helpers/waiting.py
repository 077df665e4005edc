"""Ways for a test to hold work still and to see it rest, without sleeping."""

import subprocess
import sys
import textwrap
import threading

import anyio
import anyio.lowlevel

import timelane as tl
from timelane.queues.timeline.critical_section import run_locked


class Gate:
    """A callable that keeps its lane until the test opens it."""

    def __init__(self):
        self._entered = tl.Semaphore(name="entered")
        self._lock = threading.Lock()
        self._open = threading.Event()

    def __call__(self, *args):
        with self._lock:
            self._entered.signal(self._entered.value + 1)
        assert self._open.wait(100)
        return args[0] if args else None

    @property
    def count(self):
        return self._entered.value

    def entered(self, count=1):
        return self._entered.at(count)

    def open(self):
        self._open.set()


def closed_fence(name="gate"):
    return tl.Semaphore(name=name).at(1)


def watchers(fence):
    """How many are registered with the semaphore of a fence from `closed_fence`."""
    return sum(map(len, fence.points[0][0]._waiting.values()))


def recorded(*commands, reusable=False):
    """A finished command buffer, from tuples of a method's name and its arguments."""
    buffer = tl.CommandBuffer(reusable=reusable)
    for name, *args in commands:
        getattr(buffer, name)(*args)
    return buffer.end()


async def turns(count=20):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


async def until(condition):
    """For what has no fence. The timeout of the test is the limit."""
    while not condition():
        await anyio.lowlevel.checkpoint()


async def at_rest(device):
    await until(lambda: run_locked(lambda: not device.device_state.operations))


async def outcome(awaitable):
    """What `awaitable` gives or raises."""
    try:
        return await awaitable
    except Exception as error:
        return error


def script(source):
    return [sys.executable, "-W", "error::RuntimeWarning", "-c", textwrap.dedent(source)]


def run_script(source):
    """What a fresh Python process prints. It must succeed, and print no warning."""
    done = subprocess.run(script(source), capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()
