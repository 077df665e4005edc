"""Runs one async test under many schedules."""

import traceback
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import anyio

from ...errors import InputError
from ...internals import seeded_trio
from ...queues.loops.current import no_loop, running_waker
from ...queues.timeline.steps import step
from ..devices import substitute_default
from .device import SimDevice

Test = Callable[[SimDevice], Awaitable[object]]


async def explore(test: Test, seeds: int | Iterable[int] = 100, **sim_options: Any) -> None:
    """Await `test(device)` once for each seed, on a fresh `SimDevice` that is also the default one.

    Raises `AssertionError`, naming the seed, at the first exception, race or deadlock. `seeds` is
    how many to try, or which: `seeds=[7]` replays one.
    """
    chosen = list(range(seeds) if isinstance(seeds, int) else seeds)
    if not chosen:
        raise InputError("explore needs at least one seed")
    for seed in chosen:
        device = SimDevice(seed, **sim_options)
        failure: BaseException | None = None
        token = substitute_default.set(device)
        try:
            with seeded_trio(seed):
                await _run(test, device)
        except Exception as error:
            failure = error
        except BaseException as error:
            # pytest's own failures, from `pytest.fail` and `pytest.raises`, are no `Exception`.
            if type(error).__name__ != "Failed":
                raise
            failure = error
        finally:
            substitute_default.reset(token)
        cause = device.problems[0] if device.problems else failure
        if cause is not None:
            detail = "\n".join([str(cause), *getattr(cause, "__notes__", ())])
            raise AssertionError(
                f"failed with seed {seed} (replay it with seeds=[{seed}]): "
                f"{type(cause).__name__}: {detail}"
            ) from failure or cause


async def _run(test: Test, device: SimDevice) -> None:
    waker = running_waker() or no_loop()
    with anyio.CancelScope() as scope:
        step(device.simulator.watch, lambda: waker.post(scope.cancel))
        try:
            async with device:
                await test(device)
        except anyio.get_cancelled_exc_class() as cancelled:
            frames = traceback.walk_tb(cancelled.__traceback__)
            own = [(f, n) for f, n in frames if f.f_code is getattr(test, "__code__", None)]
            if scope.cancel_called and own:
                place = f"{own[0][0].f_code.co_filename}:{own[0][1]}"
                device.problems[-1].add_note(f"the test was waiting at {place}")
            raise
        finally:
            step(device.simulator.watch, None)
