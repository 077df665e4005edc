import gzip
import json

import numpy as np
import onnx
import pytest
import tritonclient.http.aio as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import timelane as tl
from helpers.servers import serving

pytestmark = pytest.mark.anyio

DTYPES = ["bool", "uint8", "int16", "int32", "uint64", "int64", "float16", "float32", "float64"]
LABELS = """<ir_version: 8, opset_import: ["ai.onnx.ml" : 2]>
    labels (string[n] word, float[n, 2] scores) => (string[n] other, seq(map(int64, float)) maps) {
        other = ai.onnx.ml.LabelEncoder<keys_strings = ["é"], values_strings = ["駅"]>(word)
        maps = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(scores)
    }"""


@pytest.fixture(scope="module")
async def served():
    total, table = tl.State(np.float32(0)), np.arange(5, dtype="float32")

    def add(x):
        total.set(total.get() + x)
        return {"total": total.get()}

    def pick(x, at):
        return {"twice": x * 2, "picked": tl.asarray(table)[at]}

    def square(x):
        return (x[:, None] * x).cumsum(0)[-1]

    with tl.Device("reference", memory_limit=1 << 20) as device:
        programs = {
            **{dtype: (lambda x: {"y": x[::-1]}, tl.Spec(("n", 2), dtype)) for dtype in DTYPES},
            "us/pick": (pick, tl.Spec(("n", "m")), tl.Spec((), "int64")),
            "outer": (lambda x: x[:, None] * x, tl.Spec("n")),
            "add": (add, tl.Spec(())),
            "square": (square, tl.Spec("n")),
            "labels": (onnx.parser.parse_model(LABELS),),
        }
        models = {name: tl.compile(*each, device=device) for name, each in programs.items()}
        async with serving(models, device, max_body_bytes=10**5, max_json_bytes=10**4) as served:
            yield served


@pytest.fixture(scope="module")
async def client(served):
    async with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
        yield client


def inputs_of(is_binary=True, **arrays):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, is_binary)
    return inputs


async def test_health_and_metadata(client):
    assert await client.is_server_live() and await client.is_server_ready()
    assert "binary_tensor_data" in (await client.get_server_metadata())["extensions"]
    assert await client.is_model_ready("us/pick") and await client.is_model_ready("add", "1")
    assert not await client.is_model_ready("pick") and not await client.is_model_ready("add", "2")
    assert (await client.get_model_metadata("us/pick", "1"))["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, -1]},
        {"name": "at", "datatype": "INT64", "shape": []},
    ]
    first = (await client.get_model_config("labels"))["input"][0]
    assert first == {"name": "word", "data_type": "TYPE_STRING", "dims": [-1]}
    assert "add" in [each["name"] for each in await client.get_model_repository_index()]


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
async def test_each_type_comes_back_exactly(client, dtype, is_binary):
    kind = np.dtype(dtype).kind
    ends = [np.iinfo(dtype).min, np.iinfo(dtype).max] if kind in "iu" else [np.nan, -np.inf]
    x = np.array([[0, 1.1], [1, 0]], dtype)
    x[1] = ends
    outputs = [triton.InferRequestedOutput("y", is_binary)]
    for given in (x, x[:0]):
        inputs = inputs_of(is_binary or dtype == "float16", x=given)  # The client has no other way.
        result = await client.infer(dtype, inputs, outputs=outputs)
        np.testing.assert_array_equal(result.as_numpy("y"), given[::-1], strict=True)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
async def test_binary_and_json_mix(client, compression):
    x = np.ones((2, 3), "float32")
    result = await client.infer(
        "us/pick",
        inputs_of(False, at=np.array(3)) + inputs_of(x=x),
        outputs=[
            triton.InferRequestedOutput("picked", False),
            triton.InferRequestedOutput("twice"),
        ],
        request_id="é7",
        timeout=2**62,
        priority=2,
        request_compression_algorithm=compression,
    )
    assert (result.as_numpy("picked"), result.get_response()["id"]) == (3, "é7")
    np.testing.assert_array_equal(result.as_numpy("twice"), 2 * x)


@pytest.mark.parametrize("is_binary", [True, False])
async def test_strings_and_maps(client, is_binary):
    inputs = inputs_of(is_binary, word=np.array(["é"], object), scores=np.float32([[0.5, 0.25]]))
    result = await client.infer("labels", inputs)
    assert result.as_numpy("other").tolist() == ["駅".encode()]
    assert json.loads(result.as_numpy("maps")[0]) == {"3": 0.5, "4": 0.25}


