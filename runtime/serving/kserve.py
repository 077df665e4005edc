"""The Open Inference Protocol (KServe v2) over HTTP, with the binary tensor extension."""

import importlib.metadata
import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field
from starlette.responses import Response
from starlette.routing import Route

from ...errors import InputError
from ...frontends.capture.spec import Spec
from ...scheduler.ir.program import MAX_RANK, Array
from . import tensors
from .exchange import Endpoint, Exchange, Handler, json_response, to_json
from .limits import Limits
from .refusals import Refusal, unsupported
from .service import Served, Service

JSON_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
"""The one version that each model has."""
UNSUPPORTED = ("classification", "priority", "sequence_id", "shared_memory_region")
"""The parameters of Triton's other extensions. The protocol lets a client add any of its own."""

Count = Annotated[int, Field(ge=0, lt=2**63)]


class Parameters(BaseModel, strict=True, extra="allow"):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: Count = 0
    """In microseconds. 0 is none."""


class Part(BaseModel, strict=True):
    parameters: Parameters | None = None

    def options(self) -> Parameters:
        options = self.parameters or Parameters()
        for name in UNSUPPORTED:
            if (options.model_extra or {}).get(name):
                raise unsupported(f"the parameter {name}")
        return options


class Input(Part):
    name: str
    shape: Annotated[list[Count], Field(max_length=MAX_RANK, fail_fast=True)]
    datatype: str
    data: list[Any] | None = None


class Output(Part):
    name: str


class InferenceRequest(Part):
    id: str | None = None
    inputs: Annotated[list[Input], Field(max_length=10_000, fail_fast=True)]
    outputs: Annotated[list[Output], Field(max_length=10_000, fail_fast=True)] | None = None


def describe(refusal: Refusal) -> dict[str, str]:
    return {"error": str(refusal)}


def routes(service: Service) -> list[Route]:
    def route(path: str, handler: Handler, method: str = "GET", **options: Any) -> Route:
        return Route(path, Endpoint(service, handler, describe, **options), methods=[method])

    # A name may hold slashes, so the longer patterns come first.
    model_routes = [
        each
        for model in ("/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}")
        for each in (
            route(f"{model}/infer", infer, "POST", label="infer"),
            route(f"{model}/ready", model_ready),
            route(f"{model}/config", model_config),
            route(model, model_metadata),
        )
    ]
    return [
        *model_routes,
        route("/v2", server_metadata),
        route("/v2/health/live", live, is_public=True),
        route("/v2/health/ready", ready, is_public=True),
        route("/health", ready, is_public=True),
        route("/v2/repository/index", repository_index, "POST"),
    ]


async def live(exchange: Exchange) -> Response:
    return json_response({"live": True})


async def ready(exchange: Exchange) -> Response:
    return json_response({"ready": True})


async def server_metadata(exchange: Exchange) -> Response:
    version = importlib.metadata.version("timelane")
    return json_response(
        {"name": "timelane", "version": version, "extensions": ["binary_tensor_data"]}
    )


async def repository_index(exchange: Exchange) -> Response:
    names = exchange.service.models
    return json_response([{"name": name, "version": VERSION, "state": "READY"} for name in names])


async def model_ready(exchange: Exchange) -> Response:
    return json_response({"name": _served(exchange).name, "ready": True})


async def model_metadata(exchange: Exchange) -> Response:
    def listed(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "datatype": tensors.DATATYPES[spec.dtype], "shape": _sizes(spec)}
            for name, spec in specs.items()
        ]

    served = _served(exchange)
    signature = {"inputs": listed(served.module.inputs), "outputs": listed(served.module.outputs)}
    return json_response(
        {"name": served.name, "versions": [VERSION], "platform": "timelane", **signature}
    )


