"""What a connection may send, how long it may take, and pipelining. On asyncio and on uvloop."""

import asyncio
import contextlib
import json
import random
import socket
import time

import h11
import numpy as np
import pytest
import uvicorn

import timelane as tl
from helpers.servers import serving
from helpers.systems import WINDOWS
from helpers.waiting import until
from timelane.serving import connection, replies, server
from timelane.support.internals import uvicorn_http

pytestmark = pytest.mark.anyio

HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
FILL = 4_000_000
"""Floats in a response that is more than the system's buffers take."""


@pytest.fixture(params=["asyncio"] if WINDOWS else ["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


@pytest.fixture(scope="module")
def models(shared_device):
    programs = {"negate": lambda x: -x, "fill": lambda x: np.tile(x[None], FILL)}
    return {name: tl.compile(f, tl.Spec(()), device=shared_device) for name, f in programs.items()}


def body_of(value, padding=b"", **others):
    tensor = {"name": "x", "datatype": "FP32", "shape": [], "data": [value]}
    return padding + json.dumps({"inputs": [tensor], **others}).encode()


def head_of(model, *headers):
    lines = [b"POST /v2/models/%s/infer HTTP/1.1" % model.encode(), b"Host: a", *headers]
    return b"\r\n".join([*lines, b"", b""])


def infer(model, body, *headers):
    return head_of(model, b"Content-Length: %d" % len(body), *headers) + body


LARGE_ANSWER = infer("fill", body_of(1, parameters={"binary_data_output": True}))


@contextlib.asynccontextmanager
async def connected(served, data=b""):
    """The streams, and the server's own end."""
    others = set(served.server.acceptor.connections)
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    with contextlib.closing(writer):
        await until(lambda: served.server.acceptor.connections - others)
        (theirs,) = served.server.acceptor.connections - others
        await until(lambda: theirs.get_extra_info("socket"))
        writer.write(data)
        yield reader, writer, theirs


async def response(reader):
    """The status and the JSON."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.lower().partition(b"content-length:")[2].split()[0])
    return int(head[9:12]), json.loads(await reader.readexactly(length))


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (HEALTH[:-2] + b"a: b\r\n" * 99 + b"\r\n", 200),
        (HEALTH[:-2] + b"a: b\r\n" * 100 + b"\r\n", 431),
        (HEALTH[:-2] + b"a: " + b"b" * 65_000 + b"\r\n\r\n", 200),
        (HEALTH[:-2] + b"a: " + b"b" * 1_000_000, 431),
        (b"GET /" + b"a" * 9000, 414),
        (head_of("negate", b"Transfer-Encoding: chunked") + b"0\r\na: " + b"b" * 99_000, 431),
        (b"\x16\x03\x01", 400),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400),
        (infer("negate", body_of(1), b"Connection: Upgrade", b"Upgrade: h2c"), 200),
    ],
    ids=lambda value: str(len(value) if isinstance(value, bytes) else value),
)
async def test_limits_on_the_head(models, data, status):
    async with serving(models) as served, connected(served, data) as (reader, _, _):
        found, content = await response(reader)
        assert (found, "error" in content) == (status, status != 200)
        assert status == 200 or await reader.read() == b""


async def test_a_trailer_is_no_header(models):
    chunk = b"%x\r\n%s\r\n" % (len(body_of(1)), body_of(1))
    request = head_of("negate", b"Transfer-Encoding: chunked") + chunk
    request += b"0\r\nAuthorization: Bearer key\r\n\r\n"
    async with serving(models, api_key="key") as served, connected(served) as (reader, _, theirs):
        theirs.data_received(request)
        assert (await response(reader))[0] == 401


@pytest.mark.parametrize("before", [b"", HEALTH, HEALTH + b"\r\n"])
async def test_a_silent_connection_is_closed(models, monkeypatch, before):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.2)
    async with serving(models) as served, connected(served, before) as (reader, _, _):
        assert (await reader.read()).count(b"200 OK") == bool(before)


async def test_a_silent_connection_gives_way_sooner_at_the_limit(models):
    async with serving(models) as served, connected(served) as (reader, _, theirs):
        later = time.monotonic() + connection.CROWDED_SECONDS + 1
        theirs.check_time(later, is_crowded=False)
        assert not theirs.is_closing()
        theirs.check_time(later, is_crowded=True)
        assert await reader.read() == b""


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"GET /health HTTP/1.1\r\na:", b"408"),
        (head_of("negate", b"Content-Length: 60000"), b"408"),
        (head_of("negate", b"Content-Length: 999999999"), b"413"),
    ],
    ids=["head", "body", "refused body"],
)
async def test_a_client_that_dribbles_is_cut_off(models, start, status):
    async with (
        serving(models, body_timeout=0.1) as served,
        connected(served, start) as (reader, writer, _),
    ):
        reading = asyncio.ensure_future(reader.read())
        while not (await asyncio.wait([reading], timeout=0.02))[0]:
            writer.write(b" ")
        assert reading.result().startswith(b"HTTP/1.1 " + status)


@pytest.mark.parametrize("limit", ["timeout", "body_timeout"])
async def test_a_response_that_is_not_read_is_dropped(models, limit):
    async with (
        serving(models, **{limit: 0.5}) as served,
        connected(served, LARGE_ANSWER) as (reader, _, _),
    ):
        await until(lambda: not served.server.acceptor.connections)
        assert (served.service.replies.used, served.service.models["fill"].requests.used) == (0, 0)
        with pytest.raises(ConnectionResetError):
            await reader.readexactly(4 * FILL)


async def test_unread_responses_share_a_limit(models):
    async with serving(models, max_body_bytes=FILL // 2) as served:
        async with connected(served, LARGE_ANSWER) as (_, _, first):
            await until(lambda: first._is_writing_paused)
            assert first._transport.get_write_buffer_size() < 2 * replies.PIECE_BYTES
            async with connected(served, LARGE_ANSWER) as (reader, _, _):
                assert (await response(reader))[0] == 503
            async with connected(served, infer("negate", body_of(1))) as (reader, _, _):
                assert (await response(reader))[0] == 200
        await until(lambda: not served.service.replies.used)


def random_requests(count, draw):
    """As h11 writes them: with a length or in chunks, and with blank lines in their bodies."""
    data = b""
    for value in range(count):
        body = body_of(value, draw.choice([b"", b"\r\n\r\n", b" \n\n" * 9, b" " * 70_000]))
        framing = draw.choice(
            [("Content-Length", str(len(body))), ("Transfer-Encoding", "chunked")]
        )
        client, cut = h11.Connection(h11.CLIENT), draw.randrange(1, len(body))
        target, headers = "/v2/models/negate/infer", [("Host", "a"), framing]
        data += client.send(h11.Request(method="POST", target=target, headers=headers))
        data += client.send(h11.Data(body[:cut])) + client.send(h11.Data(body[cut:]))
        data += client.send(h11.EndOfMessage()) + draw.choice([b"", b"\r\n"])
    return data


@pytest.mark.parametrize("seed", range(3))
async def test_pipelined_requests_are_answered_in_order_however_they_arrive(models, seed):
    draw = random.Random(seed)
    data = random_requests(30, draw)
    async with serving(models) as served, connected(served) as (reader, _, theirs):
        while data:
            size = draw.choice([1, 2, 50, 500] if data[:9].strip(b" ") else [9000])
            theirs.data_received(data[:size])
            data = data[size:]
            assert not theirs._http.pipeline
            await asyncio.sleep(0)
        for value in range(30):
            assert (await response(reader))[1]["outputs"][0]["data"] == [-value]


@pytest.mark.parametrize("behind", [1, 20_000])
async def test_a_client_that_leaves_has_its_work_cancelled_though_it_pipelined(
    held, monkeypatch, behind
):
    monkeypatch.setattr(connection, "PIPELINE_SECONDS", 0)
    async with serving({"held": held.module}) as served:
        async with connected(served, infer("held", body_of(1)) * (1 + behind)):
            await until(lambda: held.entered)
        await until(lambda: held.cancelled and not served.server.acceptor.connections)
    assert held.entered == 1


async def test_a_client_that_pipelined_too_much_gets_one_answer_and_is_closed(held, monkeypatch):
    monkeypatch.setattr(connection, "PIPELINE_SECONDS", 0)
    async with (
        serving({"held": held.module}) as served,
        connected(served, infer("held", body_of(1)) * 2000) as (reader, _, theirs),
    ):
        await until(lambda: theirs._is_discarding)
        held.gate.signal(1)
        assert (await reader.read()).count(b"200 OK") == 1


async def test_nagles_algorithm_is_off(models):
    async with serving(models) as served, connected(served) as (_, _, theirs):
        assert theirs.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_a_uvicorn_that_works_otherwise_is_named_at_the_start(models, monkeypatch):
    monkeypatch.setattr(uvicorn_http.HttpToolsProtocol, "data_received", lambda *_: None)
    with pytest.raises(ImportError, match=f"uvicorn {uvicorn.__version__}"):
        async with serving(models):
            pass
