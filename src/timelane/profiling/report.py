"""Turns a recording into tracks, arrows and totals, for either kind of file."""

from __future__ import annotations

import bisect
import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ..kernels.backend import Workgroup
from ..queues.timeline.critical_section import run_locked
from ..queues.timeline.sites import describe_site
from .recorder import Record, Recorder, StageWork

RUNNING, QUEUED, MEMORY, FENCE = PHASES = (
    "running",
    "queued",
    "waiting for memory",
    "waiting on a fence",
)
"""When the parts of a call are in several phases at once, the call is in the first of them."""

INLINE_TRACK = "callers' threads"
SHORTEST = 100
"""Nanoseconds. Even a signal is drawn this long, so that an arrow can start from it."""

Phase = tuple[str, int, int]


class DispatchTime(NamedTuple):
    """The time that lanes spent in one dispatch, summed over them and over its runs."""

    name: str
    location: str
    runs: int
    seconds: float


@dataclass(eq=False, slots=True)
class Span:
    name: str
    start: int
    end: int
    details: dict[str, str | int]
    phases: Sequence[Phase] = ()
    track: int = 0


class Track(NamedTuple):
    """Spans in order of time, none overlapping another."""

    group: str
    name: str
    spans: list[Span]


class Arrow(NamedTuple):
    source: Span
    target: Span
    arrival: int


@dataclass
class _Total:
    runs: set[object] = field(default_factory=set)
    nanoseconds: int = 0


class Report:
    """Times are those of `time.perf_counter_ns`, from `start` to `end`."""

    def __init__(self, recorder: Recorder, workgroups: Sequence[Workgroup], end: int) -> None:
        self.start, self.end = recorder.start, end
        self.dropped = recorder.dropped + sum(log.dropped for log in recorder.logs)
        self._describe_site = functools.cache(describe_site)
        self.tracks: list[Track] = []
        self._totals: dict[tuple[str, str, int], _Total] = defaultdict(_Total)
        records = sorted(recorder.records, key=lambda record: record.submitted)
        calls = [record for record in records if record.owner is None and record.kind != "signal"]
        self._numbers = {record: number for number, record in enumerate(calls, 1)}
        self._members: dict[int, list[int]] = defaultdict(list)
        self._parts: dict[Record, list[Record]] = defaultdict(list)
        for record in records:
            self._parts[record.owner or record].append(record)
            if record.batch:
                self._members[record.batch].append(self._number(record))
        self._batches = {batch: number for number, batch in enumerate(sorted(self._members), 1)}

        self.pipelines = [run_locked(meters.read) for meters in recorder.pipelines]
        self._add_stages(recorder.stage_work)
        self._add_native_lanes(workgroups, [r for r in records if r.group_size and not r.batch])
        self._add_python_lanes(recorder)
        spans = {record: self._span(record) for record in records}
        self.calls = [spans[record] for record in calls]
        self._add_rows("calls", self.calls)
        self._add_rows("operations", (s for r, s in spans.items() if r not in self._numbers))
        self.arrows = [
            Arrow(spans[cause], spans[record], record.ready)
            for record in records
            for cause in record.causes
            if cause.ended and cause in spans
        ]
        self.memory: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for moment, budget, nbytes in recorder.memory:
            self.memory[budget].append((moment, nbytes))
        times = (
            DispatchTime(name, location, len(total.runs), total.nanoseconds / 1e9)
            for (name, location, _), total in self._totals.items()
        )
        self.dispatches = sorted(times, key=lambda each: -each.seconds)

    def _number(self, record: Record | None) -> int:
        return 0 if record is None else self._numbers.get(record.owner or record, 0)

    def _add_track(self, group: str, name: str, spans: list[Span]) -> None:
        for span in spans:
            span.track = len(self.tracks)
        self.tracks.append(Track(group, name, spans))

    def _add_rows(self, group: str, spans: Iterable[Span], name: str = "") -> None:
        """Spread `spans`, which are in order of their starts, over few tracks."""
        rows: list[list[Span]] = []
        busy: list[tuple[int, int]] = []
        free: list[int] = []
        for span in spans:
            while busy and busy[0][0] < span.start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                free.append(len(rows))
                rows.append([])
            row = heapq.heappop(free)
            rows[row].append(span)
            heapq.heappush(busy, (span.end, row))
        for row, members in enumerate(rows):
            label = name if name and not row else f"{name or group} {row + 1}"
            self._add_track(group, label, members)

    def _add_stages(self, work: Iterable[StageWork]) -> None:
        """For each pipeline, a span that holds its totals, and then the items of each stage."""
        spans: dict[int, dict[str, list[Span]]] = defaultdict(lambda: defaultdict(list))
        for number, stage, start, end, error in sorted(work, key=lambda each: each.start):
            span = Span(stage, start, max(end, start + SHORTEST), {"error": error} if error else {})
            spans[number][stage].append(span)
        for number, stats in enumerate(self.pipelines, 1):
            group, stages = f"pipeline {number}", spans[number]
            start = min(each[0].start for each in stages.values())
            end = max(span.end for each in stages.values() for span in each)
            totals: dict[str, str | int] = {
                row.name: f"{row.items} items, {row.errors} errors, {row.busy:.3f} s busy, "
                f"{row.starved:.3f} s starved, {row.blocked:.3f} s blocked"
                for row in stats.rows
            }
            whole = Span(f"bottleneck: {stats.bottleneck}", start, end, totals)
            self._add_track(group, group, [whole])
            for row in stats.rows:
                self._add_rows(group, stages[row.name], row.name)

    def _add_native_lanes(self, workgroups: Sequence[Workgroup], inline: list[Record]) -> None:
        """Neighbouring workgroups of one run of a dispatch become one span."""
        inline.sort(key=lambda record: record.started)
        starts = [record.started for record in inline]
        lanes: dict[int, list[Span]] = defaultdict(list)
        latest: dict[int, object] = {}
        for each in sorted(workgroups, key=lambda each: each.start):
            if each.start < self.start:
                continue
            lane = each.lane if each.group else 0
            place = 0 if each.group else bisect.bisect_right(starts, each.start)
            total = self._totals[each.kernel, each.location, each.dispatch]
            total.runs.add(run := each.group or place)
            total.nanoseconds += each.end - each.start
            if latest.get(lane) == (each.dispatch, run):
                lanes[lane][-1].end = each.end
                continue
            latest[lane] = each.dispatch, run
            details: dict[str, str | int] = {"source": each.location}
            if each.group in self._batches:
                members = self._members[each.group]
                details["batch"] = self._batches[each.group]
                details["calls"] = ", ".join(map(str, members[:16])) + ", ..." * (len(members) > 16)
            elif place:
                details["calls"] = str(self._number(inline[place - 1]))
            lanes[lane].append(Span(each.kernel, each.start, each.end, details))
        here = lanes.pop(0, [])
        for number, spans in enumerate(lanes.values()):
            self._add_track("lanes", f"lane {number}", spans)
        self._add_rows("lanes", here, INLINE_TRACK)

    def _add_python_lanes(self, recorder: Recorder) -> None:
        threads: dict[str, list[Span]] = defaultdict(list)
        for thread, name, start, end, record in sorted(recorder.work, key=lambda each: each.start):
            if record is not None and record.kind in ("execute", "module"):
                total = self._totals[name := name.removeprefix("dispatch "), "", 0]
                total.runs.add(record)
                total.nanoseconds += end - start
            threads[thread].append(Span(name, start, end, {"calls": str(self._number(record))}))
        for thread in sorted(threads):
            self._add_rows("lanes", threads[thread], thread)

    def _span(self, record: Record) -> Span:
        details: dict[str, str | int] = {}
        if number := self._number(record):
            details["call"] = number
        if record.site is not None:
            details["submitted at"] = self._describe_site(record.site)
        if record.inputs:
            details["inputs"] = ", ".join(f"{name} {shape}" for name, shape in record.inputs)
        parts = self._parts.get(record, [record])
        for part in parts:
            if part.batch:
                details["batch"], details["batch size"] = self._batches[part.batch], part.group_size
        if record.error or not record.ended:
            details["error"] = record.error or "unfinished when the trace ended"
        start, end = record.submitted, record.ended or self.end
        phases = _overlay([phase for part in parts for phase in _phases(part, end)], start, end)
        return Span(record.label, start, max(end, start + SHORTEST), details, phases)


