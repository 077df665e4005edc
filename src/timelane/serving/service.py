"""What the requests of one application share: its models, and how much of each limit is in use."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Mapping
from dataclasses import dataclass

from .. import Device, Module
from ..text.model import TextModel
from .batches import Batches
from .deadlines import Deadlines
from .idle_memory import IdleMemory
from .limits import Limits
from .metrics import Metrics
from .quotas import Quota
from .refusals import Refusal

SHUTTING_DOWN = "the server is shutting down"


@dataclass(frozen=True)
class Served:
    name: str
    model: Module | TextModel
    requests: Quota
    streams: Quota
    batches: Batches

    @property
    def module(self) -> Module:
        return self.model if isinstance(self.model, Module) else self.model.module


class Service:
    """It is used from one asyncio event loop."""

    def __init__(
        self,
        device: Device | None,
        api_key: str | None,
        limits: Limits,
        *,
        truncate: bool = False,
        token_ids: bool = False,
    ) -> None:
        self.limits, self.metrics, self.created = limits, Metrics(device), int(time.time())
        self.truncates, self.takes_token_ids = truncate, token_ids
        self.bodies = Quota(limits.max_buffered_bytes, "bytes in the bodies of requests")
        self.replies = Quota(limits.max_unsent_bytes, "bytes in responses that are not yet read")
        self.many_objects = asyncio.Lock()
        """Held by the one request that may make a great many Python objects."""
        self.idle_memory = IdleMemory(self._is_busy)
        self.models: Mapping[str, Served] = {}
        self._api_key = None if api_key is None else api_key.encode()
        self._under_way: set[Deadlines] = set()
        self.is_draining = False

    def set_models(self, models: Mapping[str, Module | TextModel]) -> None:
        """From any thread. Until then, the server is live but not ready."""
        self.models = {name: self._serve(name, model) for name, model in models.items()}
        self.idle_memory.devices = {served.module.device for served in self.models.values()}

    def _serve(self, name: str, model: Module | TextModel) -> Served:
        requests = Quota(self.limits.max_requests, f"requests for {name}")
        streams = Quota(self.limits.max_streams, f"streams for {name}")
        self.metrics.in_flight.labels(name).set_function(lambda: requests.used)
        self.metrics.streams.labels(name).set_function(lambda: streams.used)
        return Served(name, model, requests, streams, Batches())

    def _is_busy(self) -> bool:
        return any(served.requests.used for served in self.models.values())

    def ready_models(self) -> Mapping[str, Served]:
        if not self.models:
            raise Refusal(503, "the models are still loading")
        return self.models

    def find(self, name: str) -> Served:
        if name not in self.ready_models():
            message = f"there is no model {name!r:.100}, only {list(self.models)}"
            raise Refusal(404, message, "model", "model_not_found")
        return self.models[name]

    def authorize(self, header: bytes) -> None:
        """`header` is a request's Authorization."""
        scheme, _, given = header.partition(b" ")
        if self._api_key is not None and not (
            hmac.compare_digest(given.strip(), self._api_key) and scheme.lower() == b"bearer"
        ):
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            raise Refusal(401, message, code="invalid_api_key")

    def enter(self, deadlines: Deadlines, until: contextlib.ExitStack) -> None:
        """Start the clock for a request."""
        if self.is_draining:
            raise Refusal(503, SHUTTING_DOWN)
        seconds = self.limits.timeout
        deadlines.set("timeout", seconds, 503, f"the request took over the limit of {seconds:g} s")
        self._under_way.add(deadlines)
        until.callback(self._under_way.remove, deadlines)

    def drain(self, grace: float) -> None:
        """Refuse new requests, and give those that are under way `grace` seconds more."""
        self.is_draining = True
        for deadlines in self._under_way:
            deadlines.set("grace", grace, 503, SHUTTING_DOWN)
