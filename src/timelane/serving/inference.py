"""The Open Inference Protocol's request for inference: its inputs, its call and its outputs."""

import contextlib
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import anyio.to_thread
from pydantic import Field, PlainValidator

from .. import Error, InputError, Module
from ..text.scheduler import evicting
from . import tensors
from .exchange import Exchange
from .json_reader import Place, UnreadArray
from .limits import Limits
from .pacing import pace
from .refusals import Refusal
from .replies import Part, Reply
from .service import Served
from .tensors import Array
from .validation import MAX_ITEMS, Name, NoEffect, Schema

JSON_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
"""The one version that each model has."""
MAX_AXES = 32
FEW_OBJECTS = 256
"""A call that takes or gives more strings or maps than this has them converted on a thread."""
BYTES_PER_STRING = 64
"""What Python takes for a string, beside its characters."""

Count = Annotated[int, Field(ge=0, lt=2**63)]


class Parameters(Schema):
    # MLServer's hints that a tensor is what it appears to be.
    no_effect: ClassVar[NoEffect] = {"content_type": ("np", "str")}


class InputParameters(Parameters):
    binary_data_size: Count | None = None


class OutputParameters(Parameters):
    no_effect: ClassVar[NoEffect] = {**Parameters.no_effect, "classification": (0,)}

    binary_data: bool | None = None


class RequestParameters(Parameters):
    no_effect: ClassVar[NoEffect] = {
        **Parameters.no_effect,
        "sequence_id": (0, ""),
        "sequence_start": (False,),
        "sequence_end": (False,),
    }
    ignored = ("priority",)

    binary_data_output: bool = False
    timeout: Count = 0
    """In microseconds. 0 is none."""


def _array(data: Any) -> Any:
    if not isinstance(data, list | UnreadArray):
        raise ValueError("it must be an array")
    return data


class Input(Schema):
    name: Name
    shape: Annotated[list[Count], Field(max_length=MAX_AXES, fail_fast=True)]
    datatype: Name
    data: Annotated[Any, PlainValidator(_array)] = None
    parameters: InputParameters | None = None


class Output(Schema):
    name: Name
    parameters: OutputParameters | None = None


class InferenceRequest(Schema):
    ignored = ("model_name",)  # KServe's client repeats it from the URL.
    item_schemas: ClassVar[Mapping[str, type[Schema]]] = {"inputs": Input, "outputs": Output}
    unread: ClassVar[Place] = ("inputs", None, "data")

    id: Name | None = None
    inputs: Annotated[list[Input], Field(max_length=MAX_ITEMS, fail_fast=True)]
    outputs: Annotated[list[Output], Field(max_length=MAX_ITEMS, fail_fast=True)] | None = None
    parameters: RequestParameters | None = None


_NO_PARAMETERS = RequestParameters()


async def infer(exchange: Exchange, served: Served) -> Reply:
    exchange.admit(served)
    length = _json_length(exchange)
    request = await exchange.parse(InferenceRequest, length)
    options = request.parameters or _NO_PARAMETERS
    wanted = _wanted_outputs(request, served.module, options.binary_data_output)
    request.outputs = None
    inputs = await _read_inputs(exchange, request.inputs, served.module, length)
    outputs = await _call(exchange, served.module, inputs, options.timeout / 1e6 or None)
    outputs = {name: outputs[name] for name in wanted}
    _check_size(outputs, wanted, exchange.service.limits)
    head = {"model_name": served.name, "model_version": VERSION}
    head |= {} if request.id is None else {"id": request.id}
    return await _reply(exchange.new_reply(), head, outputs, wanted)


def _json_length(exchange: Exchange) -> int:
    size = len(exchange.body)
    if (header := exchange.headers.get(JSON_LENGTH.lower().encode())) is None:
        return size
    given = header.decode("latin-1")
    if not (given.isdecimal() and len(given) < 20 and int(given) <= size):
        raise InputError(f"{JSON_LENGTH} is {given!r}, but the body has {size} bytes")
    return int(given)


def _wanted_outputs(request: InferenceRequest, module: Module, is_binary: bool) -> dict[str, bool]:
    """Whether each is to be binary."""
    names, wanted = module.outputs, {}
    for output in request.outputs or ():
        if output.name not in names:
            raise InputError(f"there is no output {output.name!r:.100}, only {list(names)}")
        chosen = None if output.parameters is None else output.parameters.binary_data
        wanted[output.name] = is_binary if chosen is None else chosen
    return wanted or dict.fromkeys(names, is_binary)


def _check_inputs(given: list[Input], module: Module, limits: Limits) -> int:
    """Gives the number of strings in them."""
    names, seen, strings = module.inputs, set(), 0
    for each in given:
        if each.name not in names:
            raise InputError(f"there is no input {each.name!r:.100}, only {list(names)}")
        if each.name in seen:
            raise InputError(f"input {each.name!r} is given twice")
        seen.add(each.name)
        if each.datatype not in tensors.DTYPES:
            raise InputError(f"the datatype {each.datatype:.40} is not in {list(tensors.DTYPES)}")
        # An empty tensor costs its sender nothing, however large its other sizes are.
        if math.prod(filter(None, each.shape)) > (most := limits.max_body_bytes):
            raise Refusal(413, f"input {each.name!r} of shape {each.shape} is over {most} elements")
        strings += math.prod(each.shape) if each.datatype == "BYTES" else 0
    if strings > limits.max_values:
        raise Refusal(413, f"the inputs are over the limit of {limits.max_values} strings")
    return strings