async def test_parameters_that_change_no_answer_are_accepted(served):
    body = json.loads(request_with(parameters={"content_type": "np"}))
    body["parameters"] = {"sequence_id": 0, "sequence_start": False, "priority": 3, "ours": None}
    body["outputs"] = [{"name": "y", "parameters": {"classification": 0}}]
    answer = await served.client.post("/v2/models/int32/infer", json=body | {"model_name": "int32"})
    assert answer.json()["outputs"][0]["data"] == [1, 2]


async def test_no_request_sees_the_state_of_another(client):
    for _ in range(2):
        result = await client.infer("add", inputs_of(x=np.array(2, "float32")))
        assert result.as_numpy("total") == 2


async def test_the_client_gets_the_cause_of_an_error(client):
    x = np.ones((1, 1), "float32")
    for model, inputs, options, message in [
        ("us/pick", inputs_of(x=x), {}, r"400.*'at' is missing"),
        ("us/pick", inputs_of(x=x, at=np.array(5)), {}, "400.*range"),
        ("add", [], {"sequence_id": 4}, "400.*sequence_id is not supported"),
        ("add", [], {"parameters": {"ours": 0}}, "400.*ours is not supported"),
        ("add", [], {"outputs": [triton.InferRequestedOutput("total", True, 3)]}, "classification"),
        ("add", [], {"outputs": [triton.InferRequestedOutput("y")]}, "400.*no output 'y'"),
        ("square", inputs_of(x=np.ones(2000, "float32")), {}, "413"),
        ("outer", inputs_of(x=np.ones(450, "float32")), {}, "413.*800000 bytes"),
        ("other", [], {}, "404"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            await client.infer(model, inputs, **options)


def request_with(**changes):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, 2], "data": [[1, 2]]} | changes
    return json.dumps({"inputs": [tensor]}).encode()


def binary_request(data, size=None, **changes):
    sizes = {"binary_data_size": len(data) if size is None else size}
    head = request_with(data=None, parameters=sizes, **changes)
    return head + data, {"Inference-Header-Content-Length": str(len(head))}


BAD_DATA = [[1], [1, 2.5], [1, "2"], [1, True], [1, None], [1, 2**31], [1, 10**400], [[1], [2]]]
BAD_DATA += [[[1], 2], [[1], [2, 3]], None, "12", [[[]], [[1]]], json.loads("[" * 99 + "]" * 99)]


async def test_bad_requests_are_4xx(served):
    async def status(body, headers=None, model="int32"):
        answer = await served.client.post(
            f"/v2/models/{model}/infer", content=body, headers=headers
        )
        assert answer.is_success or isinstance(answer.json()["error"], str)
        return answer.status_code

    assert await status(request_with()) == await status(*binary_request(bytes(8))) == 200
    for body in [
        *(b"", b"[]", b'{"inputs": [1]}', request_with(datatype="BF16"), request_with(name="y")),
        *(request_with(data=data) for data in BAD_DATA),
        *(request_with(shape=shape) for shape in ([2], [-1, 2], [1.0, 2], [1] * 99, [2**64])),
        *(request_with(datatype="FP32"), request_with(contents={})),
        request_with(parameters={"content_type": "base64"}),
    ]:
        assert await status(body) == 400, body
    for body, headers in [
        *(binary_request(bytes(7)), binary_request(bytes(9), 8), binary_request(bytes(4), 8)),
        binary_request(b"\xff\xff\xff\x7f", datatype="BYTES"),
        binary_request(b"\1\0\0\0\xff", datatype="BYTES"),
        *((request_with(), {"Inference-Header-Content-Length": n}) for n in ("-1", "999", "x")),
        (request_with(), {"Content-Encoding": "gzip"}),
        (gzip.compress(request_with())[:-1], {"Content-Encoding": "gzip"}),
    ]:
        assert await status(body, headers) == 400, body
    assert await status(request_with(datatype="FP16", data=[1, 1e9]), model="float16") == 400
    assert await status(request_with(), {"Content-Encoding": "br"}) == 415

    async def endless():
        for _ in range(200):
            yield bytes(1000)

    for body, headers in [
        (request_with(shape=[10**9, 10**9]), {}),
        (request_with(shape=[0, 2**62], data=[]), {}),
        (request_with() + b" " * 10**4, {}),
        (bytes(10**5 + 1), {}),
        (endless(), {}),
        (gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}),
        binary_request(bytes(8 * 2000), shape=[2000, 2]),  # Its answer is too much for JSON.
    ]:
        assert await status(body, headers) == 413
    assert served.service.bodies.used == 0
