"""A report in the Trace Event Format, the JSON that Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from .report import Report, Span

MARGIN = 4
"""Nanoseconds between a span's ends and what lies in it, so that rounding leaves that inside."""


def write_perfetto(report: Report, file: TextIO) -> None:
    extra = json.dumps({"dropped_events": report.dropped})
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {extra}, "traceEvents": [')
    for position, event in enumerate(_events(report)):
        file.write(f"{',' if position else ''}\n{json.dumps(event, separators=(',', ':'))}")
    file.write("\n]}\n")


def _events(report: Report) -> Iterator[dict[str, Any]]:
    groups = [*dict.fromkeys(track.group for track in report.tracks), "memory"]
    processes = {group: number for number, group in enumerate(groups, 1)}

    def place(span: Span, moment: int) -> dict[str, Any]:
        process = processes[report.tracks[span.track].group]
        thread = len(processes) + 1 + span.track
        return {"pid": process, "tid": thread, "ts": (moment - report.start) / 1000}

    def complete(span: Span, name: str, start: int, end: int) -> dict[str, Any]:
        return {"ph": "X", "name": name, **place(span, start), "dur": (end - start) / 1000}

    for group, process in processes.items():
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": group}}
    for group, name, spans in report.tracks:
        where = place(spans[0], report.start)
        yield {"ph": "M", "name": "thread_name", **where, "args": {"name": name}}
        for span in spans:
            yield complete(span, span.name, span.start, span.end) | {
                "cat": group,
                "args": span.details,
            }
            for phase, start, end in span.phases:
                if end - start > 2 * MARGIN:
                    yield complete(span, phase, start + MARGIN, end - MARGIN) | {"cat": "phase"}
    for number, (source, target, arrival) in enumerate(report.arrows, 1):
        # Perfetto points an arrow at whichever of its two spans began later. So it ends inside
        # the phase that follows the wait, and not in the wait, which may have begun long before.
        end = min(arrival + 2 * MARGIN, target.end - MARGIN // 2)
        start = max(min(source.end - MARGIN // 2, end - 1), source.start)
        flow = {"name": "fence", "cat": "fence", "id": number}
        yield {"ph": "s", **flow, **place(source, start)}
        yield {"ph": "f", "bp": "e", **flow, **place(target, end)}
    for number, samples in enumerate(report.memory.values(), 1):
        counter = {"ph": "C", "name": f"device {number}", "pid": processes["memory"]}
        for moment, nbytes in samples:
            yield counter | {"ts": (moment - report.start) / 1000, "args": {"live bytes": nbytes}}