async def model_config(exchange: Exchange) -> Response:
    """Triton's form of the metadata, which many of its clients read before they call."""

    def listed(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
        types = (tensors.DATATYPES[s.dtype].replace("BYTES", "STRING") for s in specs.values())
        return [
            {"name": name, "data_type": f"TYPE_{datatype}", "dims": _sizes(spec)}
            for (name, spec), datatype in zip(specs.items(), types, strict=True)
        ]

    served = _served(exchange)
    signature = {"input": listed(served.module.inputs), "output": listed(served.module.outputs)}
    return json_response(
        {"name": served.name, "platform": "timelane", "max_batch_size": 0, **signature}
    )


async def infer(exchange: Exchange) -> Response:
    served, limits = _served(exchange), exchange.service.limits
    exchange.admit(served)
    length = _json_length(exchange)
    request = exchange.parse(InferenceRequest, length)
    wanted = _wanted_outputs(request, served)
    inputs = _read_inputs(request, memoryview(exchange.body)[length:], limits)
    timeout = request.options().timeout / 1e6 or None
    # A fresh instance, so that no client sees the state that another has left.
    instance = served.module.instance()
    exchange.held.callback(instance.close)
    results = await instance.invoke(inputs, named=True, timeout=timeout)
    outputs = {name: tensors.as_tensor(results[name]) for name in wanted}
    _check_size(outputs, wanted, limits)
    head = {"model_name": served.name, "model_version": VERSION}
    return _response(head if request.id is None else head | {"id": request.id}, outputs, wanted)


def _served(exchange: Exchange) -> Served:
    path = exchange.request.path_params
    served = exchange.service.find(path["name"])
    if path.get("version", VERSION) != VERSION:
        raise Refusal(404, f"the model {served.name!r} has only version {VERSION}")
    return served


def _sizes(spec: Spec) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in spec.shape]


def _json_length(exchange: Exchange) -> int:
    size = len(exchange.body)
    given = exchange.request.headers.get(JSON_LENGTH, str(size))
    if not (given.isdecimal() and len(given) < 20 and int(given) <= size):
        raise InputError(f"{JSON_LENGTH} is {given!r}, but the body has {size} bytes")
    return int(given)


def _wanted_outputs(request: InferenceRequest, served: Served) -> dict[str, bool]:
    """Whether each is to be binary."""
    names, is_binary = served.module.outputs, request.options().binary_data_output
    wanted = {}
    for output in request.outputs or ():
        if output.name not in names:
            raise InputError(f"there is no output {output.name!r:.100}, only {list(names)}")
        chosen = output.options().binary_data
        wanted[output.name] = is_binary if chosen is None else chosen
    return wanted or dict.fromkeys(names, is_binary)


def _read_inputs(request: InferenceRequest, binary: memoryview, limits: Limits) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    for given in request.inputs:
        name, shape, size = given.name, given.shape, given.options().binary_data_size
        if name in inputs:
            raise InputError(f"input {name!r} is given twice")
        if (dtype := tensors.DTYPES.get(given.datatype)) is None:
            raise InputError(f"the datatype {given.datatype:.40} is not in {list(tensors.DTYPES)}")
        # An empty tensor costs its sender nothing, however large its other sizes are.
        most = limits.max_json_elements if dtype.kind == "O" else limits.max_body_bytes
        if math.prod(filter(None, shape)) > most:
            raise Refusal(413, f"input {name!r} of shape {shape} is over {most} elements")
        if size is not None and given.data is None:
            if size > len(binary):
                raise InputError(f"input {name!r} has {size} bytes, but {len(binary)} are left")
            inputs[name] = tensors.from_binary(name, binary[:size], shape, dtype)
            binary = binary[size:]
        elif size is None and given.data is not None:
            inputs[name], given.data = tensors.from_json(name, given.data, shape, dtype), None
        else:
            raise InputError(f"input {name!r} must have either data or a binary_data_size")
    if binary:
        raise InputError(f"the body ends with {len(binary)} bytes that belong to no input")
    return inputs


def _check_size(
    outputs: Mapping[str, Array], is_binary: Mapping[str, bool], limits: Limits
) -> None:
    if sum(array.nbytes for array in outputs.values()) > (most := limits.max_buffered_bytes):
        raise Refusal(413, f"the outputs are over the limit of {most} bytes: send a smaller batch")
    as_json = (array.size for name, array in outputs.items() if not is_binary[name])
    if sum(as_json) > (most := limits.max_json_elements):
        message = f"the outputs are over the limit of {most} elements for JSON: ask for binary data"
        raise Refusal(413, message)


def _response(
    head: Mapping[str, str], outputs: Mapping[str, Array], is_binary: Mapping[str, bool]
) -> Response:
    listed, blobs = [], []
    for name, array in outputs.items():
        datatype = tensors.DATATYPES[array.dtype]
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if is_binary[name]:
            blobs.append(tensors.to_binary(array))
            listed.append(entry | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            listed.append(entry | {"data": array.reshape(-1).tolist()})
    text = to_json({**head, "outputs": listed})
    if not blobs:
        return Response(text, media_type="application/json")
    headers = {JSON_LENGTH: str(len(text))}
    return Response(b"".join([text, *blobs]), 200, headers, "application/octet-stream")
