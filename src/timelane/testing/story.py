"""Tells a failing run: as a few lines of text, or as a trace page."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..profiling.page import write_page
from ..profiling.report import Report, Span, Track
from ..queues.timeline.sites import describe_site
from .events import ALARM, CANCEL, TIMER, WORK, Event
from .places import source_of

MAX_LINES = 24
LAST_LINES = 6
"""A longer story keeps these, and the lines around each decision."""
STEP_NANOSECONDS = 1_000_000
"""The page draws steps side by side, each this long, since most take no virtual time."""


class StoryLine(NamedTuple):
    event: Event
    who: str
    what: str
    is_decision: bool


def _lines(history: Sequence[Event]) -> Iterator[StoryLine]:
    already_passed: set[Event] = set()
    for event in history:
        passed = [each for each in event.passed or () if each not in already_passed]
        already_passed.update(passed)
        is_decision = bool(passed or event.fault)
        if not (is_decision or event.label or event.is_step):
            continue
        parts = [event.fault] if event.fault else []
        if passed:
            names = list(dict.fromkeys(map(_name, passed)))
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            parts.append(f"goes ahead of {', '.join(names[:3])}{more}")
        if event.is_step:
            parts.append(event.label or (f"runs to {_place(event)}" if event.site else "ends"))
        what = ", and ".join(parts)
        if event.kind is CANCEL:
            what += f" at {_place(event)}"
        elif not event.is_step:
            what = f"{event.label or _NOUNS.get(event.kind, 'a callback')} {what}".rstrip()
        yield StoryLine(event, event.actor.name or "outside", what, is_decision)


_NOUNS = {TIMER: "a timer", ALARM: "a timer", WORK: "work", CANCEL: "the cancellation"}


def _name(event: Event) -> str:
    who = event.actor.name or "a new task"
    if event.is_step:
        return who
    noun = event.label if event.kind is WORK and event.label else _NOUNS.get(event.kind)
    return f"{noun or 'a callback'} of {who}"


def _place(event: Event) -> str:
    return f"{Path(describe_site(event.site)).name}: {source_of(event.site)}".rstrip(": ")


def _without_repeats(lines: Iterable[StoryLine]) -> Iterator[StoryLine]:
    for _, group in groupby(lines, lambda line: line[1:]):
        first, *repeats = group
        yield first._replace(what=f"{first.what} ({len(repeats) + 1} times)") if repeats else first


def tell(history: Sequence[Event]) -> list[str]:
    lines = list(_without_repeats(_lines(history)))
    kept = set(range(len(lines)))
    if len(lines) > MAX_LINES:
        marked = [number for number, line in enumerate(lines) if line.is_decision]
        around = sorted({number + offset for number in marked for offset in range(-2, 4)})
        kept &= {*around[: MAX_LINES - LAST_LINES], *range(len(lines) - LAST_LINES, len(lines))}
    width = max((len(lines[number].who) for number in kept), default=0)
    text, following = [], 0
    for number in sorted(kept):
        if number > following:
            text.append(f"{'...':>12}")
        event, who, what, is_decision = lines[number]
        text.append(f"{'*' if is_decision else ' '} {_seconds(event):>10}  {who:{width}}  {what}")
        following = number + 1
    return text


def _seconds(event: Event) -> str:
    return f"{round(event.when, 4):.8g} s"


class _Chart(Report):
    """A track for each task, with a span for each line of the story."""

    def __init__(self, history: Sequence[Event], ending: str) -> None:
        tracks: dict[str, Track] = {}
        lines = list(_lines(history))
        for number, (event, who, what, is_decision) in enumerate(lines):
            details: dict[str, str | int] = {"step": number + 1, "virtual time": _seconds(event)}
            if event.site is not None:
                details["line"] = describe_site(event.site)
            if number == len(lines) - 1:
                details["error"] = ending
            start, name = number * STEP_NANOSECONDS, f"* {what}" if is_decision else what
            span = Span(name, start, start + STEP_NANOSECONDS, details)
            tracks.setdefault(who, Track("Tasks", who, [])).spans.append(span)
        self.start, self.end, self.dropped = 0, len(lines) * STEP_NANOSECONDS, 0
        self.tracks, self.arrows, self.memory, self.dispatches = [*tracks.values()], [], {}, []
        self.pipelines = []


def draw(history: Sequence[Event], ending: str, path: Path) -> None:
    """`ending` says how the run failed."""
    with path.open("w", encoding="utf-8") as file:
        write_page(_Chart(history, ending), file)
