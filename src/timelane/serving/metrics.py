"""A server's figures for Prometheus, beside those of its device."""

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .. import Device
from ..metrics import Collector

SECONDS = [float(f"{step}e{power}") for power in range(-4, 3) for step in (1, 2.5, 5)]
"""The buckets of a request's duration, which go past the default timeout."""


class Metrics:
    """A label is the name of a served model or route, so no client can add a series."""

    def __init__(self, device: Device | None) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(Collector(device))
        ProcessCollector(registry=registry)
        requests = Counter(
            "timelane_requests",
            "Requests for inference that have ended.",
            ["model", "route", "status"],
            registry=registry,
        )
        seconds = Histogram(
            "timelane_request_seconds",
            "Time from the headers to the end of the response, of requests that succeeded.",
            ["model", "route"],
            registry=registry,
            buckets=SECONDS,
        )
        first_token_seconds = Histogram(
            "timelane_time_to_first_token_seconds",
            "Time from the headers to the first token of each text that was generated.",
            ["model"],
            registry=registry,
            buckets=SECONDS,
        )
        self.in_flight = Gauge(
            "timelane_requests_in_flight", "Requests under way.", ["model"], registry=registry
        )
        self.streams = Gauge(
            "timelane_streams", "Texts that are being generated.", ["model"], registry=registry
        )
        tokens = Counter(
            "timelane_tokens",
            "Tokens read (prompt) and generated (completion).",
            ["model", "kind"],
            registry=registry,
        )
        # Each gives the series for its labels, which the library takes microseconds to find.
        self.requests = functools.cache(requests.labels)
        self.seconds = functools.cache(seconds.labels)
        self.first_token_seconds = functools.cache(first_token_seconds.labels)
        self.tokens = functools.cache(tokens.labels)
