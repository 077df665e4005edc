"""What a call accepts as an input, and how it refuses the rest."""

import array
import functools
import pickle

import ml_dtypes
import numpy as np
import pytest

import timelane as tl

GRID = np.arange(12).reshape(3, 4)


@functools.cache
def echo(dtype, rank):
    return tl.compile(lambda value: value.copy(), tl.Spec([None] * rank, dtype))


class Exporter:
    """A tensor of another library, which offers DLPack and nothing else."""

    def __init__(self, values):
        self._values = values

    def __dlpack__(self, **options):
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self._values.__dlpack__()


class Unreadable(Exporter):
    dtype = "bfloat16"

    def __dlpack__(self, **options):
        raise BufferError("it needs a gradient")


class Negated(Exporter):
    """Like a view of PyTorch's whose memory holds the negatives of its values."""

    dtype = "torch.float32"

    def resolve_neg(self):
        return Exporter(-self._values)


def read_only(values):
    values.flags.writeable = False
    return values


def unaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


LAYOUTS = {
    "transposed": lambda a: a.T.copy().T,
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda a: a.repeat(2, 1)[:, ::2],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "read-only": lambda a: read_only(a.copy()),
    "unaligned": unaligned,
    "subclass": lambda a: a.view(np.recarray),
    "list": np.ndarray.tolist,
    "rows": tuple,
    "buffer": memoryview,
    "DLPack": lambda a: Exporter(a.T.copy().T),
    "lazily negated": lambda a: Negated(-a),
    "old DLPack": lambda a: OldExporter(a.copy()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("given", "wanted"), [("f4", "f4"), ("f8", "f4"), ("i4", "i8")])
def test_any_layout_is_accepted(layout, given, wanted):
    module, value = echo(wanted, 2), LAYOUTS[layout](GRID.astype(given))
    for result in (module(value), module({"value": value}), module.submit(value).result()):
        np.testing.assert_array_equal(result, GRID.astype(wanted), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (3, "f4"),
        (2.5, "f4"),
        (np.float64(2.5), "f4"),
        (np.int8(-3), "i8"),
        (True, "?"),
        ([], "i8"),
        ([[], []], "i8"),
        (np.zeros((0, 3), "f8"), "f4"),
        (range(3), "f4"),
        (np.array([1.5, -3e38], ml_dtypes.bfloat16), "f4"),
        (array.array("i", [1, 2]), "i8"),
        (np.broadcast_to(np.float32(7), (2, 3)), "f4"),
        (np.array([0, 255]), "u1"),
        (np.array([2**63 - 1], "u8"), "i8"),
        (np.array([np.inf, np.nan, 1e-300, -3e38]), "f4"),
    ],
)
def test_a_value_that_fits_is_converted(value, dtype):
    with np.errstate(all="raise"):
        result = echo(dtype, np.ndim(value))(value)
    np.testing.assert_array_equal(result, np.array(value, dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.ones(2), "i8", "int64, but is float64"),
        ([1.5], "i8", "int64, but is float64"),
        (np.ones(2, ">i4"), "f4", "float32, but is int32"),
        (np.ones(2, bool), "i8", "int64, but is bool"),
        ([0, 1], "?", "bool, but is int64"),
        (np.ones(2, complex), "f4", "float32, but is complex128"),
        (np.ones(2, "m8[s]"), "i8", "int64, but is timedelta64"),
        (np.ones(2, ml_dtypes.bfloat16), "i8", "int64, but is bfloat16"),
        (np.array([1, None]), "i8", "int64, but is object"),
        (None, "f4", "float32, but is None"),
        ("text", "i8", "int64, but is a str"),
        (["a", "b"], "i8", "int64, but is a list that holds str"),
        ([1, None], "i8", "int64, but is a list that holds NoneType"),
        ([2**70], "i8", "int64, but is an integer of more than 64 bits"),
        ([[1], [2, 3]], "i8", "int64, but this list cannot be read"),
        (Exporter(np.ones(2)), "i8", "int64, but is float64"),
        (Unreadable(None), "f4", "float32, but this Unreadable of bfloat16 .* needs a gradient"),
        ([0, 256], "u1", "uint8, but is int64, and holds 256,"),
        (np.array([-1, 3], "i1"), "u1", "uint8, but is int8, and holds -1,"),
        (np.array([2**63], "u8"), "i8", f"int64, but is uint64, and holds {2**63},"),
        (np.array([np.inf, 1e39]), "f4", r"float32, but is float64, and holds 1e\+39,"),
        (1e39, "f4", r"float32, but is float64, and holds 1e\+39,"),
        (np.ma.array([1.0], mask=[True]), "f4", "masked"),
    ],
)
def test_anything_else_is_refused_with_both_types(value, dtype, message):
    for call in (echo(dtype, 1), echo(dtype, 1).submit):
        with pytest.raises(tl.InputError, match=f"input 'value' .*{message}"):
            call(value)


def test_a_view_too_large_to_copy_is_refused():
    with pytest.raises(tl.OutOfMemory, match="input 'value'"):
        echo("f4", 1)(np.broadcast_to(np.float32(0), 2**60))


@pytest.mark.anyio
async def test_submit_takes_a_snapshot_of_a_foreign_tensor():
    values, gate = np.ones(3, "f4"), tl.Semaphore()
    pending = echo("f4", 1).submit(Exporter(values), wait=gate.at(1))
    values[:] = 9
    gate.signal(1)
    assert (await pending).tolist() == [1, 1, 1]
    assert (await echo("f4", 1).invoke(Exporter(values))).tolist() == [9, 9, 9]


@pytest.fixture(scope="module")
def pair():
    specs = tl.Spec(("n", 2)), tl.Spec("n")
    return tl.compile(lambda x, y: {"sum": x.sum(1) + y, "same": y.copy()}, *specs)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.ones((3, 2), "f4"),), r"expected 2 inputs, \['x', 'y'\], but got 1"),
        (({"x": 1, "z": 2},), "input 'y' is missing; there is no input 'z'"),
        ((np.ones(2, "f4"), np.ones(2, "f4")), r"'x' must have shape \('n', 2\) \(2 axes, not 1\)"),
        ((np.ones((2, 3), "f4"), np.ones(2, "f4")), r"'x' .*but has shape \(2, 3\)"),
        ((np.ones((2, 2), "f4"), np.ones(3, "f4")), r"'y' .*\(n is 2 in input 'x'\)"),
    ],
)
def test_wrong_names_and_shapes_are_explained(args, message, pair):
    with pytest.raises(tl.InputError, match=message):
        pair(*args)


def test_several_outputs_are_a_tuple_that_takes_names(pair):
    outputs = pickle.loads(pickle.dumps(pair({"y": [10], "x": [[1, 2]]})))
    total, same = outputs
    assert (total, same, outputs["sum"], outputs[-1]) == ([13], [10], [13], [10])
    assert dict(outputs).keys() == {"sum", "same"} and "sum" in outputs and "other" not in outputs
    assert pair([[1, 2]], [10], named=True) == {"sum": [13], "same": [10]}
    assert echo("f4", 0)(2, named=True) == {"output": 2}
    with pytest.raises(KeyError, match=r"only \['sum', 'same'\]"):
        outputs["other"]
