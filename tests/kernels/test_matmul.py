import functools
import itertools

import numpy as np
import pytest

import timelane as tl
from helpers.cpus import near
from helpers.kinds import with_cpu_passes
from helpers.oracle import agree, floats
from timelane.kernels.cpu.executor.spans import SpanLog

ROWS = (0, 1, 2, 5, 8, 13, 49, 150)


def rows_of(depth, dtype="float32"):
    return tl.Spec(("rows", depth), dtype)


def integers(low, high, shape, dtype):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize(
    ("depth", "columns"), [(1, 1), (7, 10), (64, 48), (100, 131), (33, 900), (2101, 50)]
)
def test_weight_with_an_epilogue(cpu, depth, columns):
    weight, bias = floats(depth, columns) / np.float32(depth**0.5), floats(columns)
    calls = [(floats(rows, depth),) for rows in ROWS]
    agree(lambda x: np.maximum(x @ weight + bias, 0), [rows_of(depth)], calls, cpu)


@pytest.mark.parametrize("transposed", [False, True])
def test_batched_with_every_size_dynamic(cpu, transposed):
    right = ("b", "n", "k") if transposed else ("b", "k", "n")
    calls = []
    for b, m, k, n in [
        (1, 1, 1, 1),
        (3, 17, 5, 33),
        (2, 150, 300, 100),
        (2, 3, 0, 4),
        (0, 2, 2, 2),
    ]:
        calls.append((floats(b, m, k) / 8, floats(b, *((n, k) if transposed else (k, n))) / 8))
    specs = [tl.Spec(("b", "m", "k"), "float32"), tl.Spec(right, "float32")]
    agree(lambda x, y: x @ (y.swapaxes(1, 2) if transposed else y), specs, calls, cpu)


@pytest.mark.parametrize(("dtype", "columns"), [("float32", "n"), ("float64", 1024)])
def test_products_of_few_terms_have_wide_blocks(cpu, dtype, columns):
    sizes = itertools.product(
        [4, 16, 25, 300], [1, 16, 17], [97, 1301] if columns == "n" else [1024]
    )
    calls = [(integers(-9, 9, (m, k), dtype), integers(-9, 9, (k, n), dtype)) for m, k, n in sizes]
    agree(np.matmul, [tl.Spec(("m", "k"), dtype), tl.Spec(("k", columns), dtype)], calls, cpu)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_matrix_and_a_vector_in_either_layout(cpu, dtype):
    def products(a, x, y):
        return a @ x, y @ a, a.T @ y, x @ a.T, a[None] @ x[None, :, None]

    specs = [tl.Spec(shape, dtype) for shape in (("m", "n"), "n", "m")]
    calls = [
        [integers(-4, 5, shape, dtype) for shape in ((m, n), n, m)]
        for m, n in [(1, 1), (0, 3), (5, 0), (70, 33), (700, 1001)]
    ]
    assert "matmul(" not in agree(products, specs, calls, cpu).ir("flow")


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_few_rows_read_the_other_operand_in_place(cpu, dtype):
    sizes = [(1, 0, 9), (1, 7, 9), (2, 8, 16), (4, 21, 801), (5, 21, 801), (3, 8200, 7)]
    calls = [
        [integers(-4, 5, shape, dtype) for shape in ((2, m, k), (2, k, n))] for m, k, n in sizes
    ]
    agree(np.matmul, [tl.Spec((2, "m", "k"), dtype), tl.Spec((2, "k", "n"), dtype)], calls, cpu)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_element_has_the_same_bits_whatever_rows_and_columns_come_with_it(cpu, transposed):
    specs = tl.Spec(("m", "k")), tl.Spec(("n", "k") if transposed else ("k", "n"))
    module = tl.compile(lambda x, y: x @ (y.T if transposed else y), *specs, device=cpu)
    random = np.random.default_rng(0)
    for depth in (3, 64, 257, 600, 8300):
        x, y = floats(50, depth), floats(depth, 150, seed=1)
        whole = module(x, y.T if transposed else y)
        for height, width in itertools.product((1, 2, 4, 5, 7, 13, 40), (1, 4, 16, 67, 130)):
            top, left = random.integers(0, 10, 2)
            rows, columns = slice(top, top + height), slice(left, left + width)
            part = module(x[rows], y[:, columns].T if transposed else y[:, columns])
            assert part.tobytes() == whole[rows, columns].tobytes(), (depth, height, width)


def test_a_right_operand_of_any_layout(cpu):
    def products(x, y):
        return x @ y[::-1, ::2], x @ y[::-1], x @ np.broadcast_to(y[:, :1], y.shape)

    calls = [(floats(rows, 30), floats(30, 41)) for rows in (2, 13)]
    agree(products, [tl.Spec(("m", 30)), tl.Spec((30, "n"))], calls, cpu)


def test_a_deep_product_is_summed_in_chunks(cpu):
    calls = [(integers(-3, 4, (n, 5), "float32"),) for n in (0, 1, 8192, 8193, 50_000)]
    agree(lambda x: np.maximum(x.T @ x, 1), [tl.Spec(("n", 5))], calls, cpu)


def test_a_deep_product_written_into_state(cpu):
    table = tl.State(np.zeros((3, 2, 2), np.float32))

    def record(x):
        rows = table.get()
        rows[1] = x.T @ x
        table.set(rows)
        return rows.sum((1, 2))

    module = tl.compile(record, tl.Spec(("n", 2)), device=cpu)
    assert module(np.ones((20_000, 2), np.float32)).tolist() == [0, 80_000, 0]