async def _read_inputs(
    exchange: Exchange, given: list[Input], module: Module, json_length: int
) -> dict[str, Array]:
    service, limits = exchange.service, exchange.service.limits
    if strings := _check_inputs(given, module, limits):
        service.bodies.take(min(strings * BYTES_PER_STRING, limits.max_body_bytes), exchange.held)
    inputs: dict[str, Array] = {}
    binary = memoryview(exchange.body)[json_length:]
    # Those that have been parsed go first, so that their lists are gone before anything waits.
    for each in sorted(given, key=lambda each: not isinstance(each.data, list)):
        name, shape, dtype = each.name, each.shape, tensors.DTYPES[each.datatype]
        size = None if each.parameters is None else each.parameters.binary_data_size
        if (size is None) == (each.data is None):
            raise InputError(f"input {name!r} must have either data or a binary_data_size")
        if size is None:
            inputs[name], each.data = await tensors.from_json(name, each.data, shape, dtype), None
            continue
        if size > len(binary):
            raise InputError(f"input {name!r} has {size} bytes, but {len(binary)} are left")
        data, binary = binary[:size], binary[size:]
        if dtype.kind == "O":
            longest = limits.max_string_bytes
            inputs[name] = await tensors.strings_from_binary(name, data, shape, longest)
        else:
            inputs[name] = await tensors.from_binary(name, data, shape, dtype)
    if binary:
        raise InputError(f"the body ends with {len(binary)} bytes that belong to no input")
    return inputs


async def _call(
    exchange: Exchange, module: Module, inputs: dict[str, Array], timeout: float | None
) -> dict[str, Array]:
    given = sum(array.size for array in inputs.values() if array.dtype.kind == "O")
    made = _objects_in_outputs(module, inputs)
    if made > (most := exchange.service.limits.max_values):
        message = f"the outputs are over the limit of {most} strings or maps: send a smaller batch"
        raise Refusal(413, message)
    # A fresh instance, so that no client sees the state that another has left.
    instance = module.instance()
    exchange.held.callback(instance.close)
    if given + made <= FEW_OBJECTS:
        results = await evicting(
            module.device, lambda: instance.invoke(inputs, named=True, timeout=timeout)
        )
        return {name: tensors.as_tensor(result) for name, result in results.items()}

    # A module converts strings and maps one at a time, on its caller's thread.
    async with exchange.service.many_objects:
        pending = await anyio.to_thread.run_sync(lambda: instance.submit(inputs, timeout=timeout))
    with pending:
        with contextlib.suppress(Error):  # `result` raises the call's own error.
            await pending.fence
        async with exchange.service.many_objects:
            return await anyio.to_thread.run_sync(
                lambda: {name: tensors.as_tensor(pending[name].result()) for name in module.outputs}
            )


def _objects_in_outputs(module: Module, inputs: Mapping[str, Array]) -> int:
    """How many strings and maps a call will give. A size that no input names is taken as rows."""
    shapes = [spec.shape for spec in module.outputs.values() if spec.dtype.kind == "O"]
    if not shapes:
        return 0
    rows = max((len(array) for array in inputs.values() if array.ndim), default=1)
    sizes = {
        axis: size
        for name, array in inputs.items()
        for axis, size in zip(module.inputs[name].shape, array.shape, strict=False)
    }
    return sum(
        math.prod(axis if isinstance(axis, int) else sizes.get(axis, rows) for axis in shape)
        for shape in shapes
    )


def _check_size(
    outputs: Mapping[str, Array], is_binary: Mapping[str, bool], limits: Limits
) -> None:
    if sum(array.nbytes for array in outputs.values()) > (most := limits.max_buffered_bytes):
        raise Refusal(413, f"the outputs are over the limit of {most} bytes: send a smaller batch")
    as_json = (array.size for name, array in outputs.items() if not is_binary[name])
    if sum(as_json) > (most := limits.max_json_elements):
        message = f"the outputs are over the limit of {most} elements for JSON: ask for binary data"
        raise Refusal(413, message)


async def _reply(
    reply: Reply,
    head: Mapping[str, str],
    outputs: Mapping[str, Array],
    is_binary: Mapping[str, bool],
) -> Reply:
    blobs: list[Part] = []
    reply.begin_object(head, "outputs")
    reply.add(b"[")
    for index, (name, array) in enumerate(outputs.items()):
        if index:
            await pace(reply.size)
            reply.add(b",")
        entry = {"name": name, "datatype": tensors.DATATYPES[array.dtype], "shape": array.shape}
        if is_binary[name]:
            blobs += (parts := await tensors.to_binary(array))
            reply.add_json(entry | {"parameters": {"binary_data_size": sum(map(len, parts))}})
        else:
            reply.begin_object(entry, "data")
            await tensors.add_as_json(reply, array)
            reply.add(b"}")
    reply.add(b"]}")
    if any(is_binary.values()):
        reply.headers = {"content-type": "application/octet-stream", JSON_LENGTH: str(reply.size)}
    for blob in blobs:
        reply.add(blob)
    return reply