def _phases(record: Record, limit: int) -> list[Phase]:
    end = min(record.ended or limit, limit)
    ready = record.ready or end
    phases = [(FENCE, record.submitted, ready)]
    if record.kind == "alloca":
        phases.append((MEMORY, ready, end))
    elif record.kind == "module":
        granted = record.granted or end
        phases.append((MEMORY, ready, granted))
        if record.started:  # It was its own submission of kernels.
            phases += [(QUEUED, granted, record.started), (RUNNING, record.started, end)]
    elif record.kind in ("execute", "call"):
        started = record.started or end
        phases += [(QUEUED, ready, started), (RUNNING, started, end)]
    return phases


def _overlay(phases: Sequence[Phase], start: int, end: int) -> list[Phase]:
    """One phase for each moment from `start` to `end`. In a gap, the VM is running."""
    changes: dict[int, list[tuple[str, int]]] = defaultdict(list, {start: [], end: []})
    for name, first, last in phases:
        if (first := max(first, start)) < (last := min(last, end)):
            changes[first].append((name, 1))
            changes[last].append((name, -1))
    active = dict.fromkeys(PHASES, 0)
    merged: list[Phase] = []
    for first, last in pairwise(sorted(changes)):
        for name, change in changes[first]:
            active[name] += change
        name = next((each for each in PHASES if active[each]), RUNNING)
        if merged and merged[-1][0] == name:
            first = merged.pop()[1]
        merged.append((name, first, last))
    return merged
