"""A device's figures, for Prometheus."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter_ns

from prometheus_client import registry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from ...errors import Cancelled, InputError
from ...queues.device import Stats
from ...queues.operation import Batch, Observer, Operation
from ...queues.timeline.steps import from_finalizer, step
from ..calls.call import Call
from ..devices import Device, default_device

SECONDS = [float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5)]
BATCH_SIZES = [2**power for power in range(8)]


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def report(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        names = [*(repr(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = zip(names, itertools.accumulate(self._counts), strict=True)
        family.add_metric(labels, list(buckets), self._sum)


class _Tally(Observer):
    def __init__(self) -> None:
        self.failures = self.cancellations = 0
        self.seconds: dict[str, _Histogram] = defaultdict(lambda: _Histogram(SECONDS))
        self.batch_sizes = _Histogram(BATCH_SIZES)
        self._starts: dict[Operation, int] = {}

    def submitted(self, operation: Operation) -> None:
        if type(operation) is Call:
            self._starts[operation] = perf_counter_ns()

    def settled(self, operation: Operation) -> None:
        if operation.owner is not None:
            return
        start = self._starts.pop(operation, None)
        if isinstance(operation.error, Cancelled):
            self.cancellations += 1
        elif operation.error is not None:
            self.failures += 1
        elif start is not None and isinstance(operation, Call):
            self.seconds[operation.signature.name].add((perf_counter_ns() - start) / 1e9)

    def executed(self, operation: Operation, batch: Batch) -> None:
        self.batch_sizes.add(batch.size)


def _remove(observers: list[Observer], observer: Observer) -> None:
    if observer in observers:
        observers.remove(observer)


class Collector(registry.Collector):
    """Reports on `device`, or on the default one. Register it with a prometheus_client registry.

    It counts from when it is made. To report on several devices, give each its own `namespace`.
    """

    def __init__(self, device: Device | None = None, namespace: str = "timelane") -> None:
        if device is not None and not isinstance(device, Device):
            raise InputError(f"Collector takes a tl.Device or None, but got {device!r}")
        self._device, self._namespace = device or default_device(), namespace
        self._tally = _Tally()
        observers = self._device.ledger.observers
        step(observers.append, self._tally)
        weakref.finalize(self, from_finalizer, partial(_remove, observers, self._tally))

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

        def read() -> tuple[Stats, int, int]:
            for function, histogram in tally.seconds.items():
                histogram.report(seconds, [function])
            tally.batch_sizes.report(batches, [])
            return self._device.stats(), tally.failures, tally.cancellations

        stats, failures, cancellations = step(read)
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
        yield from (seconds, batches)

    def describe(self) -> Iterator[Metric]:
        return self.collect()
