"""An HTTP service that embeds texts: FastAPI on uvicorn with uvloop.

    python examples/embedding_service.py --port 8000
    curl localhost:8000/embed --json '{"texts": ["one sentence", "another"]}'

There is no batching code: requests that are waiting together run together.
"""

import argparse
import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Annotated, Any

import uvicorn
from encoder import Encoder, load_encoder
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import timelane as tl
from timelane.metrics import Collector

MAX_BODY_BYTES = 1 << 20
MAX_TEXTS = 128
MAX_CHARACTERS_ON_LOOP = 2000
"""Tokenising fewer takes less time than handing them to a thread."""


class Query(BaseModel, extra="forbid"):
    texts: Annotated[
        list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=MAX_TEXTS)
    ]
    urgent: bool = False


class Answer(BaseModel):
    vectors: list[list[float]]


class Disconnected(Exception):
    pass


async def while_connected(request: Request, work: Awaitable[Any]) -> Any:
    """The result of `work`, which is cancelled if the client leaves. The body must be read."""
    task, left = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((task, left), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise Disconnected
        return task.result()
    finally:
        task.cancel()
        left.cancel()


def make_app(encoder: Encoder, device: tl.Device, timeout: float = 30.0) -> FastAPI:
    """`device` is the one that `encoder` runs on. It is closed when the server has drained."""

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with device:
            yield

    app = FastAPI(title="Embeddings", lifespan=lifespan)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    registry = CollectorRegistry()
    registry.register(Collector(device))

    async def vectors_of(query: Query):
        if sum(map(len, query.texts)) > MAX_CHARACTERS_ON_LOOP:
            # Unlike `asyncio.to_thread`, this counts against the device's `max_pending`.
            with device.queue().call(encoder.tokenize, query.texts) as pending:
                tokens = await pending
        else:
            tokens = encoder.tokenize(query.texts)
        return await encoder.module.invoke(*tokens, priority=int(query.urgent), timeout=timeout)

    @app.post("/embed")
    async def embed(query: Query, request: Request) -> Answer:
        return Answer(vectors=(await while_connected(request, vectors_of(query))).tolist())

    @app.get("/health")
    async def health():
        return {"model": encoder.name, "pending": device.stats().pending}

    @app.get("/metrics")
    async def metrics():
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(tl.Overloaded)
    @app.exception_handler(tl.DeviceClosed)
    @app.exception_handler(TimeoutError)
    async def busy(request, error):
        return JSONResponse({"detail": "too busy; try again"}, 503, {"Retry-After": "1"})

    @app.exception_handler(tl.InputError)
    async def refused(request, error):
        return JSONResponse({"detail": str(error)}, 422)

    @app.exception_handler(RequestValidationError)
    async def invalid(request, error):
        # FastAPI's own answer quotes the input, and fails on what JSON cannot hold, such as NaN.
        problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
        return JSONResponse({"detail": "; ".join(problems[:5])}, 422)

    @app.exception_handler(Disconnected)
    async def gone(request, error):
        return Response(status_code=499)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--max-pending", type=int, default=256, help="more requests get a 503")
    parser.add_argument("--timeout", type=float, default=30.0, help="seconds for one request")
    options = parser.parse_args()
    if options.max_pending < 1 or not options.timeout > 0:
        parser.error("--max-pending and --timeout must be more than 0")

    device = tl.Device(max_pending=options.max_pending)
    app = make_app(load_encoder(device), device, options.timeout)
    uvicorn.run(app, host=options.host, port=options.port, loop="uvloop", access_log=False)


if __name__ == "__main__":
    main()
