"""Detects and breaks a memory deadlock, in which the work that holds memory waits for more."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from ...errors import OutOfMemory, Overloaded
from ..loops.timers import Timer, is_set
from ..memory.budget import Account, Budget, Holding
from ..operation import DeviceState, Operation
from ..timeline.base import Point, is_settled
from ..timeline.critical_section import requires_lock
from ..timeline.explain import upstream

LONG_SEARCH = 400
SEARCH_PAUSE = 0.05
"""After a search through that many points found no way out, seconds until the next may be made."""


@requires_lock
class MemoryDeadlockDetector:
    """Breaks a deadlock among the requests that wait for one device's memory.

    A request may overtake if memory can only come back through it. If none of those fits either and
    no memory can come back in any other way, the youngest holder fails.
    """

    def __init__(self) -> None:
        self._pause: Timer | None = None
        self._missed = False

    def review(self, device_state: DeviceState) -> None:
        budget = device_state.budget
        self._missed = False
        if not budget.waiting or any(each.holding is Holding.FINAL for each in budget.under_way):
            return  # Memory is on its way back, and there will be another review then.
        self._missed = is_set(self._pause)
        if self._missed:
            return
        holders = [each for each in budget.accounts if each.used]
        if any(each.holding is Holding.READ_AHEAD for each in holders):
            # A pipeline's items may be waiting for this very request, so they cease to count.
            for each in holders:
                if each.holding is Holding.READ_AHEAD:
                    budget.set_used(each, 0)
            device_state.note_change()
            return
        graph = _Graph(budget, holders)
        if not _find_way_out(budget, graph) and len(holders) + graph.size > LONG_SEARCH:
            # Otherwise each further submission would walk them all.
            with contextlib.suppress(Overloaded):
                self._pause = Timer(SEARCH_PAUSE, partial(self._resume, device_state))

    def _resume(self, device_state: DeviceState) -> None:
        if self._missed:
            device_state.note_change()

    def hurry(self, device_state: DeviceState) -> bool:
        """End a pause now, and say whether a review was waiting for that."""
        if self._pause is not None:
            self._pause.clear()
        self._resume(device_state)
        return self._missed and bool(device_state.budget.waiting)


class _Graph:
    """Which requests in line each holder of memory waits for."""

    def __init__(self, budget: Budget, holders: Iterable[Account]) -> None:
        owners = {each: each.owner for each in holders if isinstance(each.owner, Operation)}
        self._dependents: dict[Point, list[Point]] = defaultdict(list)
        points = []
        for point, needs in upstream((owner, 1) for owner in owners.values()):
            points.append(point)
            for need in needs or ():
                if not is_settled(need):
                    self._dependents[need].append(point)
        self.size = len(points)
        requests: dict[object, Account] = {each.owner: each for each in budget.waiting}
        self.needed = {point: requests[point[0]] for point in points if point[0] in requests}
        """The requests that stand between held memory and its release."""
        blockers = self._spread(self.needed)
        moving = self._spread(point for point in points if point[0].is_active())
        self.stuck = {
            account: (owner, blockers[owner, 1][0])
            for account, owner in owners.items()
            if (owner, 1) in blockers and (owner, 1) not in moving
        }
        """For each holder that can do nothing else, its operation and one that it waits for."""

    def _spread(self, sources: Iterable[Point]) -> dict[Point, Point]:
        """Each point that depends on one of `sources`, with that source."""
        found = {point: point for point in sources}
        stack = list(found)
        while stack:
            point = stack.pop()
            for dependent in self._dependents.get(point, ()):
                if dependent not in found:
                    found[dependent] = found[point]
                    stack.append(dependent)
        return found


def _find_way_out(budget: Budget, graph: _Graph) -> bool:
    free = budget.limit - budget.live
    stuck_bytes = sum(account.used for account in graph.stuck)
    # While other calls can still give memory back, only a safe request may overtake.
    others = any(each not in graph.stuck and each.used for each in budget.under_way)
    needed = sorted(graph.needed.values(), key=lambda each: (each.remaining(0), each.rank))
    for request in needed:
        if (request.remaining(request.wanted) if others else request.wanted) <= free:
            assert request.owner is not None
            request.owner.wake()
            request.overtakes = True
            return True
    room = budget.limit - budget.carried - stuck_bytes
    if not graph.stuck or min(each.wanted for each in needed) <= room:
        return False
    youngest = max(graph.stuck, key=lambda account: graph.stuck[account][0].serial)
    holder, blocker = graph.stuck[youngest]
    # A call that has not started fails itself. Any other holder learns it through its request.
    victim = holder if youngest.holding is Holding.UNSTARTED else blocker
    victim.fail(
        OutOfMemory(
            f"{graph.needed[blocker, 1].wanted} more bytes are needed, but {budget.live} of the "
            f"memory_limit of {budget.limit} bytes are held by work that is itself waiting for "
            "memory"
        )
    )
    return True
