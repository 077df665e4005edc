"""Walks of the graph of who waits for whom, and its description in words."""

from collections.abc import Iterable, Iterator, Sequence

from .base import Point, is_settled
from .critical_section import requires_lock

MAX_LINES = 40
MAX_POINTS = 20_000
"""An explanation looks at no more of the graph than this."""
TIMEOUT_POINTS = 100
"""That of a timeout looks at less, because thousands in one chain may expire together."""


@requires_lock
def upstream(points: Iterable[Point]) -> Iterator[tuple[Point, Sequence[Point] | None]]:
    """Each unsettled point that `points` depend on, with its own needs."""
    stack = list(points)
    seen: set[Point] = set()
    while stack:
        point = stack.pop()
        if point not in seen and not is_settled(point):
            seen.add(point)
            needs = point[0].needs(point[1])
            yield point, needs
            stack.extend(needs or ())


@requires_lock
def explain(points: Iterable[Point], limit: int = MAX_POINTS) -> str:
    """A tree of what `points` wait for, followed by the causes that could make that a hang."""
    walk = _Walk(limit)
    for point in points:
        if len(walk.seen) >= limit:
            break
        walk.visit(point)
    lines = walk.lines[:MAX_LINES]
    if len(walk.lines) > MAX_LINES:
        lines.append(f"... and at least {len(walk.lines) - MAX_LINES} more")
    if len(walk.seen) >= limit and not walk.causes:
        lines.append("the cause may lie further up: `device.explain()` starts from the oldest work")
    return "\n".join(lines + walk.causes[:MAX_LINES])


@requires_lock
def timed_out(timeout: float | None, points: Iterable[Point]) -> TimeoutError:
    text = explain(points, TIMEOUT_POINTS)
    return TimeoutError(f"timed out after {timeout} s waiting for:\n{text}")


def _name(point: Point) -> str:
    return point[0].describe(point[1])


class _Walk:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.lines: list[str] = []
        self.causes: list[str] = []
        self.seen: set[Point] = set()

    def visit(self, root: Point) -> None:
        if root in self.seen:
            return
        path: dict[Point, Iterator[Point]] = {root: self._enter(root, "", 0)}
        while path and len(self.seen) < self._limit:
            parent = next(reversed(path))
            point = next(path[parent], None)
            if point is None:
                path.popitem()
            elif point in path:
                self._report_cycle([*path, point][list(path).index(point) :])
            elif point not in self.seen and not is_settled(point):
                path[point] = self._enter(point, "waits for ", len(path))

    def _enter(self, point: Point, verb: str, depth: int) -> Iterator[Point]:
        self.seen.add(point)
        timeline, value = point
        line = f"{'  ' * min(depth, 12)}{verb}{_name(point)}"
        needs: Sequence[Point] | None = ()
        if timeline.value >= value:
            line += ": reached"
        elif timeline.error is not None:
            line += f": failed with {timeline.error!r}"
        elif (needs := timeline.needs(value)) is None:
            self.causes.append(f"nobody is due to signal {_name(point)}")
        self.lines.append(line)
        return iter(needs or ())

    def _report_cycle(self, cycle: list[Point]) -> None:
        names = [_name(point) for point in cycle[:MAX_LINES]]
        ending = "\n  -> ..." if len(cycle) > MAX_LINES else ""
        self.causes.append("cycle: " + "\n  -> ".join(names) + ending)
