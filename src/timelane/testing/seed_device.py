"""The device of one seed of `explore`, whose work is among the events of that seed's schedule."""

from functools import partial
from typing import Any

from ..queues.timeline.critical_section import run_locked
from .device import SimDevice
from .driver import Driver
from .events import WORK, Event
from .lanes import CostFunction, LaneWork, SimLanes
from .schedule import MAX_OPTIONS


class SeedDevice(SimDevice):
    def __init__(self, driver: Driver, seed: int, **options: Any) -> None:
        self._driver, self.is_over = driver, False
        super().__init__(seed, **options)

    def end_seed(self) -> None:
        self.is_over = True
        run_locked(self._lanes.disconnect)

    def _simulate_lanes(self, width: int, cost: CostFunction | None) -> SimLanes:
        return _ScheduledLanes(width, cost, self._driver)


class _ScheduledLanes(SimLanes):
    def __init__(self, width: int, cost: CostFunction | None, driver: Driver) -> None:
        super().__init__(width, cost)
        self._driver = driver
        self._starts: dict[LaneWork, Event] = {}
        driver.before_choice = self._fill

    def now(self) -> float:
        return self._driver.schedule.now

    def submit(self, work: LaneWork) -> None:
        driver = self._driver
        self._starts[work] = driver.schedule.make(WORK, int, work.name)
        self.ready.append(work)
        if not driver.is_inside() or driver.threads.running:
            # The driver may be waiting, or its thread be blocked, so it needs news.
            driver.schedule.post(driver.schedule.make(WORK, int))
            driver.start_deputy()

    def choose(self, candidates: list[LaneWork], free_lanes: int) -> LaneWork:
        options = {self._starts[work]: work for work in candidates[:MAX_OPTIONS]}
        if len(options) <= free_lanes:
            return candidates[0]
        return options[self._driver.schedule.choose(list(options))]

    def is_failure_due(self, rate: float) -> bool:
        schedule = self._driver.schedule
        if is_due := schedule.draw("failure", schedule.cause(), rate) is not None:
            schedule.cause().fault = "is made to fail"
        return is_due

    def _fill(self, is_loop_blocked: bool) -> None:
        schedule = self._driver.schedule
        # Tasks that are about to run submit first, or priorities would have little to sort.
        if self.ready and (is_loop_blocked or not schedule.is_loop_busy):
            while work := run_locked(self.start_next):
                start, action = self._starts.pop(work), partial(self._run, work)
                end = Event(WORK, start.child_key(), start.actor, action, start.causers, work.name)
                end.may_be_late, end.passed, end.when = bool(work.name), start.passed, work.end
                schedule.act(partial(schedule.post, end))
            schedule.collect()

    def _run(self, work: LaneWork) -> None:
        schedule = self._driver.schedule
        if work.name and self._cost is None:
            schedule.tick()
        if not run_locked(self.finish, work):
            schedule.cause().label = f"{work.name} is dropped" if work.name else ""
        elif work.is_host_call:  # A user's plain function may block, so it gets a thread.
            self._driver.threads.run(work.name, work.task.run)
        else:
            work.task.run()
