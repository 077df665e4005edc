"""The Open Inference Protocol (KServe v2) over HTTP, with the binary tensor extension."""

import functools
import importlib.metadata
from collections.abc import Mapping
from typing import Any

from starlette.routing import Route

from .. import Spec
from . import inference, tensors
from .exchange import Endpoint, Exchange, Handler
from .inference import VERSION
from .refusals import Refusal
from .replies import Reply, json_reply
from .service import Served, Service


def describe(refusal: Refusal) -> dict[str, str]:
    return {"error": str(refusal)}


def routes(service: Service) -> list[Route]:
    def route(path: str, handler: Handler, method: str = "GET", **options: Any) -> Route:
        return Route(path, Endpoint(service, handler, describe, **options), methods=[method])

    # A name may hold slashes, so the longer patterns come first.
    models = "/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}"
    descriptions = {"/ready": model_ready, "/config": model_config, "": model_metadata}
    return [
        *(route(f"{model}/infer", infer, "POST", label="infer") for model in models),
        *(route(model + end, each) for model in models for end, each in descriptions.items()),
        route("/v2", server_metadata),
        route("/v2/health/live", live, is_public=True),
        route("/v2/health/ready", ready, is_public=True),
        route("/health", ready, is_public=True),
        route("/v2/repository/index", repository_index, "POST"),
    ]


async def live(exchange: Exchange) -> Reply:
    return json_reply({"live": True})


async def ready(exchange: Exchange) -> Reply:
    exchange.service.ready_models()
    return json_reply({"ready": True})


async def server_metadata(exchange: Exchange) -> Reply:
    return json_reply(
        {"name": "timelane", "version": _release(), "extensions": ["binary_tensor_data"]}
    )


async def repository_index(exchange: Exchange) -> Reply:
    names = exchange.service.ready_models()
    return json_reply([{"name": name, "version": VERSION, "state": "READY"} for name in names])


async def model_ready(exchange: Exchange) -> Reply:
    return json_reply({"name": _served(exchange).name, "ready": True})


async def model_metadata(exchange: Exchange) -> Reply:
    def listed(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "datatype": tensors.DATATYPES[spec.dtype], "shape": _sizes(spec)}
            for name, spec in specs.items()
        ]

    served = _served(exchange)
    signature = {"inputs": listed(served.module.inputs), "outputs": listed(served.module.outputs)}
    return json_reply(
        {"name": served.name, "versions": [VERSION], "platform": "timelane", **signature}
    )


async def model_config(exchange: Exchange) -> Reply:
    """Triton's form of the metadata, which many of its clients read before they call."""

    def listed(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
        types = (tensors.DATATYPES[s.dtype].replace("BYTES", "STRING") for s in specs.values())
        return [
            {"name": name, "data_type": f"TYPE_{datatype}", "dims": _sizes(spec)}
            for (name, spec), datatype in zip(specs.items(), types, strict=True)
        ]

    served = _served(exchange)
    signature = {"input": listed(served.module.inputs), "output": listed(served.module.outputs)}
    return json_reply(
        {"name": served.name, "platform": "timelane", "max_batch_size": 0, **signature}
    )


async def infer(exchange: Exchange) -> Reply:
    return await inference.infer(exchange, _served(exchange))


def _served(exchange: Exchange) -> Served:
    path = exchange.path_parameters
    served = exchange.service.find(path["name"])
    if path.get("version", VERSION) != VERSION:
        raise Refusal(404, f"the model {served.name!r} has only version {VERSION}")
    return served


def _sizes(spec: Spec) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in spec.shape]


@functools.cache
def _release() -> str:
    return importlib.metadata.version("timelane")
