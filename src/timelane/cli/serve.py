"""`timelane serve`. What only it needs is imported when it runs, since that is an extra."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from ..errors import InputError
from ..runtime.devices import Device
from ..serving.limits import MIB, Limits
from ..support import hub
from ..support.terminal import showing
from .display import note
from .options import Adapter, Lanes, Trusted

DEFAULT = Limits()


def serve(
    models: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]MODEL...",
            help="A text model's folder or hf:owner/name, "
            "or any .onnx, .tlm or .pt2 file or hf:owner/name/file.",
        ),
    ],
    host: Annotated[str, Option(help="0.0.0.0 listens on every interface.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    files: Annotated[
        list[str] | None,
        Option(
            "--file",
            metavar="[NAME=]FILE",
            help="A text model's ONNX or safetensors file. Repeatable.",
        ),
    ] = None,
    precision: Annotated[
        Literal["highest", "high", "medium", "low"] | None,
        Option(help="A lower one is faster, and less exact.", show_default="highest"),
    ] = None,
    weights: Annotated[
        Literal["int8", "int4"] | None, Option(help="Quantise the checkpoints of text models.")
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="TIMELANE_API_KEY", help="Require this bearer token.")
    ] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut texts that are too long to embed, rerank or classify.")
    ] = False,
    token_ids: Annotated[
        bool, Option("--token-ids", help="Accept texts as token ids, taken as the model's own.")
    ] = False,
    trusted: Trusted = False,
    kind: Annotated[Literal["cpu", "gpu"], Option("--device", help="Where models run.")] = "cpu",
    adapter: Adapter = None,
    lanes: Lanes = None,
    memory_mib: Annotated[
        int | None,
        Option(
            min=1,
            help="Memory for calls and caches.",
            show_default="half of the memory, or 4096 on a GPU",
        ),
    ] = None,
    max_requests: Annotated[
        int, Option(min=1, help="Requests under way for one model. More get a 503.")
    ] = DEFAULT.max_requests,
    max_connections: Annotated[int, Option(min=1, help="Open connections. More get a 503.")] = 2048,
    max_streams: Annotated[
        int, Option(min=1, help="Texts that one model generates at once. More get a 503.")
    ] = DEFAULT.max_streams,
    max_batch: Annotated[
        int, Option(min=1, help="Texts or documents in one request.")
    ] = DEFAULT.max_batch,
    max_tokens: Annotated[
        int, Option(min=1, help="Tokens generated for one text.")
    ] = DEFAULT.max_tokens,
    max_body_mib: Annotated[
        int, Option(min=1, help="The size of a request's body.")
    ] = DEFAULT.max_body_bytes // MIB,
    max_json_mib: Annotated[
        int, Option(min=1, help="The size of the JSON in a body.")
    ] = DEFAULT.max_json_bytes // MIB,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The time for one request.")
    ] = DEFAULT.timeout,
    grace: Annotated[
        float, Option(metavar="SECONDS", help="The time that requests get after SIGTERM.")
    ] = 20,
    access_log: Annotated[bool, Option("--access-log", help="Log each request.")] = False,
) -> None:
    """Serve models over HTTP, to the clients of OpenAI, TEI, Cohere and KServe."""
    try:
        from ..serving.app import app_for, check_settings, is_text_model, load_model
        from ..serving.server import Server, listen, url_of
        from ..serving.service import Service
    except ModuleNotFoundError as error:
        raise InputError(f"serving needs {error.name}: pip install 'timelane[serve]'") from None

    if not 0 <= grace < math.inf:
        raise BadParameter("it must be a number from 0 up", param_hint="'--grace'")
    limits = Limits(
        max_requests=max_requests,
        max_streams=max_streams,
        max_batch=max_batch,
        max_tokens=max_tokens,
        max_body_bytes=max_body_mib * MIB,
        max_json_bytes=max_json_mib * MIB,
        timeout=timeout,
    )
    sources = _by_name(models)
    text_models = [name for name, source in sources.items() if is_text_model(source)]
    chosen = _files_by_name(files or (), text_models)
    if weights and not text_models:
        raise BadParameter("it is for text models, and there is none", param_hint="'--weights'")
    check_settings(sources, api_key)
    memory_limit = memory_mib and memory_mib * MIB
    with (
        listen(host, port) as listener,
        Device(kind, lanes, memory_limit, adapter=adapter) as device,
    ):
        service = Service(device, api_key, limits, truncate=truncate, token_ids=token_ids)
        server = Server(app_for(service), listener, grace, max_connections, access_log)
        url = url_of(listener)
        note(f"Listening on port {listener.getsockname()[1]}, while the models load")
        with server.in_background() as wait_for_good:
            loaded = {}
            for name, source in sources.items():
                with showing(f"loading {name}"):
                    loaded[name] = load_model(
                        source, chosen.get(name), device, trusted, precision, weights
                    )
                note(f"Loaded {name} ({type(loaded[name]).__name__})")
            service.idle_memory.freeze_heap()
            service.set_models(loaded)
            note(f"Serving on {url}")
            wait_for_good()


def _by_name(arguments: Iterable[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for argument in arguments:
        name, is_named, source = argument.partition("=")
        if not is_named or os.path.exists(argument):
            name, source = _default_name(argument), argument
        if name in sources:
            raise BadParameter(f"two models are named {name!r}: name each, as in NAME={source}")
        if not source.startswith(hub.PREFIX) and not os.path.exists(source):
            hint = f"; for the hub, write hf:{source}" if hub.is_repository(f"hf:{source}") else ""
            raise InputError(f"there is no file or folder {source!r}{hint}")
        sources[name] = source
    return sources


def _default_name(source: str) -> str:
    if hub.is_repository(source):
        return source.removeprefix(hub.PREFIX).partition("@")[0]
    path = Path(os.path.abspath(source))
    return path.name if path.is_dir() else path.stem


def _files_by_name(arguments: Iterable[str], text_models: list[str]) -> dict[str, str]:
    files = {}
    for argument in arguments:
        name, _, file = argument.rpartition("=")
        name = name or (text_models[0] if len(text_models) == 1 else "")
        if name not in text_models:
            problem = f"write NAME={file}, with the name of a text model: {text_models}"
            raise BadParameter(problem, param_hint="'--file'")
        files[name] = file
    return files
