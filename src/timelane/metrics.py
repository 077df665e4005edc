"""A device's figures, for Prometheus."""

from __future__ import annotations

import bisect
import itertools
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from prometheus_client import registry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from .errors import Cancelled, InputError
from .queues.device import Stats
from .queues.operation import Operation
from .queues.timeline.critical_section import from_finalizer, run_locked
from .runtime.calls.call import Call
from .runtime.devices import Device, default_device

SECONDS = [float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5)]
BATCH_SIZES = [2**power for power in range(8)]


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def report(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        names = [*(repr(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = zip(names, itertools.accumulate(self._counts), strict=True)
        family.add_metric(labels, list(buckets), self._sum)


class _Tally:
    def __init__(self) -> None:
        self.failures = self.cancellations = 0
        self.seconds: dict[str, _Histogram] = defaultdict(lambda: _Histogram(SECONDS))
        self.queue_seconds = _Histogram(SECONDS)
        self.batch_sizes: Counter[int] = Counter()

    def count(self, operation: Operation, nanoseconds: int) -> None:
        if operation.batch is not None:
            started, size = operation.batch
            self.batch_sizes[size] += 1
            # Work that ran at once, on its caller's thread, has no time for its start.
            running = time.perf_counter_ns() - started if started else nanoseconds
            self.queue_seconds.add(max(nanoseconds - running, 0) / 1e9)
        if operation.error is None:
            if type(operation) is Call:
                self.seconds[operation.signature.name].add(nanoseconds / 1e9)
        elif operation.owner is None:
            is_cancelled = isinstance(operation.error, Cancelled)
            self.cancellations += is_cancelled
            self.failures += not is_cancelled


def _remove(tallies: list[Any], tally: object) -> None:
    if tally in tallies:
        tallies.remove(tally)


class Collector(registry.Collector):
    """Reports on `device`, or on the default one. Register it with a prometheus_client registry.

    It counts from when it is made. To report on several devices, give each its own `namespace`.
    """

    def __init__(self, device: Device | None = None, namespace: str = "timelane") -> None:
        if device is not None and not isinstance(device, Device):
            raise InputError(f"Collector takes a tl.Device or None, but got {device!r}")
        self._device, self._namespace = device or default_device(), namespace
        self._tally = _Tally()
        tallies = self._device.device_state.tallies
        run_locked(tallies.append, self._tally.count)
        weakref.finalize(self, from_finalizer, partial(_remove, tallies, self._tally.count))

    def collect(self) -> Iterator[Metric]:
        prefix, tally = self._namespace, self._tally
        seconds = HistogramMetricFamily(
            f"{prefix}_call_seconds",
            "Time from submission to result, of module calls that succeeded.",
            labels=["function"],
        )
        batches = HistogramMetricFamily(
            f"{prefix}_batch_size", "For each run of a call's kernels, how many calls ran together."
        )

        queued = HistogramMetricFamily(
            f"{prefix}_queue_seconds", "Time from submission until a lane began on the kernels."
        )

        def read() -> tuple[Stats, int, int]:
            for function, histogram in tally.seconds.items():
                histogram.report(seconds, [function])
            tally.queue_seconds.report(queued, [])
            sizes = _Histogram(BATCH_SIZES)
            for size, times in tally.batch_sizes.items():
                sizes.add(size, times)
            sizes.report(batches, [])
            return self._device.stats(), tally.failures, tally.cancellations

        stats, failures, cancellations = run_locked(read)
        for name, meaning, value in (
            ("pending", "Submissions that have not finished.", stats.pending),
            ("memory_live_bytes", "Memory that counts against the limit.", stats.live_bytes),
            ("memory_peak_bytes", "The most live memory so far.", stats.peak_bytes),
            ("memory_idle_bytes", "Memory kept for reuse.", stats.idle_bytes),
            ("memory_limit_bytes", "The memory limit.", stats.memory_limit),
        ):
            yield GaugeMetricFamily(f"{prefix}_{name}", meaning, value)
        for name, meaning, value in (
            ("submissions", "Calls and queue operations that were accepted.", stats.submissions),
            ("failures", "Submissions that failed or timed out.", failures),
            ("cancellations", "Submissions that were cancelled.", cancellations),
        ):
            yield CounterMetricFamily(f"{prefix}_{name}", meaning, value)
        yield from (seconds, queued, batches)

    def describe(self) -> Iterator[Metric]:
        return self.collect()
