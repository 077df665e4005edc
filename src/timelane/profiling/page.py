"""A report as one web page that needs no other file."""

import json
from dataclasses import asdict
from importlib.resources import files
from typing import Any, TextIO

from .report import PHASES, Report, Span


def write_page(report: Report, file: TextIO) -> None:
    def microseconds(moment: int) -> float:
        return (moment - report.start) / 1000

    def describe(span: Span) -> list[Any]:
        phases = [[PHASES.index(name), *map(microseconds, ends)] for name, *ends in span.phases]
        return [span.name, microseconds(span.start), microseconds(span.end), span.details, phases]

    data = {
        "duration": microseconds(report.end),
        "dropped": report.dropped,
        "phases": PHASES,
        "tracks": [[*heading, [describe(s) for s in spans]] for *heading, spans in report.tracks],
        "arrows": [
            [source.track, microseconds(source.end), target.track, microseconds(arrival)]
            for source, target, arrival in report.arrows
        ],
        "memory": [
            [[microseconds(moment), nbytes] for moment, nbytes in samples]
            for samples in report.memory.values()
        ],
        "dispatches": report.dispatches,
        "pipelines": [[asdict(row) for row in stats.rows] for stats in report.pipelines],
    }
    before, after = files(__package__).joinpath("page.html").read_text("utf-8").split("TRACE_DATA")
    # With no "<" left, no name can end the script element that holds the data.
    file.writelines(
        (before, json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"), after)
    )