@pytest.mark.parametrize("width", [8, 32])
def test_products_with_a_softmax_of_another_form_between_them_are_chained(cpu, width):
    def attend(q, k, v):
        raised = np.exp(q @ k.swapaxes(1, 2) / 8)
        return raised / raised.sum(axis=-1, keepdims=True) @ v

    specs = [tl.Spec((3, length, width)) for length in ("queries", 515, 515)]
    keys, values = floats(3, 515, width, seed=1), floats(3, 515, width, seed=2)
    calls = [(floats(3, queries, width), keys, values) for queries in (1, 12, 150)]
    assert "@chain" in agree(attend, specs, calls, cpu).ir("flow")


@pytest.mark.parametrize(
    ("depth", "low", "high", "narrowed"),
    [
        (36, -128, 128, "i8"),
        (36, -30, 226, "i8"),
        (9000, -128, 128, "i8"),
        (38, -128, 128, "i16"),
        (36, -255, 256, "i16"),
    ],
)
@with_cpu_passes
def test_quantised_products_are_exact(device, depth, low, high, narrowed):
    weight = integers(low, high, (depth, 70), "int32")
    weight[:, 0], weight[:, 1], weight[0, 2:4], weight[1, 2:4] = low, high - 1, low, high - 1

    def product(x, zero):
        return (x.astype("int32") - zero.astype("int32")) @ weight

    calls = [(integers(0, 256, (n, depth), "uint8"), np.uint8(n)) for n in ROWS]
    calls += [(near(zero, 30, depth), np.uint8(zero)) for zero in (0, 130, 255)]
    calls.append((np.full((3, depth), 255, "uint8"), np.uint8(0)))
    module = agree(product, [rows_of(depth, "uint8"), tl.Spec((), "uint8")], calls, device)
    assert f"{narrowed}[{depth}, 70]" in module.ir("flow")


@pytest.mark.parametrize(("depth", "columns"), [(4, 1), (64, 48), (68, 17), (700, 1000)])
def test_bytes_are_exact_for_every_number_of_rows(cpu, depth, columns):
    weight = integers(-128, 128, (depth, columns), "int32")
    rows = integers(0, 256, (160, depth), "uint8")
    module = tl.compile(
        lambda x: (x.astype("int32") - 7) @ weight, rows_of(depth, "uint8"), device=cpu
    )
    expected = (rows.astype("int32") - 7) @ weight
    for count in range(len(rows) + 1):
        np.testing.assert_array_equal(module(rows[:count]), expected[:count])


@pytest.mark.parametrize("depth", [8, 72, 76, 9000])
@pytest.mark.parametrize("zero", [0, 16])
def test_bytes_with_a_low_zero_point_are_exact_however_large(cpu, depth, zero):
    weight, random = integers(-128, 128, (depth, 70), "int32"), np.random.default_rng(depth)
    weight[:, :2] = -128, 127
    calls = []
    for usual, share in itertools.product((64, 65, 128, 255), (0, 0.01, 0.2)):
        rows = np.where(random.random((13, depth)) < share, 255, random.integers(60, usual + 1))
        rows[0, :8] = 255
        calls.append((rows.astype("uint8"),))
    agree(lambda x: (x.astype("int32") - zero) @ weight, [rows_of(depth, "uint8")], calls, cpu)


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
def test_other_dtypes(cpu, dtype):
    weight = integers(-(2**20), 2**20, (19, 50), dtype)
    calls = [(integers(-(2**20), 2**20, (rows, 19), dtype),) for rows in ROWS]
    agree(lambda x: x @ weight, [rows_of(19, dtype)], calls, cpu)


def test_a_weight_changed_between_compiles_is_packed_afresh(cpu):
    weight, x = floats(16, 16), floats(2, 16)
    first = tl.compile(lambda x: x @ weight, x, device=cpu)
    before = first(x)
    weight *= 2
    np.testing.assert_array_equal(tl.compile(lambda x: x @ weight, x, device=cpu)(x), 2 * before)
    np.testing.assert_array_equal(first(x), before)


def test_latecomers_that_catch_up_change_no_answer(cpu):
    """Reading the weights is nearly all of the work, so calls join the group that is running."""
    weights = [floats(512, 512, seed=seed) / 16 for seed in range(24)]

    def layers(x):
        for weight in weights:
            x = np.tanh(x @ weight)
        return x

    module, random = tl.compile(layers, rows_of(512), device=cpu), np.random.default_rng(0)
    inputs = [floats(seed % 3, 512, seed=seed) for seed in range(5)]
    solo = list(map(module, inputs))
    for _ in range(100):
        calls = list(map(module.submit, inputs))
        dropped = [random.random() < 0.3 and call.cancel() for call in calls]
        for call, expected, gone in zip(calls, solo, dropped, strict=True):
            if not gone:
                np.testing.assert_array_equal(call.result(), expected)


def test_a_lane_helps_a_running_group_rather_than_fetch_the_weights_again(cpu):
    weights = [floats(512, 512, seed=seed) / 32 for seed in range(24)]
    module = tl.compile(lambda x: functools.reduce(np.matmul, weights, x), rows_of(512), device=cpu)
    x, log = floats(1, 512), SpanLog()
    for _ in range(30):
        for call in [module.submit(x) for _ in range(3)]:
            call.result()
    # A product waits for the one before it, so only two groups could run two at the same time.
    spans = sorted(log.close(), key=lambda span: span.start)
    assert len(spans) > 30 * len(weights)
    assert all(a.end <= b.start for a, b in itertools.pairwise(spans) if a.dispatch != b.dispatch)
